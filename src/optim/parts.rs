//! Which replica updates which elements of which parameter.
//!
//! Each rank gets about as many bytes, and divides them among its replicas. Small parameters are dealt
//! out whole. Large ones are cut to fill what is left of each *hand*, if their optimizer allows it.

use std::ops::Range;

use burn::module::{Module, ParamId};
use burn::tensor::{DType, Shape};

use crate::collective::balance;
use crate::engine::into_buckets;
use crate::params::{Role, places, visited_tensors};
use crate::weights::Placement;

/// Cuts fall on multiples of this many elements, where a GPU can slice without a copy.
const GRAIN: usize = 256;

/// Replicas of one rank share its memory, so a cut among them pays only if it saves time.
const SMALLEST_CUT_IN_A_RANK: usize = 1 << 17;

/// A parameter below this fraction of a hand cannot spoil the balance, and stays whole.
const SMALL: usize = 25;

/// A hand may be this fraction too large, if that saves a cut.
const SLACK: usize = 50;

/// A trainable parameter.
#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    /// The index of its entry.
    pub(crate) entry: usize,
    pub(crate) id: ParamId,
    pub(crate) path: String,
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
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
    pub(crate) fn key(&self) -> PartKey {
        (self.of.id, self.range.clone())
    }

    pub(super) fn is_whole(&self) -> bool {
        self.range.len() == self.of.shape.num_elements()
    }
}

/// The parts of each parameter, which are next to each other.
pub(super) fn by_parameter<'a, 'p>(parts: &'a [&'p Part]) -> impl Iterator<Item = &'a [&'p Part]> {
    parts.chunk_by(|a, b| a.of.entry == b.of.entry)
}

/// The parts of all trainable parameters, in the order of the layout and then of their elements.
///
/// If gradients travel in several `buckets`, each of those is dealt out evenly, so that it keeps all links
/// busy. They are taken to follow the layout backwards; if they do not, that only costs time.
pub(super) fn divide<M: Module>(
    module: &M,
    (placement, buckets): (&Placement, usize),
    mut can_cut: impl FnMut(&Parameter) -> bool,
) -> Vec<Part> {
    let (entries, topology) = (&placement.layout.entries, &placement.topology);
    let found = entries
        .iter()
        .zip(places(module))
        .zip(visited_tensors(module));
    let parameters: Vec<_> = (found.enumerate())
        .filter(|(_, ((entry, _), _))| entry.role == Role::Trainable)
        .map(|(index, ((entry, place), visited))| Parameter {
            entry: index,
            id: entry.id,
            path: place.path,
            shape: visited.tensor.shape(),
            dtype: entry.dtype,
        })
        .collect();
    let whole = parameters.iter().enumerate().map(|(index, of)| Span {
        index,
        range: 0..of.shape.num_elements(),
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
    let mut deal = |spans, bins, smallest| {
        deal(spans, bins, |span| {
            span.range.len() >= smallest && can_cut(&parameters[span.index])
        })
    };
    let mut hands = vec![Vec::new(); hosts.len()];
    for bucket in into_buckets(whole.rev().collect(), Span::bytes, buckets) {
        // The emptiest so far gets the most.
        hands.sort_by_cached_key(|hand: &Vec<Span>| load(hand));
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
            parts.extend(hand.into_iter().map(|span| Part {
                of: parameters[span.index].clone(),
                range: span.range,
                replica,
                rank,
            }));
        }
    }
    parts.sort_by_key(|part| (part.of.entry, part.range.start));
    parts
}

#[derive(Clone, Debug)]
struct Span {
    index: usize,
    range: Range<usize>,
    /// The bytes of one element.
    width: usize,
}

impl Span {
    fn bytes(&self) -> usize {
        self.range.len() * self.width
    }
}

fn load(hand: &[Span]) -> usize {
    hand.iter().map(Span::bytes).sum()
}

/// Deals `spans` into `bins` hands of about equal size, with at most `bins - 1` cuts.
fn deal(spans: Vec<Span>, bins: usize, mut can_cut: impl FnMut(&Span) -> bool) -> Vec<Vec<Span>> {
    let sizes = |spans: &[Span]| Vec::from_iter(spans.iter().map(Span::bytes));
    let deal_whole = |spans: Vec<Span>| {
        let mut hands = vec![Vec::new(); bins];
        for (bin, span) in balance(&sizes(&spans), bins).into_iter().zip(spans) {
            hands[bin].push(span);
        }
        hands
    };
    let even = load(&spans).div_ceil(bins);
    let uncut = deal_whole(spans.clone());
    if uncut.iter().all(|hand| load(hand) <= even + even / SLACK) {
        return uncut;
    }

    let (large, small): (Vec<_>, _) =
        (spans.into_iter()).partition(|span| span.bytes() > even / SMALL && can_cut(span));
    let mut hands = deal_whole(small);
    // The large spans are poured into the emptiest hands, until those are level.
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
        while let Some(mut span) = large.pop_if(|_| is_last || room > level / SLACK / bins) {
            let fits = room.div_ceil(span.width).next_multiple_of(GRAIN);
            if !is_last && span.bytes() > room + level / SLACK && fits < span.range.len() {
                let cut = span.range.start + fits;
                large.push(Span {
                    range: cut..span.range.end,
                    ..span
                });
                span.range.end = cut;
            }
            (room, left) = (room.saturating_sub(span.bytes()), left - span.bytes());
            hand.push(span);
        }
    }
    hands
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::*;

    fn dealt(lens: &[usize], bins: usize, can_cut: impl Fn(usize) -> bool) -> Vec<Vec<Span>> {
        let span = |(index, &len)| Span {
            index,
            range: 0..len,
            width: 4,
        };
        let spans = lens.iter().enumerate().map(span).collect();
        deal(spans, bins, |span| can_cut(span.index))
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
            let mut spans = Vec::from_iter(hands.iter().flatten());
            prop_assert!(spans.len() < lens.len() + bins);
            spans.sort_by_key(|span| (span.index, span.range.start));
            let mut ends = vec![0; lens.len()];
            for Span { index, range, .. } in spans {
                prop_assert!(range.start == ends[*index] && range.start.is_multiple_of(GRAIN));
                prop_assert!(can_cut(*index) || range.len() == lens[*index]);
                ends[*index] = range.end;
            }
            prop_assert_eq!(&ends, &lens);
            let even = lens.iter().sum::<usize>() / bins;
            for hand in hands.iter().filter(|_| cuts_all) {
                let len: usize = hand.iter().map(|span| span.range.len()).sum();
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
