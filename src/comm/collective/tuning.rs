//! Choosing a collective's route and the size of its chunks.

use super::Collective;
use super::chunks::{ALIGNMENT, Item, Sizes};
use super::schedule::Route;
use crate::device::transport::DEFAULT_CHUNK_BYTES;
use crate::error::Error;

/// A smaller chunk costs more in its round's fixed time than it gains in the pipeline.
const SMALLEST_CUT: usize = 32 << 10;

impl Collective<'_> {
    pub(super) fn choose(&self, items: &[Item]) -> Result<(Route, Sizes), Error> {
        let star = (Route::Star, self.sizes(usize::MAX));
        if items.is_empty() {
            return Ok(star);
        }
        let (links, devices) = (self.transport.links(self.devices)?, self.devices.len());
        let mut owned = vec![0; devices];
        for item in items {
            owned[item.owner] += item.len * item.dtype.size();
        }
        let total: usize = owned.iter().sum();
        let largest = owned.into_iter().max().unwrap_or(0);

        let round = links.round_bytes;
        // Where transfers pass through the host anyway, one read there serves every rank.
        if !links.join_neighbours || total <= self.transport.chunk_bytes.min(2 * round / devices) {
            return Ok(star);
        }

        let is_even = largest * devices <= total + total / 4;
        let best = if is_even {
            // Every link is busy from the first round, so there is no pipeline to fill.
            largest
        } else {
            // This number of chunks minimises (chunks + devices - 2) * (total / chunks + round).
            let chunks = (total * (devices - 2) / round).isqrt();
            total.div_ceil(chunks.max(1))
        };
        let best = best.max(SMALLEST_CUT).next_multiple_of(ALIGNMENT);
        Ok((Route::Ring, self.sizes(best)))
    }

    /// The chunk sizes nearest to `best` that the user's limit allows.
    pub(super) fn sizes(&self, best: usize) -> Sizes {
        let limit = self.transport.chunk_bytes;
        let cut = best.min(limit) / ALIGNMENT * ALIGNMENT;
        let (packed, cut) = match limit < SMALLEST_CUT {
            // A tiny limit asks for less packing, and not for a round per element.
            true => (limit, best.min(DEFAULT_CHUNK_BYTES)),
            false => (cut, cut),
        };
        Sizes {
            packed,
            cut,
            aligned: self.devices.iter().any(|rank| rank.kind.is_cube()),
        }
    }
}
