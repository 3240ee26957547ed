//! Which replica updates which elements of which parameter.
//!
//! Each rank gets about as many bytes, and divides them among its replicas. Small parameters are dealt
//! out whole. Large ones are cut to fill what is left of each *hand*, if their optimizer allows it.

use std::ops::Range;

use burn::module::{Module, ParamId};
use burn::tensor::{DType, Shape};

use crate::collective::{GRAIN, balance};
use crate::engine::into_buckets;
use crate::error::Error;
use crate::params::{Layout, Role, places, visited_tensors};
use crate::runtime::Topology;
use crate::tensor::{AnyTensor, Flat};

/// Replicas of one rank share its memory, so a cut among them pays only if it saves time.
const SMALLEST_CUT_IN_A_RANK: usize = 1 << 17;

/// A parameter below this fraction of a hand cannot spoil the balance, and stays whole.
const SMALL: usize = 25;

/// A hand may be this fraction too large, if that saves a cut.
const SLACK: usize = 50;

/// A trainable parameter.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Parameter {
    /// The index of its entry.
    pub(crate) entry: usize,
    pub(crate) id: ParamId,
    pub(crate) path: String,
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    /// The elements that this process updates.
    pub(super) span: Range<usize>,
}

impl Parameter {
    /// With all its elements.
    pub(crate) fn new(
        entry: usize,
        (id, path): (ParamId, String),
        shape: Shape,
        dtype: DType,
    ) -> Self {
        Self {
            entry,
            id,
            path,
            span: 0..shape.num_elements(),
            shape,
            dtype,
        }
    }

    /// Those of `module`, each with all its elements.
    pub(super) fn all<M: Module>(module: &M, layout: &Layout) -> Vec<Self> {
        let found = layout
            .entries
            .iter()
            .zip(places(module))
            .zip(visited_tensors(module));
        (found.enumerate())
            .filter(|(_, ((entry, _), _))| entry.role == Role::Trainable)
            .map(|(index, ((entry, place), visited))| {
                Self::new(
                    index,
                    (entry.id, place.path),
                    visited.tensor.shape(),
                    entry.dtype,
                )
            })
            .collect()
    }

    /// The shape in which an optimizer sees these elements of it.
    pub(super) fn shape_of(&self, range: &Range<usize>) -> Shape {
        match range.len() == self.shape.num_elements() {
            true => self.shape.clone(),
            false => Shape::new([range.len()]),
        }
    }

    /// These elements of it, counted from the start of its span.
    pub(super) fn in_span(&self, range: &Range<usize>) -> Range<usize> {
        range.start - self.span.start..range.end - self.span.start
    }

    pub(super) fn resized(&self) -> Error {
        Error::config(format!(
            "the optimizer has state of another shape for `{}`, which is now {:?}; give a \
             parameter a new `ParamId` when you resize it",
            self.path,
            self.shape.as_slice()
        ))
    }
}

/// Some elements of a flattened parameter, and their owner.
#[derive(Debug)]
pub(crate) struct Part {
    pub(crate) of: Parameter,
    pub(crate) range: Range<usize>,
    pub(crate) replica: usize,
    pub(crate) rank: usize,
}

/// Names a part, whoever owns it.
pub(crate) type PartKey = (ParamId, Range<usize>);

impl Part {
    /// Its elements of `value`, which is the part or its whole parameter.
    pub(crate) fn cut(&self, value: AnyTensor) -> Flat {
        match value.len() == self.range.len() {
            true => value.into_flat(),
            false => value.slice(self.range.clone()).into_flat(),
        }
    }

    pub(crate) fn key(&self) -> PartKey {
        (self.of.id, self.range.clone())
    }
}

/// The parts of each parameter, which are next to each other.
pub(super) fn by_parameter<'a, 'p>(parts: &'a [&'p Part]) -> impl Iterator<Item = &'a [&'p Part]> {
    parts.chunk_by(|a, b| a.of.entry == b.of.entry)
}

/// The parts of the spans of `parameters`, in the order of the layout and then of their elements.
///
/// If gradients travel in several `buckets`, each of those is dealt out evenly, so that it keeps all links
/// busy. They are taken to follow the layout backwards; if they do not, that only costs time.
pub(super) fn divide(
    parameters: &[Parameter],
    (topology, buckets): (&Topology, usize),
    mut can_cut: impl FnMut(&Parameter) -> bool,
) -> Vec<Part> {
    let whole = parameters.iter().enumerate().map(|(index, of)| Run {
        index,
        range: of.span.clone(),
        width: of.dtype.size(),
    });

    let mut hosts: Vec<_> = (0..topology.ranks.len())
        .map(|rank| (rank, topology.replicas_at(rank)))
        .collect();
    hosts.retain(|(_, replicas)| !replicas.is_empty());
    let is_divisible = |of: &Parameter| of.shape.num_elements() < 2 * GRAIN || can_cut(of);
    let buckets = if buckets > 1 && parameters.iter().all(is_divisible) {
        buckets
    } else {
        1
    };
    let mut deal = |runs, bins, smallest| {
        deal(runs, bins, |run| {
            run.range.len() >= smallest && can_cut(&parameters[run.index])
        })
    };
    let mut hands = vec![Vec::new(); hosts.len()];
    for bucket in into_buckets(whole.rev().collect(), Run::bytes, buckets) {
        // The emptiest so far gets the most.
        hands.sort_by_cached_key(|hand: &Vec<Run>| load(hand));
        let mut dealt = deal(bucket, hosts.len(), 2 * GRAIN);
        dealt.sort_by_cached_key(|hand| std::cmp::Reverse(load(hand)));
        hands
            .iter_mut()
            .zip(dealt)
            .for_each(|(hand, more)| hand.extend(more));
    }
    let mut parts = Vec::new();
    for (hand, (rank, replicas)) in hands.into_iter().zip(hosts) {
        let hands = deal(hand, replicas.len(), SMALLEST_CUT_IN_A_RANK);
        for (hand, replica) in hands.into_iter().zip(replicas) {
            parts.extend(hand.into_iter().map(|run| Part {
                of: parameters[run.index].clone(),
                range: run.range,
                replica,
                rank,
            }));
        }
    }
    parts.sort_by_key(|part| (part.of.entry, part.range.start));
    parts
}

