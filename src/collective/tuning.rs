//! Choosing a collective's route and the size of its chunks.

use super::Collective;
use super::chunks::{ALIGNMENT, Item, Sizes};
use super::schedule::Route;
use crate::error::Error;
use crate::transport::DEFAULT_CHUNK_BYTES;

/// A smaller chunk costs more in its round's fixed time than it gains in the pipeline.
const SMALLEST_CUT: usize = 32 << 10;

/// Planning a swarm takes time in proportion to the square of its ranks.
const LARGEST_SWARM: usize = 64;

/// On the direct route the transfers are as many as on a ring, but each pair has a connection.
const LARGEST_DIRECT: usize = 32;

impl Collective<'_> {
    pub(super) fn choose(&self, items: &[Item]) -> Result<(Route, Sizes), Error> {
        let star = (Route::Star, self.sizes(usize::MAX));
        if items.is_empty() {
            return Ok(star);
        }
        let (links, ranks) = (self.transport.links(self.ranks)?, self.ranks.len());
        let mut owned = vec![0; ranks];
        for item in items {
            owned[item.owner] += item.len * item.dtype.size();
        }
        let total: usize = owned.iter().sum();
        let largest = owned.into_iter().max().unwrap_or(0);

        let round = links.round_bytes;
        let can_go_direct = links.join_all && ranks <= LARGEST_DIRECT;
        let is_even = largest * ranks <= total + total / 4;
        // Where transfers pass through the host anyway, one read there serves every rank.
        if !(links.join_neighbours || (is_even && can_go_direct))
            || total <= self.transport.chunk_bytes.min(2 * round / ranks)
        {
            return Ok(star);
        }

        let sizes = |best: usize| self.sizes(best.max(SMALLEST_CUT).next_multiple_of(ALIGNMENT));
        // Where all own alike, every link is busy from the first round, and there is no pipeline to fill.
        if is_even {
            return Ok(match can_go_direct {
                true => (Route::Direct, sizes(largest)),
                false => (Route::Ring, sizes(largest)),
            });
        }
        // This number of chunks minimises (chunks + filling) * (total / chunks + round).
        let for_filling = |filling: usize| {
            let chunks = ((total * filling) as f64 / round as f64).sqrt().round() as usize;
            sizes(total.div_ceil(chunks.max(1)))
        };
        let in_swarm = for_filling(ranks.ilog2() as usize);
        let has_few_chunks = total / in_swarm.packed.max(1) <= 4 * ranks;
        match links.join_all && has_few_chunks && (4..=LARGEST_SWARM).contains(&ranks) {
            true => Ok((Route::Swarm, in_swarm)),
            false => Ok((Route::Ring, for_filling(ranks - 2))),
        }
    }

    /// The chunk sizes nearest to `best` that the user's limit allows.
    pub(super) fn sizes(&self, best: usize) -> Sizes {
        self.sizes_within(self.transport.chunk_bytes, best)
    }

    pub(super) fn sizes_within(&self, limit: usize, best: usize) -> Sizes {
        let cut = best.min(limit) / ALIGNMENT * ALIGNMENT;
        let (packed, cut) = match limit < SMALLEST_CUT {
            // A tiny limit asks for less packing, and not for a round per element.
            true => (limit, best.min(DEFAULT_CHUNK_BYTES)),
            false => (cut, cut),
        };
        Sizes {
            packed,
            cut,
            aligned: self.ranks.iter().any(|rank| rank.kind.is_cube()),
        }
    }
}
