//! The trainer on cards and workers.

use std::time::Duration;

use burn::tensor::{DType, FloatDType};

use super::*;
use crate::tests::fake::Fault;
use crate::{Trainer, TrainerConfig};

pub(super) const RATE: f64 = 0.01;

/// `Net`, and a tensor that is 90% of the whole.
pub(super) type Lopsided = (Net, Linear);

pub(super) fn lopsided(columns: usize) -> Lopsided {
    (Net::new(), linear(WIDTH, columns, 3))
}

fn loss(net: &Lopsided, x: Tensor<2>) -> Tensor<1> {
    let y = net.1.forward(net.0.forward(crate::autocast(x)));
    (y.cast(DType::F32) - 0.5).square().mean()
}

fn rows(seed: u64) -> Tensor<2> {
    pattern([17, WIDTH], seed as usize)
}

pub(super) fn step(trainer: &mut Trainer<Lopsided>, fake: &Fake) -> Result<crate::Update, Error> {
    trainer.step(RATE, rows(trainer.steps()), |net, x| {
        fake.compute();
        Loss::mean(loss(net, x))
    })
}

/// The bare module's state after so many steps.
pub(super) fn oracle(columns: usize, steps: u64) -> NamedTensors {
    let (mut bare, mut adam) = (lopsided(columns), AdamConfig::new().init());
    for seed in 0..steps {
        let grads = GradientsParams::from_grads(loss(&bare, rows(seed)).backward(), &bare);
        bare = adam.step(RATE, bare, grads);
    }
    state(&bare)
}

pub(super) fn start(
    wrapper: &DataParallelConfig,
    config: &TrainerConfig,
    columns: usize,
    replicas: Vec<(usize, Kind)>,
) -> (Trainer<Lopsided>, Arc<Fake>) {
    let (model, fake) = wrap(wrapper, lopsided(columns), replicas);
    (config.init(model, AdamConfig::new().init()).unwrap(), fake)
}

fn bf16() -> TrainerConfig {
    TrainerConfig::new().with_compute_dtype(FloatDType::BF16)
}

#[test]
fn it_is_exact_and_keeps_the_rules_of_every_kind_of_device() {
    let (expected, folder) = (oracle(300, 3), tempfile::tempdir().unwrap());
    let shared = [1, 1, 2, 2, 3].map(|id| (id, Kind::Cuda)).to_vec();
    let kinds = [Kind::Cuda, Kind::Remote, Kind::Wgpu, Kind::TorchGpu];
    let lists = kinds
        .into_iter()
        .flat_map(|kind| [devices(kind, 2), devices(kind, 5)]);
    for replicas in lists.chain([shared]) {
        let config = TrainerConfig::new().with_clip_norm(1e3);
        let wrapper = DataParallelConfig::new().with_bucket_bytes(256);
        let (mut trainer, fake) = start(&wrapper, &config, 300, replicas);
        step(&mut trainer, &fake).unwrap();
        trainer.save(folder.path().join("run")).unwrap();
        trainer.load(folder.path().join("run")).unwrap();
        (0..2).for_each(|_| drop(step(&mut trainer, &fake).unwrap()));
        assert_close(&state(trainer.model()), &expected);
        fake.assert_sound();
    }
}

#[test]
fn in_bf16_distinct_devices_keep_their_rules_and_agree_with_the_cores_of_one() {
    let run = |replicas| {
        let (mut trainer, fake) = start(&ring(), &bf16(), 300, replicas);
        let losses = [(); 4].map(|()| step(&mut trainer, &fake).unwrap().loss);
        fake.assert_sound();
        losses
    };
    let expected = run(vec![(1, Kind::Cpu); 4]);
    for kind in [Kind::Cuda, Kind::Remote] {
        let mut pairs = run(devices(kind, 4)).into_iter().zip(expected);
        assert!(pairs.all(|(loss, expected)| (loss - expected).abs() < 0.02 * expected));
    }
}

#[test]
fn bf16_moves_under_six_tenths_of_the_bytes_on_eight_devices() {
    let bytes = |config: TrainerConfig| {
        let replicas = devices(Kind::TorchGpu, 8);
        let wrapper = DataParallelConfig::new().with_bucket_bytes(32 << 10);
        let (mut trainer, fake) = start(&wrapper, &config, 16_384, replicas);
        step(&mut trainer, &fake).unwrap();
        take_calls(&fake);
        step(&mut trainer, &fake).unwrap();
        let bytes = take_calls(&fake).into_iter().map(|call| match call {
            Call::Copy { bytes, .. } | Call::Upload { bytes, .. } => bytes,
            _ => 0,
        });
        bytes.sum::<usize>() as f64
    };
    let ratio = bytes(bf16()) / bytes(TrainerConfig::new());
    assert!((0.5..0.6).contains(&ratio), "{ratio}");
}

/// The bytes of optimizer state on each device that has any.
fn state_bytes<M>(trainer: &Trainer<M>) -> Vec<usize> {
    let mut bytes = std::collections::HashMap::<_, usize>::new();
    for state in trainer.state.optimizer.slices() {
        let record = state.save().unwrap().into_bytes().unwrap();
        let tensors = burn::store::burn_pack::Reader::from_bytes(record)
            .unwrap()
            .into_tensors();
        let sizes = tensors.unwrap().into_iter().map(|tensor| tensor.byte_len());
        *bytes
            .entry(number(state.holder.as_ref().unwrap()))
            .or_default() += sizes.sum::<usize>();
    }
    bytes.into_values().collect()
}

