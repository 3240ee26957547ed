//! The sharded optimizer against the plain one.

use burn::module::ParamGroup;
use burn::optim::{AdamConfig, ModuleOptimizer, OptimizerRecord, SgdConfig};
use burn::prelude::*;
use burn_data_parallel::{DataParallel, DataParallelConfig, ShardedOptimizer};

use crate::common::*;

/// A wrapped model with a sharded optimizer, beside a bare one with a plain optimizer.
struct Race {
    model: DataParallel<Mlp>,
    sharded: ShardedOptimizer,
    bare: Mlp,
    plain: ModuleOptimizer,
}

impl Race {
    fn new(plain: ModuleOptimizer) -> Self {
        let bare = Mlp::new(&home());
        // Small buckets, so that both devices own some.
        let config = DataParallelConfig::new().with_bucket_bytes(64);
        Self {
            model: config.init(bare.clone(), mixed(3)).unwrap(),
            sharded: ShardedOptimizer::new(plain.clone()),
            bare,
            plain,
        }
    }

    #[track_caller]
    fn steps(&mut self, seeds: std::ops::Range<usize>) {
        for seed in seeds {
            let data = batch(7, seed, &home());
            let step = self
                .model
                .par_backward(data.clone(), Mlp::mean_loss)
                .unwrap();
            self.sharded
                .step(0.01, &mut self.model, step.grads)
                .unwrap();
            let grads = gradients(&self.bare, self.bare.loss(data));
            self.bare = self.plain.step(0.01, self.bare.clone(), grads);
        }
        assert_same_state(&self.model, &self.bare);
        assert_eq!(self.model.devices(), [flex()]);
    }
}

fn through_bytes(record: OptimizerRecord) -> OptimizerRecord {
    OptimizerRecord::from_bytes(record.into_bytes().unwrap()).unwrap()
}

#[test]
fn every_optimizer_gives_the_plain_weights() {
    for optimizer in crate::transparency::optimizers() {
        Race::new(optimizer).steps(0..3);
    }
}

#[test]
fn state_saves_and_loads_across_replica_counts_and_to_and_from_the_plain_optimizer() {
    let mut race = Race::new(AdamConfig::new().init());
    race.steps(0..2);
    for replicas in [1, 5, 2] {
        let ours = through_bytes(race.sharded.to_record().unwrap());
        let theirs = through_bytes(race.plain.to_record());
        race.model.set_devices(mixed(replicas)).unwrap();
        race.sharded = ShardedOptimizer::new(AdamConfig::new().init()).load_record(theirs);
        race.plain = AdamConfig::new().init().load_record(ours);
        race.steps(replicas..replicas + 2);
    }
}

#[test]
fn state_follows_new_devices_and_outlasts_a_freeze() {
    let mut race = Race::new(AdamConfig::new().init());
    let watch = race.model.watch();
    race.steps(0..2);
    race.model.set_devices([ndarray(), flex()]).unwrap();
    race.steps(2..4);
    let group = || ParamGroup::from_predicate("hidden");
    (race.model, race.bare) = (
        race.model.freeze_group(group()),
        race.bare.freeze_group(group()),
    );
    race.steps(4..5);
    (race.model, race.bare) = (race.model.unfreeze(), race.bare.unfreeze());
    race.steps(5..7);
    assert_eq!(watch.snapshot().step, 7);
}

#[test]
fn the_work_is_split_and_a_failed_step_leaves_the_model_as_it_was() {
    let (places, seen) = std::sync::mpsc::channel();
    let spy = optimizers::watched_descent(move |lr, device| {
        assert!(lr <= 1.0 || device == flex(), "too bold");
        let thread = std::thread::current().name().unwrap().to_owned();
        let _ = places.send((thread, device));
    });
    let Race {
        mut model,
        mut sharded,
        ..
    } = Race::new(spy);
    let devices = [flex(), ndarray(), ndarray()];
    model.set_devices(devices.clone()).unwrap();
    let mut step = |sharded: &mut ShardedOptimizer, lr| {
        let grads = model
            .par_backward(batch(4, 0, &home()), Mlp::mean_loss)
            .unwrap()
            .grads;
        let before = state(&model);
        let result = sharded.step(lr, &mut model, grads);
        assert_eq!(state(&model) == before, result.is_err());
        result
    };
    step(&mut sharded, 0.1).unwrap();
    let mut seen = Vec::from_iter(seen.try_iter());
    assert_eq!(seen.len(), 4);
    seen.sort_by(|a, b| a.0.cmp(&b.0));
    seen.dedup();
    assert!(seen.into_iter().map(|(_, device)| device).eq(devices));

    assert_error(step(&mut sharded, 2.0), &["replica 1", "too bold"]);
    step(&mut sharded, 0.1).unwrap();
}

#[test]
fn a_model_in_validation_mode_is_refused() {
    let Race {
        model, mut sharded, ..
    } = Race::new(AdamConfig::new().init());
    let grads = model
        .par_backward(batch(4, 0, &home()), Mlp::mean_loss)
        .unwrap()
        .grads;
    assert_error(sharded.step(0.1, &mut model.valid(), grads), &["`train()`"]);
}

#[test]
fn other_float_types_keep_their_state_through_new_devices_and_a_freeze() {
    use burn::tensor::DType;
    for dtype in [DType::F16, DType::BF16, DType::F64] {
        let scale = |w: f32| Scale {
            w: burn::module::Param::from_tensor(Tensor::from_data([w, -w], (&home(), dtype))),
        };
        let (mut bare, mut plain) = (
            vec![scale(1.0), scale(2.0)],
            AdamConfig::new().with_epsilon(1e-3).init(),
        );
        let mut model = DataParallel::new(bare.clone(), vec![flex(); 2]).unwrap();
        let mut sharded = ShardedOptimizer::new(plain.clone());
        for step in 0..3 {
            let grads = |net: &Vec<Scale>| gradients(net, (net[0].w.val() * net[1].w.val()).sum());
            let (ours, theirs) = (grads(&model), grads(&bare));
            sharded.step(0.1, &mut model, ours).unwrap();
            bare = plain.step(0.1, bare, theirs);
            match step {
                0 => model.set_devices(vec![flex(); 3]).unwrap(),
                _ => (model[0], bare[0]) = (model[0].clone().freeze(), bare[0].clone().freeze()),
            }
        }
        assert!((0..2).all(|at| model[at].w.to_data() == bare[at].w.to_data()));
    }
}

#[test]
fn the_record_of_a_model_or_of_another_optimizer_is_refused() {
    let momentum = Some(burn::optim::momentum::MomentumConfig::new());
    let mut race = Race::new(SgdConfig::new().with_momentum(momentum).init());
    race.steps(0..1);
    let of_model = |bytes| OptimizerRecord::from_bytes(bytes).unwrap();
    for record in [
        race.plain.to_record(),
        of_model(race.bare.clone().into_record().into_bytes().unwrap()),
        of_model(vec![race.bare.clone()].into_record().into_bytes().unwrap()),
    ] {
        let mut adam = ShardedOptimizer::new(AdamConfig::new().init()).load_record(record);
        let step = race
            .model
            .par_backward(batch(4, 0, &home()), Mlp::mean_loss)
            .unwrap();
        assert_error(
            adam.step(0.1, &mut race.model, step.grads),
            &["`load_record`"],
        );
    }
}
