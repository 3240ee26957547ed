//! Which replica updates which elements of which parameter.
//!
//! Each rank gets about as many bytes, and shares them among its replicas. Small parameters are dealt
//! out whole. Large ones are cut to fill what is left of each share, if their optimizer allows it.

use std::ops::Range;

use burn::module::{Module, ParamId};
use burn::tensor::{DType, Shape};

use crate::collective::balance;
use crate::engine::into_buckets;
use crate::params::{Role, places, visited_tensors};
use crate::store::Placement;

/// Cuts fall on multiples of this many elements, where a GPU can slice without a copy.
const GRAIN: usize = 256;

/// Replicas of one rank share its memory, so a cut among them pays only if it saves time.
const SMALLEST_CUT_IN_A_RANK: usize = 1 << 17;

/// A parameter below this fraction of a share cannot spoil the balance, and stays whole.
const SMALL: usize = 25;

/// A share may be this fraction too large, if that saves a cut.
const SLACK: usize = 50;

/// A trainable parameter.
#[derive(Clone, Debug)]
pub(super) struct Parameter {
    /// The index of its entry.
    pub(super) entry: usize,
    pub(super) id: ParamId,
    pub(super) path: String,
    pub(super) shape: Shape,
    pub(super) dtype: DType,
}

/// Some elements of a flattened parameter, and their owner.
#[derive(Debug)]
pub(super) struct Part {
    pub(super) of: Parameter,
    pub(super) range: Range<usize>,
    pub(super) replica: usize,
    pub(super) rank: usize,
    /// Whether this is a second copy, which is stepped only so that its state is there if needed.
    pub(super) is_spare: bool,
}

impl Part {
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
/// If gradients travel in several `buckets`, each of those is shared out evenly, so that it keeps all links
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
    let whole = parameters.iter().enumerate().map(|(index, of)| Piece {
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
    let mut deal = |pieces, bins, smallest| {
        deal(pieces, bins, |piece| {
            piece.range.len() >= smallest && can_cut(&parameters[piece.index])
        })
    };
    let mut shares = vec![Vec::new(); hosts.len()];
    for bucket in into_buckets(whole.rev().collect(), Piece::bytes, buckets) {
        // The emptiest so far gets the most.
        shares.sort_by_cached_key(|share: &Vec<Piece>| load(share));
        let mut dealt = deal(bucket, hosts.len(), 2 * GRAIN);
        dealt.sort_by_cached_key(|share| std::cmp::Reverse(load(share)));
        shares
            .iter_mut()
            .zip(dealt)
            .for_each(|(share, more)| share.extend(more));
    }
    let mut parts = Vec::new();
    for (share, (rank, replicas)) in shares.into_iter().zip(hosts) {
        let shares = deal(share, replicas.len(), SMALLEST_CUT_IN_A_RANK);
        for (share, replica) in shares.into_iter().zip(replicas) {
            parts.extend(share.into_iter().map(|piece| Part {
                of: parameters[piece.index].clone(),
                range: piece.range,
                replica,
                rank,
                is_spare: false,
            }));
        }
    }
    parts.sort_by_key(|part| (part.of.entry, part.range.start));
    parts
}

#[derive(Clone, Debug)]
struct Piece {
    index: usize,
    range: Range<usize>,
    /// The bytes of one element.
    width: usize,
}

impl Piece {
    fn bytes(&self) -> usize {
        self.range.len() * self.width
    }
}

fn load(share: &[Piece]) -> usize {
    share.iter().map(Piece::bytes).sum()
}

/// Deals `pieces` into `bins` shares of about equal size, with at most `bins - 1` cuts.
fn deal(
    pieces: Vec<Piece>,
    bins: usize,
    mut can_cut: impl FnMut(&Piece) -> bool,
) -> Vec<Vec<Piece>> {
    let sizes = |pieces: &[Piece]| Vec::from_iter(pieces.iter().map(Piece::bytes));
    let deal_whole = |pieces: Vec<Piece>| {
        let mut shares = vec![Vec::new(); bins];
        for (bin, piece) in balance(&sizes(&pieces), bins).into_iter().zip(pieces) {
            shares[bin].push(piece);
        }
        shares
    };
    let even = load(&pieces).div_ceil(bins);
    let uncut = deal_whole(pieces.clone());
    if uncut.iter().all(|share| load(share) <= even + even / SLACK) {
        return uncut;
    }

    let (large, small): (Vec<_>, _) =
        (pieces.into_iter()).partition(|piece| piece.bytes() > even / SMALL && can_cut(piece));
    let mut shares = deal_whole(small);
    // The large pieces are poured into the emptiest shares, until those are level.
    shares.sort_by_cached_key(|share| load(share));
    let mut left = load(&large);
    let mut large = Vec::from_iter(large.into_iter().rev());
    let mut loads = Vec::from_iter(shares.iter().map(|share| load(share)));
    while loads.len() > 1
        && loads[loads.len() - 1] * loads.len() > left + loads.iter().sum::<usize>()
    {
        loads.pop();
    }
    for (bin, share) in shares.iter_mut().enumerate().take(loads.len()) {
        let level = (left + loads[bin..].iter().sum::<usize>()).div_ceil(loads.len() - bin);
        let mut room = level.saturating_sub(loads[bin]);
        let is_last = bin + 1 == loads.len();
        while let Some(mut piece) = large.pop_if(|_| is_last || room > level / SLACK / bins) {
            let fits = room.div_ceil(piece.width).next_multiple_of(GRAIN);
            if !is_last && piece.bytes() > room + level / SLACK && fits < piece.range.len() {
                let cut = piece.range.start + fits;
                large.push(Piece {
                    range: cut..piece.range.end,
                    ..piece
                });
                piece.range.end = cut;
            }
            (room, left) = (room.saturating_sub(piece.bytes()), left - piece.bytes());
            share.push(piece);
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::*;

    fn dealt(lens: &[usize], bins: usize, can_cut: impl Fn(usize) -> bool) -> Vec<Vec<Piece>> {
        let piece = |(index, &len)| Piece {
            index,
            range: 0..len,
            width: 4,
        };
        let pieces = lens.iter().enumerate().map(piece).collect();
        deal(pieces, bins, |piece| can_cut(piece.index))
    }

    #[test]
    fn every_element_has_one_owner_and_no_share_is_a_tenth_too_large() {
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
            let shares = dealt(&lens, bins, can_cut);
            let mut pieces = Vec::from_iter(shares.iter().flatten());
            prop_assert!(pieces.len() < lens.len() + bins);
            pieces.sort_by_key(|piece| (piece.index, piece.range.start));
            let mut ends = vec![0; lens.len()];
            for Piece { index, range, .. } in pieces {
                prop_assert!(range.start == ends[*index] && range.start.is_multiple_of(GRAIN));
                prop_assert!(can_cut(*index) || range.len() == lens[*index]);
                ends[*index] = range.end;
            }
            prop_assert_eq!(&ends, &lens);
            let even = lens.iter().sum::<usize>() / bins;
            for share in shares.iter().filter(|_| cuts_all) {
                let len: usize = share.iter().map(|piece| piece.range.len()).sum();
                prop_assert!(len <= even + even / 10 + GRAIN, "{len} against {even}");
            }
            Ok(())
        };
        TestRunner::new(config).run(&cases, check).unwrap();
    }

    #[test]
    fn layers_that_divide_evenly_are_not_cut() {
        let shares = dealt(&[65_536, 256].repeat(16), 8, |_| panic!("nothing is asked"));
        assert!(shares.iter().all(|share| share.len() == 4));
    }
}
