//! Training with sharded weights, beside the bare module.

use burn::module::{Param, Reparameterization, Reparameterizer};
use burn::optim::{MuonConfig, SgdConfig};
use burn::tensor::FloatDType;
use burn_data_parallel::Shared;

use super::*;

programs!(
    experts_uneven_rows_and_a_process_without_a_batch_give_the_bare_weights,
    accumulation_with_two_terms_and_clipping_gives_them_too,
    a_failure_anywhere_in_a_step_changes_nothing,
    one_loop_trains_whole_and_sharded_weights_in_place,
);

fn experts_uneven_rows_and_a_process_without_a_batch_give_the_bare_weights(group: &ProcessGroup) {
    let (mut trainer, mut bare) = (
        shard(group, TrainerConfig::new(), net()),
        Bare::new(net(), adamw()),
    );
    for (seed, counts) in [[4, 1, 7], [0, 5, 2], [1, 1, 9], [6, 0, 0]]
        .iter()
        .enumerate()
    {
        let (all, own) = deal(counts, group.rank(), seed);
        let expected = values(&bare.net.valid().loss((
            all.0.clone().without_autodiff(),
            all.1.clone().without_autodiff(),
        )));
        assert_within(
            &[trainer.evaluate(own.clone(), Net::mean_loss).unwrap().loss],
            &expected,
            TOLERANCE,
        );
        let update = trainer.step_over(RATE, own, Net::mean_loss).unwrap();
        assert_within(
            &[update.loss, update.grad_norm],
            &bare.step(|net| net.loss(all)),
            TOLERANCE,
        );
    }
    let mut whole = trainer.into_model().unwrap();
    assert_same_state(&whole.clone().unfreeze(), &bare.net.clone().unfreeze());
    assert_same_bits(group, &whole, &[]);
    // It is a plain module again, and trains.
    let mut again = Bare::new(whole, adamw());
    again.step(|net| net.loss(batch(5, 0, &home())));
    whole = again.net;
    assert_ne!(state(&whole), state(&bare.net));
}

fn one_loop_trains_whole_and_sharded_weights_in_place(group: &ProcessGroup) {
    /// Gives the bare module after the same steps. Neither the panic nor the skipped update may cost any state.
    fn train<W>(trainer: &mut Trainer<Net, W>, group: &ProcessGroup) -> Net {
        let mut bare = Bare::new(net(), adamw());
        for seed in 0..3 {
            let (all, own) = deal(&[4, 1, 7], group.rank(), seed);
            let failing = |_: &Net, _| -> Loss { panic!("my bug") };
            assert_error(trainer.step_over(RATE, own.clone(), failing), &["my bug"]);
            let skipped = trainer.step_over(RATE, own.clone(), |net, batch| {
                Loss::mean(net.loss(batch) * f32::NAN)
            });
            assert!(!skipped.unwrap().applied);
            trainer.step_over(RATE, own, Net::mean_loss).unwrap();
            bare.step(|net| net.loss(all));
        }
        bare.net
    }
    let in_place = TrainerConfig::new().with_in_place(true);
    let model = || config(group).init(net(), [flex(), flex()]).unwrap();
    let mut whole = in_place.init(model(), adamw()).unwrap();
    let bare = train(&mut whole, group);
    assert_same_state(whole.model(), &bare);

    let mut sharded = shard(group, in_place.clone(), net());
    let bare = train(&mut sharded, group);
    assert_same_state(&sharded.into_model().unwrap(), &bare);

    let refused = in_place.with_recovery(true).init(model(), adamw());
    assert_error(refused, &["`with_recovery`", "`with_in_place`"]);
}

