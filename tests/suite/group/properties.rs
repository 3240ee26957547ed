//! Random groups, trainers, optimizers, rows, options, failures, evaluations and resumes, against the bare module.

use std::path::Path;

use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdaGradConfig, AdamConfig, AdanConfig, LambConfig, RmsPropConfig, SgdConfig};
use burn_data_parallel::{Evaluation, ShardedTrainer};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::*;

#[derive(Clone, Debug)]
struct Case {
    /// By process.
    replicas: Vec<usize>,
    is_sharded: bool,
    /// An index into `optimizers()`.
    optimizer: usize,
    /// Whether the frozen reference is a clone of the layer that trains, and so has its ids.
    shares_ids: bool,
    is_normed: bool,
    has_two_terms: bool,
    overlap: bool,
    micro_batch: Option<usize>,
    clip: f64,
    updates: Vec<Update>,
}

#[derive(Clone, Debug)]
struct Update {
    /// The rows of each batch of each process.
    rows: Vec<Vec<usize>>,
    /// A process whose closure panics in the first attempt.
    culprit: Option<usize>,
    is_evaluated: bool,
    /// Whether a new trainer, of the other kind if the optimizer allows it, takes over from a checkpoint afterwards.
    is_resumed: bool,
}

/// The epsilons keep these optimizers from turning rounding noise into a step. Only the last needs whole tensors.
fn optimizers() -> [ModuleOptimizer; 7] {
    let momentum = Some(MomentumConfig::new());
    [
        adamw(),
        AdamConfig::new().with_epsilon(1e-2).init(),
        SgdConfig::new().with_momentum(momentum).init(),
        AdaGradConfig::new().with_epsilon(1e-2).init(),
        RmsPropConfig::new().with_epsilon(1e-2).init(),
        AdanConfig::new().with_epsilon(1e-2).init(),
        LambConfig::new().with_epsilon(1e-2).init(),
    ]
}
const NEEDS_WHOLE_TENSORS: usize = 6;

/// A model, after a frozen reference for its middle layer.
type Pair = (Linear, Net);

fn pair(case: &Case, shares_ids: bool) -> Pair {
    let net = if case.is_normed {
        Net::normed()
    } else {
        Net::new()
    };
    let reference = if shares_ids {
        net.middle.clone()
    } else {
        Net::new().middle
    };
    (reference.freeze(), net)
}

/// A factor of the loss, which is 1 until the middle layer has left its reference.
fn drift((reference, net): &Pair) -> Tensor<1> {
    (net.middle.weight.val() - reference.weight.val())
        .square()
        .sum()
        + 1.0
}

enum AnyTrainer {
    Whole(Trainer<Pair>),
    Sharded(ShardedTrainer<Pair>),
}

/// Makes the same call on either kind of trainer.
macro_rules! on_either {
    ($trainer:expr, $($call:tt)*) => {
        match $trainer {
            AnyTrainer::Whole(trainer) => trainer.$($call)*,
            AnyTrainer::Sharded(trainer) => trainer.$($call)*,
        }
    };
}

fn start(case: &Case, group: &ProcessGroup, is_sharded: bool) -> AnyTrainer {
    let (net, optimizer) = (
        pair(case, case.shares_ids),
        optimizers()[case.optimizer].clone(),
    );
    let trainer = TrainerConfig::new().with_clip_norm(case.clip);
    if is_sharded && case.optimizer != NEEDS_WHOLE_TENSORS {
        return AnyTrainer::Sharded(
            trainer
                .init_sharded(net, group, &home(), optimizer)
                .unwrap(),
        );
    }
    let config = config(group).with_overlap(case.overlap);
    let config = (case.micro_batch.into_iter()).fold(config, DataParallelConfig::with_micro_batch);
    let model = config
        .init(net, mixed(case.replicas[group.rank()]))
        .unwrap();
    AnyTrainer::Whole(trainer.init(model, optimizer).unwrap())
}

fn cases() -> impl Strategy<Value = Case> {
    use prop::{collection::vec, option};
    (1..=5_usize).prop_flat_map(|size| {
        let update = (
            vec(vec(1..6_usize, 0..3), size),
            option::weighted(0.3, 0..size),
            any::<[bool; 2]>(),
        );
        let update = update.prop_map(|(rows, culprit, [is_evaluated, is_resumed])| Update {
            rows,
            culprit,
            is_evaluated,
            is_resumed,
        });
        let clip = prop_oneof![Just(f64::INFINITY), 0.01..1.0];
        let all = (
            vec(1..4_usize, size),
            any::<[bool; 5]>(),
            0..optimizers().len(),
            option::of(1..4_usize),
            clip,
            vec(update, 4),
        );
        all.prop_map(|(replicas, flags, optimizer, micro_batch, clip, updates)| {
            let [is_sharded, shares_ids, is_normed, has_two_terms, overlap] = flags;
            Case {
                replicas,
                is_sharded,
                optimizer,
                shares_ids,
                is_normed: is_normed && micro_batch.is_none(),
                has_two_terms,
                overlap: overlap || has_two_terms,
                micro_batch,
                clip,
                updates,
            }
        })
    })
}

