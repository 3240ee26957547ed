//! Which rows of the data set go into which update. Resumed runs rely on this mapping, so it must never change.

use std::ops::Range;

use itertools::Itertools;

use crate::util::random::mix;

const FEISTEL_ROUNDS: u64 = 8;
/// The fewest bits in each half of the Feistel network. Narrower halves would make some shuffles of a small data set
/// likelier than others.
const FEWEST_BITS: u32 = 4;

/// With a block shuffle, the rows of this many blocks are mixed with each other.
const BLOCKS_PER_WINDOW: usize = 4;

#[derive(Clone, Debug)]
pub(crate) struct Order {
    /// The indices of the data set's rows that the loader uses. The range is never empty.
    pub(super) rows: Range<usize>,
    pub(super) batch_size: usize,
    pub(super) seed: Option<u64>,
    /// The number of neighbouring rows that the shuffle keeps near each other. It is at most the number of rows.
    pub(super) block: Option<usize>,
    pub(super) drop_last: bool,
}

/// A range of positions in one epoch's order of rows, such as the rows of one update.
#[derive(Clone)]
pub(crate) struct EpochRange {
    pub(crate) epoch: u64,
    pub(crate) places: Range<usize>,
}

impl EpochRange {
    /// Divides the positions evenly among `size` processes, and returns the share of the process `rank`.
    pub(super) fn share(self, rank: usize, size: usize) -> Self {
        let (start, len) = (self.places.start, self.places.len());
        let edge = |rank: usize| start + rank * (len / size) + rank.min(len % size);
        Self {
            places: edge(rank)..edge(rank + 1),
            ..self
        }
    }
}

impl Order {
    pub(super) fn updates_per_epoch(&self) -> u64 {
        let updates = match self.drop_last {
            true => self.rows.len() / self.batch_size,
            false => self.rows.len().div_ceil(self.batch_size),
        };
        updates as u64
    }

    pub(crate) fn update(&self, update: u64) -> EpochRange {
        let start = (update % self.updates_per_epoch()) as usize * self.batch_size;
        self.update_from(update / self.updates_per_epoch(), start)
    }

    /// Returns the row positions of the update that begins at position `start` of `epoch`. If too few rows are left
    /// there, returns those of the next epoch's first update.
    pub(crate) fn update_from(&self, epoch: u64, start: usize) -> EpochRange {
        let fewest = if self.drop_last { self.batch_size } else { 1 };
        let (epoch, start) = match self.rows.len().saturating_sub(start) < fewest {
            true => (epoch + 1, 0),
            false => (epoch, start),
        };
        let places = start..start.saturating_add(self.batch_size).min(self.rows.len());
        EpochRange { epoch, places }
    }

    pub(crate) fn after(&self, update: &EpochRange) -> EpochRange {
        self.update_from(update.epoch, update.places.end)
    }

    /// Describes the settings that decide the order of the rows. Checkpoints store and compare this text, so its
    /// wording must never change.
    pub(crate) fn describe(&self) -> String {
        let (len, seed, block) = (self.rows.len(), self.seed, self.block);
        format!(
            "a data set of {len} rows, `with_shuffle` as {seed:?} and `with_block` as {block:?}"
        )
    }

    /// Groups consecutive `updates` whose rows are best read together: under a block shuffle, those that begin among
    /// the same few blocks of neighbouring rows. Without a block shuffle, each update is a group of its own.
    pub(super) fn windows(
        self,
        updates: impl Iterator<Item = EpochRange> + Clone,
    ) -> impl Iterator<Item = Vec<EpochRange>> + Clone {
        let window_of = move |it: &EpochRange| {
            Some((it.epoch, it.places.start / self.block? / BLOCKS_PER_WINDOW))
        };
        updates.peekable().batching(move |updates| {
            let first = updates.next()?;
            let window = window_of(&first);
            let rest = updates.peeking_take_while(|it| window.is_some() && window_of(it) == window);
            Some(std::iter::once(first).chain(rest).collect())
        })
    }

    pub(super) fn rows(
        &self,
        EpochRange { epoch, places }: EpochRange,
    ) -> impl Iterator<Item = usize> {
        let (first, len) = (self.rows.start, self.rows.len());
        let key = self.seed.map(|seed| mix(&[seed, epoch]));
        let row = move |place| match (key, self.block) {
            (None, _) => place,
            (Some(key), None) => shuffle(place, len, key),
            (Some(key), Some(block)) => shuffle_blocks(place, len, block, key),
        };
        places.map(move |place| first + row(place))
    }
}

fn shuffle(place: usize, len: usize, key: u64) -> usize {
    permute(place as u64, len as u64, key) as usize
}

/// Returns the row at position `place` of a shuffle of `len` rows that keeps neighbours close. Blocks of `block` rows
/// are shuffled, and then the rows are mixed within each `window` of a few consecutive blocks.
fn shuffle_blocks(place: usize, len: usize, block: usize, key: u64) -> usize {
    let window = block.saturating_mul(BLOCKS_PER_WINDOW);
    let start = place - place % window;
    let (window_len, window_key) = (window.min(len - start), mix(&[key, start as u64]));
    let place = start + shuffle(place - start, window_len, window_key);
    // The data set's last block may be short, so it is not shuffled with the others but inserted between two.
    let (whole_blocks, rest) = (len / block, len % block);
    let rest_start = (key % (whole_blocks as u64 + 1)) as usize * block;
    let place = match place.checked_sub(rest_start) {
        Some(in_rest) if in_rest < rest => return whole_blocks * block + in_rest,
        Some(_) => place - rest,
        None => place,
    };
    shuffle(place / block, whole_blocks, key) * block + place % block
}

/// Returns the image of `place` under the permutation of `0..len` that `key` selects. A Feistel network permutes the
/// next power of four, and is applied until its result is in range, so no list is needed.
fn permute(mut place: u64, len: u64, key: u64) -> u64 {
    let bits = (u64::BITS - (len - 1).leading_zeros())
        .div_ceil(2)
        .max(FEWEST_BITS);
    let mask = (1 << bits) - 1;
    loop {
        let round =
            |(left, right): (u64, u64), round| (right, left ^ (mix(&[key, round, right]) & mask));
        let (left, right) = (0..FEISTEL_ROUNDS).fold((place >> bits, place & mask), round);
        place = left << bits | right;
        if place < len {
            return place;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn every_order_of_four_rows_is_about_as_likely() {
        let mut counts = HashMap::<_, u32>::new();
        for key in 0..4800 {
            *counts
                .entry([0, 1, 2, 3].map(|place| permute(place, 4, mix(&[key]))))
                .or_default() += 1;
        }
        assert_eq!(counts.len(), 24);
        assert!(
            counts.values().all(|count| (150..250).contains(count)),
            "{counts:?}"
        );
    }
}