fn accumulation_with_two_terms_and_clipping_gives_them_too(group: &ProcessGroup) {
    let net = || Net {
        norm: None,
        ..net()
    };
    let (mut trainer, mut bare) = (
        shard(group, TrainerConfig::new().with_clip_norm(0.05), net()),
        Bare::new(net(), adamw()),
    );
    bare.clip = 0.05;
    for seed in 0..3 {
        let (all, own): (Vec<_>, Vec<_>) = [[2, 3, 1], [4, 0, 2]]
            .iter()
            .map(|counts| deal(counts, group.rank(), seed + counts[0]))
            .unzip();
        let (x, y) = all.into_iter().unzip();
        let (all, own) = (
            (Tensor::cat(x, 0), Tensor::cat(y, 0)),
            own.into_iter().flatten(),
        );
        let (update, expected) = match seed {
            // Some processes have no row of that class, and so a count of 0.
            0 => (
                trainer.step_over(RATE, own, |net, batch| {
                    let (_, loss, count) = net.terms(batch);
                    Loss::mean_over(loss, count)
                }),
                bare.step(|net| net.terms(all).1),
            ),
            _ => (
                trainer.step_over(RATE, own, Net::two_terms),
                bare.step(|net| {
                    let (first, second, _) = net.terms(all);
                    first + second
                }),
            ),
        };
        let update = update.unwrap();
        assert_within(&[update.loss, update.grad_norm], &expected, TOLERANCE);
        assert!(update.grad_norm > 0.05);
    }
    assert_same_state(&trainer.into_model().unwrap(), &bare.net);
}

fn a_failure_anywhere_in_a_step_changes_nothing(group: &ProcessGroup) {
    let net = || Net {
        norm: None,
        ..net()
    };
    let (mut trainer, mut bare) = (
        shard(group, TrainerConfig::new(), net()),
        Bare::new(net(), adamw()),
    );
    for (culprit, is_early) in [(0, true), (1, false), (2, true)] {
        let (all, own) = rows(group, culprit);
        let failed = trainer.step(RATE, own.clone(), |net, batch| {
            assert!(group.rank() != culprit || !is_early, "a bug");
            let loss = net.mean_loss(batch);
            assert!(group.rank() != culprit, "a bug");
            loss
        });
        assert_blames(failed, Some(culprit), &["a bug"]);
        // The gradient of a root at 0 is not finite.
        let poison = |net: &Net| {
            (net.middle.weight.val().sum() * 0.0 + f32::from(group.rank() != culprit)).sqrt()
        };
        let skipped = trainer.step(RATE, own.clone(), |net, batch| {
            Loss::mean(net.loss(batch) + poison(net))
        });
        assert!(!skipped.unwrap().applied);
        trainer.step(RATE, own, Net::mean_loss).unwrap();
        bare.step(|net| net.loss(all));
    }
    assert_eq!([trainer.steps(), trainer.attempts()], [3, 6]);
    assert_same_state(&trainer.into_model().unwrap(), &bare.net);
}

#[test]
fn tied_and_reused_weights_train_in_f32_and_in_both_half_types() {
    let net = Language::lazy();
    drop(state(&net));
    for (dtype, tolerance) in [
        (FloatDType::F32, TOLERANCE),
        (FloatDType::BF16, 0.05),
        (FloatDType::F16, 0.01),
    ] {
        let mut bare = Bare::new(net.clone(), adamw());
        let expected = [(); 2].map(|()| bare.step(|net| net.loss(tokens(None))));
        let found = ProcessGroup::threads(SIZE, |group| {
            let mut trainer = shard(
                &group,
                TrainerConfig::new().with_compute_dtype(dtype),
                net.clone(),
            );
            let step = || {
                trainer
                    .step(RATE, tokens(Some(group.rank())), |net, x| {
                        Loss::mean(net.loss(x))
                    })
                    .unwrap()
            };
            let applied = std::iter::repeat_with(step)
                .filter(|update| update.applied)
                .take(2);
            let found = Vec::from_iter(applied.flat_map(|update| [update.loss, update.grad_norm]));
            (found, trainer.into_model().unwrap())
        });
        assert_within(&found[0].0, expected.as_flattened(), tolerance);
        assert_named_within(&state(&found[0].1), &state(&bare.net), tolerance);
    }
}

