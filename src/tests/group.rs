//! Groups whose processes have cards.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use burn::optim::{ModuleOptimizer, Optimizer, SgdConfig};
use burn::tensor::FloatDType;

use super::pause::{Pause, pause_in_backward};
use super::*;
use crate::tests::fake::Fault;
use crate::{FaultKind, ProcessGroup, TrainerConfig, autocast};

const WIDE: usize = 72;

fn stack() -> Vec<Linear> {
    (0..6).map(|seed| linear(WIDE, WIDE, seed)).collect()
}

fn loss(layers: &[Linear], x: Tensor<2>) -> Tensor<1> {
    let y = layers
        .iter()
        .fold(x, |x, layer| (layer.forward(x) * 0.2).tanh());
    (y - 0.5).square().mean()
}

/// Three buckets.
fn config(group: &ProcessGroup) -> DataParallelConfig {
    DataParallelConfig::new()
        .with_group(group)
        .with_bucket_bytes(2 * 4 * WIDE * WIDE)
}

fn rows(group: &ProcessGroup) -> (Tensor<2>, Tensor<2>) {
    let all = pattern([3 * group.size(), WIDE], 20);
    (all.clone(), all.narrow(0, 3 * group.rank(), 3))
}

#[test]
fn processes_with_any_numbers_of_cards_are_exact_and_one_that_is_full_is_named() {
    for kind in [Kind::Cuda, Kind::Wgpu, Kind::TorchGpu] {
        ProcessGroup::threads(3, |group| {
            let (model, fake) = wrap(&config(&group), stack(), devices(kind, 1 + group.rank()));
            let mut trainer = TrainerConfig::new()
                .init(model, SgdConfig::new().init())
                .unwrap();
            let (mut bare, (all, own)) = (stack(), rows(&group));
            for is_full in [false, false, true, false] {
                if is_full && group.rank() == 2 {
                    fake.fail(2, Fault::OutOfMemory);
                }
                let result = trainer.step(0.5, own.clone(), |net, x| {
                    fake.compute();
                    Loss::mean(loss(net, x))
                });
                if is_full {
                    let full = (Some(2), Some(FaultKind::OutOfMemory));
                    assert!(
                        matches!(result, Err(Error::Group { rank, kind, .. }) if (rank, kind) == full),
                        "{result:?}"
                    );
                    fake.heal();
                } else {
                    let grads =
                        GradientsParams::from_grads(loss(&bare, all.clone()).backward(), &bare);
                    let named = bare.named_gradients(&grads).unwrap();
                    let squares = (&named)
                        .into_iter()
                        .flat_map(|(_, grad)| grad.iter::<f64>())
                        .map(|x| x * x);
                    assert!(
                        (result.unwrap().grad_norm / squares.sum::<f64>().sqrt() - 1.0).abs()
                            < 1e-4
                    );
                    bare = SgdConfig::new().init().step(0.5, bare, grads);
                }
                assert_close(&state(trainer.model()), &state(&bare));
            }
            let has_sent =
                |card| {
                    fake.world.lock().calls.iter().any(
                        |call| matches!(*call, Call::Read { from, bytes: 1000.. } if from == card),
                    )
                };
            assert!(kind != Kind::Cuda || (1..=1 + group.rank()).all(has_sent));
            fake.assert_sound();
        });
    }
}

/// Plain gradient descent that gives the first card of `fake` a `fault` whenever the learning rate is `FAILING_RATE`.
#[derive(Clone)]
struct FillsTheCard {
    fake: Arc<Fake>,
    fault: Option<Fault>,
}

const FAILING_RATE: f64 = 0.5;

impl Optimizer for FillsTheCard {
    type State<const D: usize> = ();

    fn step<const D: usize>(
        &self,
        lr: f64,
        weight: Tensor<D>,
        grad: Tensor<D>,
        _: Option<()>,
    ) -> (Tensor<D>, Option<()>) {
        if let Some(fault) = self.fault.filter(|_| lr == FAILING_RATE) {
            self.fake.fail(1, fault);
        }
        (weight - grad * lr, None)
    }

    fn to_device<const D: usize>((): (), _: &Device) {}
}

/// The new weights travel during the next call, so only the vote at the end of the step tells the other process that
/// they could not be read.
#[test]
fn a_card_that_cannot_deliver_its_new_weights_fails_the_step_in_every_process() {
    ProcessGroup::threads(2, |group| {
        let (model, fake) = wrap(&config(&group), stack(), devices(Kind::Cuda, 1));
        // The delay lets the other process get ahead, as far as it can without this one.
        let fault = Fault::NoRoomForLargeReads(Duration::from_millis(100));
        let optimizer = ModuleOptimizer::from(FillsTheCard {
            fake: fake.clone(),
            fault: (group.rank() == 1).then_some(fault),
        });
        let mut trainer = TrainerConfig::new().init(model, optimizer).unwrap();
        let mut step = |lr| trainer.step(lr, rows(&group).1, |net, x| Loss::mean(loss(net, x)));
        step(0.1).unwrap();
        let result = step(FAILING_RATE);
        assert!(
            matches!(result, Err(Error::Group { rank: Some(1), .. })),
            "{result:?}"
        );
        fake.heal();
        assert_eq!(trainer.steps(), 1);
    });
}