#[test]
fn no_device_has_over_eleven_tenths_of_an_even_share_of_adams_state() {
    let net = (
        Vec::from_iter((0..10).map(|seed| linear(32, 32, seed))),
        linear(32, 2880, 0),
    );
    for count in [2, 3, 8] {
        let (model, _) = wrap(
            &DataParallelConfig::new(),
            net.clone(),
            devices(Kind::Cuda, count),
        );
        let mut trainer = TrainerConfig::new()
            .init(model, AdamConfig::new().init())
            .unwrap();
        let update = trainer.step(RATE, pattern([count, 32], 0), |net, x| {
            let x = net.0.iter().fold(x, |x, layer| layer.forward(x).tanh());
            Loss::mean(net.1.forward(x).mean())
        });
        assert!(update.unwrap().applied);
        let bytes = state_bytes(&trainer);
        let (whole, fullest) = (bytes.iter().sum::<usize>(), bytes.iter().max().unwrap());
        assert!(whole >= 2 * 4 * net.num_params());
        let share = (fullest * count) as f64 / whole as f64;
        println!("{count} devices: {share:.3}");
        assert!(share <= 1.1, "{share}");
    }
}

#[test]
fn a_fault_at_any_moment_of_a_step_loses_nothing() {
    let (wrapper, expected) = (
        DataParallelConfig::new().with_timeout(Duration::from_secs(10)),
        oracle(200, 2),
    );
    for (kind, fault) in [
        (Kind::Cuda, Fault::OutOfMemory),
        (Kind::Remote, Fault::Dead),
    ] {
        for moment in 0.. {
            let (mut trainer, fake) = start(&wrapper, &TrainerConfig::new(), 200, devices(kind, 3));
            step(&mut trainer, &fake).unwrap();
            let before = state(trainer.model());
            fake.fail_after(moment, 2, fault);
            let outcome = step(&mut trainer, &fake);
            fake.assert_sound();
            if !fake.heal() {
                assert!(moment > 10);
                break;
            }
            if let Err(error) = outcome {
                assert!(matches!(error, Error::Device { .. }), "{error}");
                assert_eq!((state(trainer.model()), trainer.steps()), (before, 1));
                step(&mut trainer, &fake).unwrap();
            }
            assert_close(&state(trainer.model()), &expected);
        }
    }
}

#[test]
fn in_place_a_fault_loses_nothing_or_is_refused_until_a_checkpoint_is_loaded() {
    let (expected, folder) = (oracle(200, 2), tempfile::tempdir().unwrap());
    let (path, config) = (
        folder.path().join("run"),
        TrainerConfig::new().with_in_place(true),
    );
    let (mut retried, mut refused) = (0, 0);
    for moment in 0.. {
        let wrapper = DataParallelConfig::new();
        let (mut trainer, fake) = start(&wrapper, &config, 200, devices(Kind::Cuda, 3));
        step(&mut trainer, &fake).unwrap();
        trainer.save(&path).unwrap();
        let before = state(trainer.model());
        fake.fail_after(moment, 2, Fault::OutOfMemory);
        let outcome = step(&mut trainer, &fake);
        if !fake.heal() {
            break;
        }
        if outcome.is_err() {
            assert_eq!((state(trainer.model()), trainer.steps()), (before, 1));
            match step(&mut trainer, &fake) {
                Ok(_) => retried += 1,
                Err(error) => {
                    for error in [error, trainer.save(&path).unwrap_err()] {
                        assert!(matches!(error, Error::OptimizerStateLost), "{error}");
                        assert!(error.to_string().contains("`load` the last"), "{error}");
                    }
                    trainer.load(&path).unwrap();
                    step(&mut trainer, &fake).unwrap();
                    refused += 1;
                }
            }
        }
        assert_close(&state(trainer.model()), &expected);
    }
    assert!(retried > 0 && refused > 0, "{retried} and {refused}");
}

#[test]
fn the_average_is_with_the_owners_and_keeps_the_rules_of_their_devices() {
    let folder = tempfile::tempdir().unwrap();
    let run = |replicas, recovery| {
        let config = TrainerConfig::new().with_ema(0.5).with_recovery(recovery);
        let wrapper = DataParallelConfig::new().with_bucket_bytes(256);
        let (mut trainer, fake) = start(&wrapper, &config, 300, replicas);
        for round in 0..4 {
            step(&mut trainer, &fake).unwrap();
            if round == 1 {
                trainer.save(folder.path().join("run")).unwrap();
                trainer.load(folder.path().join("run")).unwrap();
            }
            if round == 2 && recovery {
                fake.fail_after(0, 2, Fault::Dead);
            }
        }
        let average = state(&trainer.ema().unwrap());
        fake.assert_sound();
        average
    };
    let expected = run(vec![(1, Kind::Cpu)], false);
    for (kind, recovery) in [
        (Kind::Cuda, false),
        (Kind::Wgpu, false),
        (Kind::Remote, false),
        (Kind::Remote, true),
    ] {
        assert_close(&run(devices(kind, 3), recovery), &expected);
    }
}
