//! The options and layers beyond plain training.

use burn::module::{Module, Param, ParamId, RunningState};
use burn::nn::BatchNorm;
use burn::optim::AdamConfig;
use burn::tensor::{Bool, Device, Tensor};
use burn_data_parallel::{
    DataParallel, DataParallelConfig, Exchange, Forward, Loss, NamedTensors, Reduce, Samples,
    ServiceConfig, ShardedOptimizer, SyncBatchNorm, all_reduce,
};

use super::setups;
use crate::common::*;

#[test]
fn synchronised_batch_norm_on_every_training_path() {
    type Net = Normed<SyncBatchNorm>;
    for setup in setups() {
        // The first shard has three rows, and the others one each.
        let mut shares = vec![1.0; setup.replicas.len()];
        shares[0] = 3.0;
        let rows = shares.len() + 2;
        let model = setup.wrap_with(DataParallelConfig::new().with_shares(shares), Net::new);
        let bare = Normed::<BatchNorm>::new(&home());
        let ((x, y), data) = (batch(rows, 0, &setup.home), batch(rows, 0, &home()));

        let logits = model.par_run(x.clone(), Net::logits).unwrap();
        let joined = gradients(&model, cross_entropy(logits, y.clone()));
        let separate = model.par_backward((x.clone(), y.clone()), |net, b| Loss::mean(net.loss(b)));
        let gathered = model.par_backward_gathered(x, Net::logits, |_, z| cross_entropy(z, y));
        for grads in [joined, separate.unwrap().grads, gathered.unwrap().grads] {
            assert_gradients(&model, &grads, &bare, bare.loss(data.clone()));
        }
        assert_same_state(&model, &bare);
        setup.assert_home(&burn::module::Module::devices(&model));
    }
}

const STEPS: usize = 4;

/// Trains `model` with a sharded Adam, and its bare twin with the plain one.
fn assert_sharded_steps_match(model: &mut DataParallel<Mlp>, rows: usize, device: &Device) {
    let (mut bare, mut plain) = (Mlp::new(&home()), AdamConfig::new().init());
    let mut sharded = ShardedOptimizer::new(plain.clone());
    for seed in 0..STEPS {
        let step = model.par_backward(batch(rows, seed, device), Mlp::mean_loss);
        sharded.step(0.01, model, step.unwrap().grads).unwrap();
        let grads = gradients(&bare, bare.loss(batch(rows, seed, &home())));
        bare = plain.step(0.01, bare, grads);
    }
    assert_same_state(model, &bare);
    assert_eq!(sharded.to_record().unwrap().len(), plain.to_record().len());
}

#[test]
fn shares_micro_batches_a_report_and_a_sharded_optimizer_together() {
    for setup in setups() {
        let config = DataParallelConfig::new()
            .with_shares((1..=setup.replicas.len()).map(|n| n as f64).collect())
            .with_adaptive_shares(true)
            .with_micro_batch(2)
            .with_bucket_bytes(64)
            .with_report(true);
        let (mut model, rows) = (setup.wrap_with(config, Mlp::new), 2 * setup.rows());
        assert_sharded_steps_match(&mut model, rows, &setup.home);

        let report = model.take_report().unwrap();
        assert_eq!(
            report.replicas.iter().map(|r| r.rows).sum::<u64>(),
            (STEPS * rows) as u64
        );
        assert!(
            report
                .replicas
                .iter()
                .all(|r| !r.compute.is_zero() && r.compute <= report.apply)
        );
    }
}

/// Nothing here waits for a device, so an update that a worker left in its GPU queue would show.
#[test]
fn a_sharded_optimizer_hands_every_update_over() {
    for setup in setups() {
        assert_sharded_steps_match(&mut setup.wrap(Mlp::new), setup.rows(), &setup.home);
    }
}

#[test]
fn weights_set_by_name_reach_every_device() {
    for setup in setups() {
        let mut model = setup.wrap(|device| linear(2, 2, 0, device));
        assert!(model.par_each(|_, _, _| ()).is_ok());
        let given = state(&linear(2, 2, 5, &flex()));
        model.set_parameters(&given).unwrap();
        let seen = model.par_each(|net, _, _| state(net)).unwrap();
        assert_eq!(seen, vec![given; setup.replicas.len()]);
    }
}

#[test]
fn samples_terms_and_running_state_together() {
    let build = |device: &Device| {
        (
            Scale::new(0.5, device),
            RunningState::new(Tensor::<1>::zeros([1], device)),
        )
    };
    let terms = |(net, total): &(Scale, RunningState<Tensor<1>>), clouds: Samples<Tensor<2>>| {
        let points = Tensor::cat(clouds.0, 0);
        total.update(total.value_sync() + all_reduce(points.clone().sum(), Reduce::Sum));
        let (count, logits) = (points.dims()[0], net.forward(points));
        (logits.clone().square().mean(), count, logits.sin().sum())
    };
    for setup in setups() {
        let (model, bare) = (
            setup.wrap_with(DataParallelConfig::new().with_repeatable(true), build),
            build(&home()),
        );
        let clouds = |on: &Device| {
            (1..=setup.rows())
                .map(|n| 1 + n % 2)
                .map(|n| pattern([n, 4], n, on))
                .collect()
        };
        let loss = |net: &_, clouds| {
            let (mean, count, sum) = terms(net, clouds);
            Loss::mean_over(mean, count) + Loss::sum(sum)
        };
        model
            .par_verify_backward(clouds(&setup.home), loss)
            .unwrap();
        let step = model.par_backward(clouds(&setup.home), loss).unwrap();
        let (mean, _, sum) = terms(&bare, clouds(&home()));
        assert_gradients(&model, &step.grads, &bare, mean + sum);
        assert_same_state(&model, &bare);
    }
}

#[test]
fn a_gradient_for_a_tensor_from_outside_is_noticed() {
    for setup in setups() {
        let model = setup.wrap(|device| {
            (
                Scale::new(1.0, device),
                Tensor::<1>::ones([1], device).require_grad(),
            )
        });
        let x = pattern([setup.rows(), 1], 0, &setup.home);
        let step = model.par_backward(x, |(net, field), x| {
            Loss::mean(x.mean() * net.w.val() * field.clone())
        });
        assert_error(step, &["outside the closure"]);
    }
}

#[test]
fn a_service_gives_each_client_its_rows() {
    for setup in setups() {
        let (model, bare) = (setup.wrap(Mlp::new).valid(), Mlp::new(&flex()));
        // Few shapes, since a GPU tunes its kernels for each.
        let service = ServiceConfig::new()
            .with_max_batch(2)
            .init(model, Mlp::logits)
            .unwrap();
        let home = setup.home.clone().without_autodiff();
        let ask = |seed: usize| {
            let [x, same] = [&home, &flex()].map(|device| batch(1, seed, device).0);
            assert_close(&service.call(x).unwrap(), &bare.logits(same));
        };
        std::thread::scope(|scope| {
            (0..8).for_each(|seed| drop(scope.spawn(move || (0..3).for_each(|_| ask(seed)))))
        });
    }
}

#[test]
fn a_bool_parameter_is_saved_from_any_device() {
    for setup in setups() {
        let mask = Tensor::<1, Bool>::from_data([true, false], &setup.home);
        let file = [Param::initialized(ParamId::new(), mask)]
            .export_pytorch()
            .unwrap()
            .to_bytes()
            .unwrap();
        assert!(
            NamedTensors::from_bytes(&file).unwrap()["0"]
                .iter::<bool>()
                .eq([true, false])
        );
    }
}