/// With one card no weight travels, so only the step's own waits can notice a failure. The first is for the optimizer,
/// and the second for the cast of the new weights to the compute type.
#[test]
fn the_only_card_fails_the_step_if_it_fills_up_in_the_optimizer_or_after_it() {
    let plain = TrainerConfig::new();
    let mixed = TrainerConfig::new().with_compute_dtype(FloatDType::BF16);
    for (options, fault) in [
        (&plain, Fault::OutOfMemory),
        (&mixed, Fault::OutOfMemory),
        (&mixed, Fault::OutOfMemoryAfterOneRead),
    ] {
        let group = ProcessGroup::alone();
        let (model, fake) = wrap(&config(&group), stack(), devices(Kind::Cuda, 1));
        let optimizer = ModuleOptimizer::from(FillsTheCard {
            fake: fake.clone(),
            fault: Some(fault),
        });
        let mut trainer = options.init(model, optimizer).unwrap();
        let (x, _) = rows(&group);
        let result = trainer.step(FAILING_RATE, x, |net, x| Loss::mean(loss(net, autocast(x))));
        assert!(
            matches!(
                result,
                Err(Error::Device {
                    kind: FaultKind::OutOfMemory,
                    ..
                })
            ),
            "{fault:?} with {options:?}: {result:?}"
        );
        fake.heal();
        assert_eq!(trainer.steps(), 0);
        assert_close(&state(trainer.model()), &state(&stack()));
    }
}

#[test]
fn gradients_arrive_from_other_processes_during_the_backward_pass_of_a_clipped_update() {
    // How many processes get a gradient while their first layer still waits for its own.
    let early = |size, overlap: bool| {
        let seen = Arc::new(AtomicUsize::new(0));
        ProcessGroup::threads(size, |group| {
            let (model, fake) = wrap(
                &config(&group).with_overlap(overlap),
                stack(),
                devices(Kind::Cuda, 1),
            );
            let mut trainer = TrainerConfig::new()
                .with_clip_norm(1e-6)
                .init(model, SgdConfig::new().init())
                .unwrap();
            for patience in [0, if overlap { 10_000 } else { 50 }] {
                let (watched, seen) = (fake.clone(), seen.clone());
                let look: Pause = Arc::new(move || {
                    let has_come = |_| {
                        std::thread::sleep(Duration::from_millis(1));
                        watched
                            .world
                            .lock()
                            .calls
                            .iter()
                            .any(|call| matches!(call, Call::Upload { .. }))
                    };
                    seen.fetch_add((0..patience).any(has_come).into(), Relaxed);
                });
                let update = trainer.step(0.1, rows(&group).1, |net, x| {
                    let x = net[0].forward(x);
                    take_calls(&fake);
                    Loss::mean(loss(&net[1..], pause_in_backward(x, look.clone())))
                });
                assert!(update.unwrap().grad_norm > 1e-6);
            }
        });
        seen.load(Relaxed)
    };
    assert_eq!([early(2, true), early(5, true), early(2, false)], [2, 5, 0]);
}

#[test]
fn workers_are_refused_in_a_group() {
    ProcessGroup::threads(2, |group| {
        let kind = [Kind::Cuda, Kind::Remote][group.rank()];
        let drivers = Fake::new(devices(kind, 2)).drivers();
        let error = config(&group)
            .init_with(stack(), vec![Device::flex(); 2], drivers)
            .unwrap_err();
        assert!(
            error
                .to_string()
                .contains("rank 1 failed: workers cannot be"),
            "{error}"
        );
    });
}

#[test]
fn a_chosen_bucket_size_decides_the_number_of_buckets() {
    let buckets = |bucket_bytes| {
        ProcessGroup::threads(2, |group| {
            let wide = Vec::from_iter((0..4).map(|seed| linear(256, 256, seed)));
            let config = config(&group).with_bucket_bytes(bucket_bytes);
            let (model, _) = wrap(&config, wide, devices(Kind::Cpu, 1));
            let (placement, transport) = (model.placement().unwrap(), &model.mesh().transport);
            crate::engine::count_buckets(&placement, group.size(), transport)
        })
    };
    assert_eq!(
        [1, 512 << 10, 1 << 30].map(|bytes| buckets(bytes)[0]),
        [4, 2, 1]
    );
}