#[derive(Clone, Debug)]
struct Run {
    index: usize,
    range: Range<usize>,
    /// The bytes of one element.
    width: usize,
}

impl Run {
    fn bytes(&self) -> usize {
        self.range.len() * self.width
    }
}

fn load(hand: &[Run]) -> usize {
    hand.iter().map(Run::bytes).sum()
}

/// Deals `runs` into `bins` hands of about equal size, with at most `bins - 1` cuts.
fn deal(runs: Vec<Run>, bins: usize, mut can_cut: impl FnMut(&Run) -> bool) -> Vec<Vec<Run>> {
    let sizes = |runs: &[Run]| Vec::from_iter(runs.iter().map(Run::bytes));
    let deal_whole = |runs: Vec<Run>| {
        let mut hands = vec![Vec::new(); bins];
        for (bin, run) in balance(&sizes(&runs), bins).into_iter().zip(runs) {
            hands[bin].push(run);
        }
        hands
    };
    let even = load(&runs).div_ceil(bins);
    let uncut = deal_whole(runs.clone());
    if uncut.iter().all(|hand| load(hand) <= even + even / SLACK) {
        return uncut;
    }

    let (large, small): (Vec<_>, _) =
        (runs.into_iter()).partition(|run| run.bytes() > even / SMALL && can_cut(run));
    let mut hands = deal_whole(small);
    // The large runs are poured into the emptiest hands, until those are level.
    hands.sort_by_cached_key(|hand| load(hand));
    let mut left = load(&large);
    let mut large = Vec::from_iter(large.into_iter().rev());
    let mut loads = Vec::from_iter(hands.iter().map(|hand| load(hand)));
    while loads.len() > 1
        && loads[loads.len() - 1] * loads.len() > left + loads.iter().sum::<usize>()
    {
        loads.pop();
    }
    for (bin, hand) in hands.iter_mut().enumerate().take(loads.len()) {
        let level = (left + loads[bin..].iter().sum::<usize>()).div_ceil(loads.len() - bin);
        let mut room = level.saturating_sub(loads[bin]);
        let is_last = bin + 1 == loads.len();
        while let Some(mut run) = large.pop_if(|_| is_last || room > level / SLACK / bins) {
            let fits = room.div_ceil(run.width).next_multiple_of(GRAIN);
            if !is_last && run.bytes() > room + level / SLACK && fits < run.range.len() {
                let cut = run.range.start + fits;
                large.push(Run {
                    range: cut..run.range.end,
                    ..run
                });
                run.range.end = cut;
            }
            (room, left) = (room.saturating_sub(run.bytes()), left - run.bytes());
            hand.push(run);
        }
    }
    hands
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::*;

    fn dealt(lens: &[usize], bins: usize, can_cut: impl Fn(usize) -> bool) -> Vec<Vec<Run>> {
        let run = |(index, &len)| Run {
            index,
            range: 0..len,
            width: 4,
        };
        let runs = lens.iter().enumerate().map(run).collect();
        deal(runs, bins, |run| can_cut(run.index))
    }

    #[test]
    fn every_element_has_one_owner_and_no_hand_is_a_tenth_too_large() {
        let config = ProptestConfig {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        };
        let len = prop_oneof![0..300_usize, 0..50_000_usize, 0..5_000_000_usize];
        let cases = (
            prop::collection::vec(len, 1..40),
            1..65_usize,
            any::<bool>(),
        );
        let check = |(lens, bins, cuts_all): (Vec<usize>, usize, bool)| {
            let can_cut = |index: usize| cuts_all || index.is_multiple_of(2);
            let hands = dealt(&lens, bins, can_cut);
            let mut runs = Vec::from_iter(hands.iter().flatten());
            prop_assert!(runs.len() < lens.len() + bins);
            runs.sort_by_key(|run| (run.index, run.range.start));
            let mut ends = vec![0; lens.len()];
            for Run { index, range, .. } in runs {
                prop_assert!(range.start == ends[*index] && range.start.is_multiple_of(GRAIN));
                prop_assert!(can_cut(*index) || range.len() == lens[*index]);
                ends[*index] = range.end;
            }
            prop_assert_eq!(&ends, &lens);
            let even = lens.iter().sum::<usize>() / bins;
            for hand in hands.iter().filter(|_| cuts_all) {
                let len: usize = hand.iter().map(|run| run.range.len()).sum();
                prop_assert!(len <= even + even / 10 + GRAIN, "{len} against {even}");
            }
            Ok(())
        };
        TestRunner::new(config).run(&cases, check).unwrap();
    }

    #[test]
    fn layers_that_divide_evenly_are_not_cut() {
        let hands = dealt(&[65_536, 256].repeat(16), 8, |_| panic!("nothing is asked"));
        assert!(hands.iter().all(|hand| hand.len() == 4));
    }
}
