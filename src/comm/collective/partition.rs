//! The one table that says which owner updates which elements.
//!
//! An *owner* is a device of some process, or a CPU replica. Each large entry is spread over all processes, so that any
//! bucket of entries keeps all links busy, in whatever order the backward pass finishes them. The owners within one
//! process only need equal work, so an entry is cut among them only where whole entries would not balance.
//!
//! In a group on CPUs, an owner's large slices are cut again, so that the optimizer works within the cache.
//!
//! NCCL's reduce-scatter and all-gather need equal slices, so each large entry is cut evenly over all CUDA cards.

use std::cmp::Reverse;
use std::iter::repeat;
use std::ops::Range;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// Parameters are cut at multiples of this many elements, where a GPU can slice without a copy.
const GRAIN: usize = 256;

/// When a parameter is cut into equal slices, their length is a multiple of this many elements, so that NCCL can move
/// 16 bytes at a time.
const EVEN_GRAIN: usize = 8;

/// The fewest elements of a parameter that are cut off for one process or GPU to update. A smaller slice costs more in
/// the optimizer's overhead than the cut saves.
const SMALLEST_CUT: usize = 2048;

/// The fewest elements of a parameter whose update is split among replicas on the same device. There a split saves no
/// memory, only time, and on fewer elements it saves none.
const SMALLEST_CUT_IN_SHARED_MEMORY: usize = 1 << 17;

/// The number of elements in a parameter slice that fits a CPU's cache, which matters because an optimizer reads a
/// slice a dozen times. Smaller slices cost more in calls and messages than they save.
const SMALL_SLICE: usize = 1 << 18;

/// A device or replica may update `1 / SLACK` more elements than its even share, if this avoids cutting a parameter.
const SLACK: usize = 50;

/// A slice of the flattened parameter at index `entry`, and its owner: the device or CPU replica that updates it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Slice {
    pub(crate) entry: usize,
    pub(crate) range: Range<usize>,
    pub(crate) process: usize,
    /// Which device or CPU replica updates the slice, as an index among those of `process` that update parameters.
    pub(crate) owner: usize,
}

/// How many owners (devices or CPU replicas that update parameters) one process has, and how the parameters should be
/// cut for them.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct OwnerCount {
    pub(crate) count: usize,
    pub(crate) share_memory: bool,
    /// Whether each large parameter should be cut into equal slices, one for each device that updates parameters, as
    /// NCCL needs. It takes effect only if every process sets it.
    pub(crate) wants_even_slices: bool,
    /// Whether parameters should be cut into slices small enough for the optimizer to work within a CPU's cache.
    pub(crate) wants_small_slices: bool,
}

/// The table of which device or CPU replica updates each slice of each parameter, sorted by parameter and then by first
/// element. A parameter's slices are also in the order of their processes' ranks.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Partition(Vec<Slice>);

impl Partition {
    /// Divides the parameters whose length in `lens` is `Some` among each process's `owners`, the devices or CPU
    /// replicas that will update them. `can_cut` says whether the parameter at an index may be cut, and is called only
    /// for those that would gain from a cut.
    pub(crate) fn new(
        lens: &[Option<usize>],
        owners: &[OwnerCount],
        mut can_cut: impl FnMut(usize) -> bool,
    ) -> Self {
        let processes = 0..owners.len();
        if owners.iter().all(|own| own.wants_even_slices) {
            let owners_of = |process: usize| repeat(process).zip(0..owners[process].count);
            let takers = Vec::from_iter(processes.flat_map(owners_of));
            return Self::from_slices(spread(lens, &takers, true, &mut can_cut).concat());
        }
        let (takers, mut slices) = (Vec::from_iter(processes.zip(repeat(0))), Vec::new());
        let by_process = spread(lens, &takers, false, &mut can_cut);
        for (dealt, own) in by_process.into_iter().zip(owners) {
            for slice in deal(dealt, *own, &mut can_cut) {
                let is_large = slice.range.len() >= 2 * SMALL_SLICE;
                match own.wants_small_slices && is_large && can_cut(slice.entry) {
                    true => slices.extend(cut_small(slice)),
                    false => slices.push(slice),
                }
            }
        }
        Self::from_slices(slices)
    }

    pub(crate) fn from_slices(slices: impl IntoIterator<Item = Slice>) -> Self {
        let mut slices = Vec::from_iter(slices);
        slices.sort_by_key(|slice| (slice.entry, slice.range.start));
        Self(slices)
    }

    pub(crate) fn slices(&self) -> impl Iterator<Item = Slice> {
        self.0.iter().cloned()
    }