#[test]
fn an_embeddings_gradient_is_added_up_in_f32() {
    on_threads(2, |group| {
        let table = Embedding {
            weight: Param::from_tensor(Tensor::zeros([4096, 1], &home())),
        };
        let config = TrainerConfig::new().with_compute_dtype(FloatDType::BF16);
        let ids = Tensor::<2, Int>::zeros([4096, 1], &home());
        let loss = |net: &Embedding, ids| Loss::mean(net.forward(ids).cast(DType::F32).mean());
        assert_eq!(
            shard(group, config, table)
                .step(RATE, ids, loss)
                .unwrap()
                .grad_norm,
            1.0
        );
    });
}

#[test]
fn a_seeded_lazy_model_starts_as_the_bare_one_in_a_group_of_any_size() {
    process::alone(&[], || {
        flex().seed(7);
        let expected = state(&Language::lazy());
        for size in [1, 2, 5] {
            flex().seed(7);
            let start = |group| {
                state(
                    &shard(&group, TrainerConfig::new(), Language::lazy())
                        .into_model()
                        .unwrap(),
                )
            };
            assert!(
                ProcessGroup::threads(size, start)
                    .iter()
                    .all(|own| *own == expected)
            );
        }
    });
}

#[test]
fn an_optimizer_goes_on_from_its_state_and_shared_tensors_meet_the_weights() {
    on_threads(2, |group| {
        let mut bare = Bare::new(linear(WIDTH, WIDTH, 1, &home()), adamw());
        let (x, shift) = (
            pattern([3, WIDTH], 0, &home()),
            pattern([1, WIDTH], 1, &home()),
        );
        let loss = |net: &Linear, x, shift: Tensor<2>| (net.forward(x) + shift).square().mean();
        bare.step(|net| loss(net, x.clone(), shift.clone()));
        let mut trainer = TrainerConfig::new()
            .init_sharded(bare.net.clone(), group, &home(), bare.optimizer.clone())
            .unwrap();
        assert_error(
            trainer.step(RATE, x.clone(), |net, x| {
                Loss::mean(loss(net, x, shift.clone()))
            }),
            &["captured", "`Shared`"],
        );
        trainer
            .step(
                RATE,
                (x.clone(), Shared(shift.clone())),
                |net, (x, Shared(shift))| Loss::mean(loss(net, x, shift)),
            )
            .unwrap();
        bare.step(|net| loss(net, x, shift));
        assert_same_state(&trainer.into_model().unwrap(), &bare.net);
    });
}

#[derive(Module, Debug)]
struct Doubled {}

impl Reparameterization for Doubled {
    const NAME: &str = "doubled";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        base * 2.0
    }
}

impl Reparameterizer for Doubled {
    type Reparam = Self;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Self>) {
        (param, Some(Self {}))
    }
}

#[test]
fn what_cannot_work_is_refused_by_name() {
    on_threads(2, |group| {
        let layer = || linear(WIDTH, WIDTH, 0, &home());
        let (config, sgd) = (TrainerConfig::new, || SgdConfig::new().init());
        let init = |config: TrainerConfig, net, optimizer| {
            config.init_sharded(net, group, &home(), optimizer)
        };
        assert_error(
            init(
                config(),
                layer().apply_reparameterization(Doubled {}),
                sgd(),
            ),
            &["reparameterization", "materialize"],
        );
        assert_error(
            init(config(), layer(), MuonConfig::new().init()),
            &["`weight`", "Muon"],
        );
        assert_error(
            init(config().with_recovery(true), layer(), sgd()),
            &["with_recovery"],
        );
        assert_error(
            init(
                config(),
                linear(WIDTH, WIDTH + group.rank(), 0, &home()),
                sgd(),
            ),
            &["elements in `weight`"],
        );
        assert_error(
            config().init_sharded(layer(), group, &ndarray(), sgd()),
            &["back end"],
        );
        assert_error(
            config().init_sharded(vec![layer(); 2], group, &home(), sgd()),
            &["`0.weight` and `1.weight`"],
        );
        assert_error(
            config().init_sharded(BatchNormConfig::new(2).init(&home()), group, &home(), sgd()),
            &["SyncBatchNorm"],
        );
    });
}
