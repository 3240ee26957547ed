//! Random groups, rows, options and failures, against the bare module.

use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::*;

#[derive(Clone, Debug)]
struct Case {
    /// By process.
    replicas: Vec<usize>,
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
}

fn cases() -> impl Strategy<Value = Case> {
    use prop::{collection::vec, option};
    (1..=5_usize).prop_flat_map(|size| {
        let update = (
            vec(vec(1..6_usize, 0..3), size),
            option::weighted(0.3, 0..size),
        );
        let update = update.prop_map(|(rows, culprit)| Update { rows, culprit });
        let clip = prop_oneof![Just(f64::INFINITY), 0.01..1.0];
        let all = (
            vec(1..4_usize, size),
            any::<[bool; 3]>(),
            option::of(1..4_usize),
            clip,
            vec(update, 4),
        );
        all.prop_map(
            |(replicas, [is_normed, has_two_terms, overlap], micro_batch, clip, updates)| Case {
                replicas,
                is_normed: is_normed && micro_batch.is_none(),
                has_two_terms,
                overlap: overlap || has_two_terms,
                micro_batch,
                clip,
                updates,
            },
        )
    })
}

/// The loss of all `batches` as one, where each goes through the model by itself.
fn bare_loss(net: &Net, batches: Vec<Batch>, has_two_terms: bool) -> Tensor<1> {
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
    mean(firsts) + mean(seconds) * f64::from(has_two_terms)
}

fn run(case: &Case, group: &ProcessGroup) {
    let net = if case.is_normed {
        Net::normed
    } else {
        Net::new
    };
    let config = config(group).with_overlap(case.overlap);
    let config = case
        .micro_batch
        .into_iter()
        .fold(config, DataParallelConfig::with_micro_batch);
    let model = config
        .init(net(), mixed(case.replicas[group.rank()]))
        .unwrap();
    let mut trainer = TrainerConfig::new()
        .with_clip_norm(case.clip)
        .init(model, adamw())
        .unwrap();
    let mut bare = Bare {
        clip: case.clip,
        ..Bare::new(net(), adamw())
    };
    for (seed, Update { rows, culprit }) in case.updates.iter().enumerate() {
        let (all, own): (Vec<_>, Vec<_>) = (0..rows.iter().map(Vec::len).max().unwrap())
            .map(|at| Vec::from_iter(rows.iter().map(|own| own.get(at).copied().unwrap_or(0))))
            .enumerate()
            .map(|(at, counts)| deal(&counts, group.rank(), 3 * seed + at))
            .unzip();
        let mut attempt = |culprit: Option<usize>| {
            trainer.step_over(RATE, own.iter().flatten().cloned(), |net, batch| {
                let loss = if case.has_two_terms {
                    net.two_terms(batch)
                } else {
                    net.mean_loss(batch)
                };
                assert!(culprit != Some(group.rank()), "bad data");
                loss
            })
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
        let oracle = bare.step(|net| bare_loss(net, all, case.has_two_terms));
        assert_within(&[update.loss, update.grad_norm], &oracle, TOLERANCE);
        assert_eq!(update.output.len(), rows[group.rank()].len());
        assert_same_state(trainer.model(), &bare.net);
        assert_same_bits(group, trainer.model(), &[update.loss, update.grad_norm]);
    }
}

#[test]
fn any_group_trains_as_the_bare_module_does() {
    let check = |case: Case| {
        on_threads(case.replicas.len(), move |group| run(&case, group));
        Ok(())
    };
    let config = ProptestConfig {
        max_shrink_iters: 20,
        ..seeded(24)
    };
    TestRunner::new(config).run(&cases(), check).unwrap();
}