    /// Returns the number of elements in all slices of the parameter at index `entry`. The module cannot tell that for
    /// a sharded weight, of which it holds only a placeholder.
    pub(crate) fn len_of(&self, entry: usize) -> usize {
        self.slices_of(entry).last().map_or(0, |it| it.range.end)
    }

    /// Whether the parameter at index `entry` is among those that this partition divides.
    pub(crate) fn has(&self, entry: usize) -> bool {
        !self.slices_of(entry).is_empty()
    }

    /// Divides the parameters among processes, with each large parameter cut into equal slices.
    pub(crate) fn among_processes(lens: &[Option<usize>], processes: usize) -> Self {
        let one = OwnerCount {
            count: 1,
            wants_even_slices: true,
            ..OwnerCount::default()
        };
        Self::new(lens, &vec![one; processes], |_| true)
    }

    pub(crate) fn slices_of(&self, entry: usize) -> &[Slice] {
        let before = |entry| self.0.partition_point(|slice| slice.entry < entry);
        &self.0[before(entry)..before(entry + 1)]
    }

    /// Returns the slices of the parameter at index `entry` that `process` updates. They are adjacent, so together they
    /// make one range.
    pub(crate) fn slices_in(&self, entry: usize, process: usize) -> &[Slice] {
        let slices = self.slices_of(entry);
        let before = |process| slices.partition_point(|slice| slice.process < process);
        &slices[before(process)..before(process + 1)]
    }

    /// Returns each process that updates some of the parameter at index `entry`, with its range of elements, in the
    /// order of the elements.
    pub(crate) fn ranges(&self, entry: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let slices = self.slices_of(entry);
        let by_process = slices.chunk_by(|a, b| a.process == b.process);
        by_process.map(|slices| (slices[0].process, range_of(slices)))
    }
}

/// Returns the range of elements that `slices` cover. They must be adjacent slices of one parameter, in order.
pub(crate) fn range_of(slices: &[Slice]) -> Range<usize> {
    slices[0].range.start..slices[slices.len() - 1].range.end
}

/// Divides the parameters, whose lengths are `lens`, among `takers`: pairs of a rank and the index of one of its
/// devices that update parameters. Returns each pair's slices, those of the largest parameters first. A parameter that
/// is not cut goes to the pair with the fewest elements.
///
/// With `is_even`, a parameter is cut for all pairs or not at all, into equal slices with the remainder in the last.
fn spread(
    lens: &[Option<usize>],
    takers: &[(usize, usize)],
    is_even: bool,
    can_cut: &mut impl FnMut(usize) -> bool,
) -> Vec<Vec<Slice>> {
    let (mut dealt, mut loads) = (vec![Vec::new(); takers.len()], vec![0; takers.len()]);
    let entries = (0..lens.len()).filter_map(|entry| Some((entry, lens[entry]?)));
    for (entry, len) in entries.sorted_by_key(|&(_, len)| Reverse(len)) {
        let most = (len / SMALLEST_CUT).min(takers.len());
        let is_cut = most > 1 && (most == takers.len() || !is_even) && can_cut(entry);
        let count = if is_cut { most } else { 1 };
        let border = |at: usize| match is_even {
            true if at == count => len,
            true => len / count / EVEN_GRAIN * EVEN_GRAIN * at,
            false => (len * at / count).next_multiple_of(GRAIN).min(len),
        };
        let by_load = (0..takers.len()).sorted_by_key(|&taker| loads[taker]);
        for (at, taker) in by_load.take(count).sorted().enumerate() {
            let (process, owner) = takers[taker];
            let range = border(at)..border(at + 1);
            loads[taker] += range.len();
            dealt[taker].push(Slice {
                entry,
                range,
                process,
                owner,
            });
        }
    }
    dealt
}

/// Assigns each parameter slice that was `dealt` to one process to the least loaded of its `owners`, the devices or CPU
/// replicas that update them. If a slice overfills that one and may be cut, the rest goes to the next least loaded.
fn deal(
    dealt: Vec<Slice>,
    owners: OwnerCount,
    can_cut: &mut impl FnMut(usize) -> bool,
) -> Vec<Slice> {
    let total: usize = dealt.iter().map(|it| it.range.len()).sum();
    let even = total.div_ceil(owners.count);
    let (mut slices, mut loads) = (Vec::new(), vec![0; owners.count]);
    for given in dealt {
        let may_gain = !owners.share_memory || given.range.len() >= SMALLEST_CUT_IN_SHARED_MEMORY;
        let Range { mut start, end } = given.range;
        loop {
            let owner = loads.iter().position_min().unwrap_or(0);
            let room = even
                .saturating_sub(loads[owner])
                .max(1)
                .next_multiple_of(GRAIN);
            let is_cut = may_gain && end - start > room + even / SLACK && can_cut(given.entry);
            let range = start..if is_cut { start + room } else { end };
            loads[owner] += range.len();
            start = range.end;
            slices.push(Slice {
                range,
                owner,
                ..given
            });
            if !is_cut {
                break;
            }
        }
    }
    slices
}