/// The loss of all `batches` as one, where each goes through the model by itself.
fn bare_loss(pair: &Pair, batches: Vec<Batch>, has_two_terms: bool) -> Tensor<1> {
    let net = &pair.1;
    let terms = Vec::from_iter(
        batches
            .into_iter()
            .map(|batch| (batch.0.dims()[0], net.terms(batch))),
    );
    let mean = |parts: Vec<(Tensor<1>, usize)>| {
        let total = parts.iter().map(|(_, count)| count).sum::<usize>().max(1);
        let parts = parts
            .into_iter()
            .map(|(part, count)| part * (count as f64 / total as f64));
        Tensor::cat(parts.collect(), 0).sum()
    };
    let both = |(rows, (first, second, count))| ((first, rows), (second, count));
    let (firsts, seconds) = terms.into_iter().map(both).unzip();
    mean(firsts) * drift(pair) + mean(seconds) * f64::from(has_two_terms)
}

fn loss(pair: &Pair, batch: Batch, has_two_terms: bool) -> Loss {
    let (first, second, count) = pair.1.terms(batch);
    let first = Loss::mean(first * drift(pair));
    if has_two_terms {
        first + Loss::mean_over(second, count)
    } else {
        first
    }
}

fn run(case: &Case, group: &ProcessGroup, checkpoint: &Path) {
    let mut trainer = start(case, group, case.is_sharded);
    let mut bare = Bare {
        clip: case.clip,
        ..Bare::new(pair(case, false), optimizers()[case.optimizer].clone())
    };
    for (seed, drawn) in case.updates.iter().enumerate() {
        let Update { rows, culprit, .. } = drawn;
        let (all, own): (Vec<_>, Vec<_>) = (0..rows.iter().map(Vec::len).max().unwrap())
            .map(|at| Vec::from_iter(rows.iter().map(|own| own.get(at).copied().unwrap_or(0))))
            .enumerate()
            .map(|(at, counts)| deal(&counts, group.rank(), 3 * seed + at))
            .unzip();
        let own = || own.iter().flatten().cloned();
        let mut attempt = |culprit: Option<usize>| {
            let f = |pair: &Pair, batch| {
                let loss = loss(pair, batch, case.has_two_terms);
                assert!(culprit != Some(group.rank()), "bad data");
                loss
            };
            on_either!(&mut trainer, step_over(RATE, own(), f))
        };
        if all.is_empty() {
            assert_error(attempt(None), &["empty"]);
            continue;
        }
        if let Some(culprit) =
            culprit.filter(|&culprit| !rows[culprit].is_empty() && group.size() > 1)
        {
            assert_blames(attempt(Some(culprit)), Some(culprit), &["bad data"]);
        }
        let update = attempt(None).unwrap();
        let oracle = bare.step(|pair| bare_loss(pair, all.clone(), case.has_two_terms));
        assert_within(&[update.loss, update.grad_norm], &oracle, TOLERANCE);
        assert_eq!(update.output.len(), rows[group.rank()].len());
        if let AnyTrainer::Whole(trainer) = &trainer {
            assert_same_state(trainer.model(), &bare.net);
            assert_same_bits(group, trainer.model(), &[update.loss, update.grad_norm]);
        }
        if drawn.is_evaluated {
            let f = |pair: &Pair, batch| loss(pair, batch, case.has_two_terms);
            let Evaluation { loss, .. } = on_either!(&trainer, evaluate(own(), f)).unwrap();
            let all = all
                .into_iter()
                .map(|(x, y)| (x.inner(), y.inner()))
                .collect();
            assert_values(
                &bare_loss(&bare.net.valid(), all, case.has_two_terms),
                &[loss],
            );
        }
        if drawn.is_resumed {
            on_either!(&trainer, save(checkpoint)).unwrap();
            trainer = start(case, group, matches!(trainer, AnyTrainer::Whole(_)));
            on_either!(&mut trainer, load(checkpoint)).unwrap();
        }
    }
    if let AnyTrainer::Sharded(trainer) = trainer {
        assert_same_state(&trainer.into_model().unwrap(), &bare.net);
    }
}

#[test]
fn any_group_trains_as_the_bare_module_does() {
    let check = |case: Case| {
        let file = tempfile::NamedTempFile::new().unwrap();
        on_threads(case.replicas.len(), move |group| {
            run(&case, group, file.path())
        });
        Ok(())
    };
    let config = ProptestConfig {
        max_shrink_iters: 20,
        ..seeded(24)
    };
    TestRunner::new(config).run(&cases(), check).unwrap();
}
