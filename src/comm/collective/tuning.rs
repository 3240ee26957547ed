//! Choosing a collective's route and the size of its chunks.

use super::Collective;
use super::chunks::{ALIGNMENT, ItemSpec, Sizes};
use super::schedule::Route;
use crate::compat::Kind;
use crate::device::transport::DEFAULT_CHUNK_BYTES;
use crate::error::Error;

/// The smallest chunk, in bytes, that a ring collective uses. A smaller chunk costs more in the latency of its transfer
/// than it gains by pipelining.
const SMALLEST_CUT: usize = 32 << 10;
/// The bytes that the network could carry in the fixed latency of one step of a collective among remote workers. It was
/// measured at 200 Mbit/s.
const NETWORK_ROUND: usize = 160 << 10;
/// The bytes that a local bus could carry in the fixed latency of one step of a collective. It is estimated as 100 µs
/// of fences at 10 GB/s.
const BUS_ROUND: usize = 1 << 20;

impl Collective<'_> {
    /// Chooses the route (ring or star) and the chunk sizes that should move the tensors `items` fastest.
    pub(super) fn choose(&self, items: &[ItemSpec]) -> Result<(Route, Sizes), Error> {
        let star = (Route::Star, self.sizes(usize::MAX));
        if items.iter().all(|item| item.len == 0) {
            return Ok(star);
        }
        let devices = self.devices.len();
        let has_ring = self.transport.joins_neighbours(self.devices)?;
        let mut owned = vec![0; devices];
        for item in items {
            owned[item.owner] += item.len * item.dtype.size();
        }
        let total: usize = owned.iter().sum();
        let largest = owned.into_iter().max().unwrap_or(0);

        let is_local = self.devices.iter().all(|it| it.kind != Kind::Remote);
        let round = if is_local { BUS_ROUND } else { NETWORK_ROUND };
        // A star, in which the model's own device relays everything, suits few bytes. It also suits transfers that pass
        // through the host anyway, where one read serves every device.
        if !has_ring || total <= self.transport.chunk_bytes().min(2 * round / devices) {
            return Ok(star);
        }

        let is_even = largest * devices <= total + total / 4;
        let best = if is_even {
            // The devices' shards of the data are about equal, so every link of the ring is busy from the start and
            // there is no pipeline to fill.
            largest
        } else {
            // This number of chunks minimises the ring's time, (chunks + devices - 2) * (total / chunks + round), where
            // `round` is the latency of one step of the ring, expressed in bytes.
            let chunks = (total * (devices - 2) / round).isqrt();
            total.div_ceil(chunks.max(1))
        };
        let best = best.max(SMALLEST_CUT).next_multiple_of(ALIGNMENT);
        Ok((Route::Ring, self.sizes(best)))
    }

    /// Returns the chunk sizes nearest to `best` bytes that the user's limit, `chunk_bytes`, allows.
    pub(super) fn sizes(&self, best: usize) -> Sizes {
        let limit = self.transport.chunk_bytes();
        let cut = best.min(limit) / ALIGNMENT * ALIGNMENT;
        let (packed, cut) = match limit < SMALLEST_CUT {
            // A tiny limit on the chunk size only packs fewer tensors together. Cutting tensors that finely could take
            // a transfer per element.
            true => (limit, best.min(DEFAULT_CHUNK_BYTES)),
            false => (cut, cut),
        };
        Sizes {
            packed,
            cut,
            aligned: self.devices.iter().any(|device| device.kind.is_cube()),
        }
    }
}