/// Cuts `slice` into smaller slices that fit a CPU's cache, all updated by the same replica.
fn cut_small(slice: Slice) -> impl Iterator<Item = Slice> {
    let starts = slice.range.clone().step_by(SMALL_SLICE);
    starts.map(move |start| Slice {
        range: start..slice.range.end.min(start + SMALL_SLICE),
        ..slice
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::*;

    fn owners(count: usize) -> OwnerCount {
        OwnerCount {
            count,
            share_memory: false,
            wants_even_slices: false,
            wants_small_slices: false,
        }
    }

    #[test]
    fn every_element_has_one_owner_and_no_owner_has_a_tenth_too_many() {
        let config = ProptestConfig {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        };
        let len = prop_oneof![0..300_usize, 0..50_000_usize, 0..5_000_000_usize];
        let counts = prop::collection::vec(1..17_usize, 1..20);
        let cases = (prop::collection::vec(len, 1..40), counts, any::<bool>());
        let check = |(lens, counts, cuts_all): (Vec<usize>, Vec<usize>, bool)| {
            let can_cut = |entry: usize| cuts_all || entry.is_multiple_of(2);
            let of_process = |&count: &usize| OwnerCount {
                wants_small_slices: count.is_multiple_of(2),
                ..owners(count)
            };
            let all = Vec::from_iter(counts.iter().map(of_process));
            let partition = Partition::new(
                &Vec::from_iter(lens.iter().copied().map(Some)),
                &all,
                can_cut,
            );
            let (mut by_process, mut by_owner) =
                (vec![0; counts.len()], HashMap::<_, usize>::new());
            for (entry, &len) in lens.iter().enumerate() {
                let (slices, mut end) = (partition.slices_of(entry), 0);
                prop_assert!(can_cut(entry) || slices.len() == 1);
                for slice in slices {
                    prop_assert!(slice.range.start == end && end.is_multiple_of(GRAIN));
                    prop_assert!(partition.slices_in(entry, slice.process).contains(slice));
                    let is_small = slice.range.len() < 2 * SMALL_SLICE;
                    prop_assert!(
                        is_small || !(all[slice.process].wants_small_slices && can_cut(entry))
                    );
                    end = slice.range.end;
                    by_process[slice.process] += slice.range.len();
                    *by_owner.entry((slice.process, slice.owner)).or_default() += slice.range.len();
                }
                prop_assert_eq!(end, len);
            }
            let even = lens.iter().sum::<usize>() / counts.len();
            for ((process, _), load) in by_owner.into_iter().filter(|_| cuts_all) {
                prop_assert!(by_process[process] <= even + even / 10 + 2 * SMALLEST_CUT);
                let even = by_process[process] / counts[process];
                prop_assert!(load <= even + even / 10 + GRAIN, "{load} against {even}");
            }
            Ok(())
        };
        TestRunner::new(config).run(&cases, check).unwrap();
    }

    #[test]
    fn cards_get_equal_slices_of_a_large_entry_and_the_others_whole() {
        let cards = |count| OwnerCount {
            wants_even_slices: true,
            ..owners(count)
        };
        let lens = [Some(100), Some(30_005), None, Some(30_005), Some(100)];
        let partition = Partition::new(&lens, &[cards(1), cards(2)], |entry| entry == 1);
        let place = |slice: &Slice| (slice.process, slice.owner, slice.range.clone());
        let places = |entry| Vec::from_iter(partition.slices_of(entry).iter().map(place));
        assert_eq!(
            places(1),
            [
                (0, 0, 0..10_000),
                (1, 0, 10_000..20_000),
                (1, 1, 20_000..30_005)
            ]
        );
        assert_eq!(places(3), [(0, 0, 0..30_005)]);
        assert_eq!([places(0), places(4)], [[(1, 0, 0..100)], [(1, 1, 0..100)]]);
    }

    #[test]
    fn layers_that_divide_evenly_are_not_cut() {
        let lens = [Some(65_536), Some(256)].repeat(16);
        let Partition(slices) = Partition::new(&lens, &[owners(8)], |_| panic!("nothing is asked"));
        let counts = slices.iter().counts_by(|slice| slice.owner);
        assert!((0..8).all(|owner| counts[&owner] == 4));
    }
}
