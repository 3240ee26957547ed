//! Choosing a collective's route and the size of its chunks.

use super::Collective;
use super::chunks::{ALIGNMENT, Item, Sizes};
use super::schedule::Route;
use crate::devices::Endpoint;
use crate::error::Error;
use crate::transport::{DEFAULT_CHUNK_BYTES, Links};

/// A smaller chunk costs more in its round's fixed time than it gains in the pipeline.
const SMALLEST_CUT: usize = 32 << 10;

/// Planning a swarm takes time in proportion to the square of its ranks.
const LARGEST_SWARM: usize = 64;

/// On the direct route the transfers are as many as on a ring, but each pair has a connection.
const LARGEST_DIRECT: usize = 32;

impl Collective<'_> {
    pub(super) fn choose(&self, items: &[Item]) -> Result<(Route, Sizes), Error> {
        if items.is_empty() {
            return Ok((
                Route::Star,
                sizes(usize::MAX, self.ranks, self.transport.chunk_bytes),
            ));
        }
        Ok(choose(
            items,
            self.ranks,
            self.transport.chunk_bytes,
            &self.transport.links(self.ranks)?,
        ))
    }
}

fn choose(items: &[Item], ranks: &[Endpoint], limit: usize, links: &Links) -> (Route, Sizes) {
    let mut owned = vec![0; ranks.len()];
    for item in items {
        owned[item.owner] += item.len * item.dtype.size();
    }
    let total: usize = owned.iter().sum();
    let largest = owned.into_iter().max().unwrap_or(0);

    let (round, can_go_direct) = (
        links.round_bytes,
        links.join_all && ranks.len() <= LARGEST_DIRECT,
    );
    let is_even = largest * ranks.len() <= total + total / 4;
    // Where transfers pass through the host anyway, one read there serves every rank.
    if !(links.join_neighbours || (is_even && can_go_direct))
        || total <= limit.min(2 * round / ranks.len())
    {
        return (Route::Star, sizes(usize::MAX, ranks, limit));
    }

    let sizes = |best: usize| {
        sizes(
            best.max(SMALLEST_CUT).next_multiple_of(ALIGNMENT),
            ranks,
            limit,
        )
    };
    // Where all own alike, every link is busy from the first round, and there is no pipeline to fill.
    if is_even {
        let route = if can_go_direct {
            Route::Direct
        } else {
            Route::Ring
        };
        return (route, sizes(largest));
    }
    // This number of chunks minimises (chunks + filling) * (total / chunks + round).
    let for_filling = |filling: usize| {
        let chunks = ((total * filling) as f64 / round as f64).sqrt().round() as usize;
        sizes(total.div_ceil(chunks.max(1)))
    };
    let in_swarm = for_filling(ranks.len().ilog2() as usize);
    let has_few_chunks = total / in_swarm.packed.max(1) <= 4 * ranks.len();
    match links.join_all && has_few_chunks && (4..=LARGEST_SWARM).contains(&ranks.len()) {
        true => (Route::Swarm, in_swarm),
        false => (Route::Ring, for_filling(ranks.len() - 2)),
    }
}

/// The chunk sizes nearest to `best` that the user's `limit` allows.
pub(super) fn sizes(best: usize, ranks: &[Endpoint], limit: usize) -> Sizes {
    let aligned = ranks.iter().any(|rank| rank.kind.is_cube());
    // A tiny limit asks for less packing, and not for a round per element.
    if limit < SMALLEST_CUT {
        let cut = best.min(DEFAULT_CHUNK_BYTES);
        return Sizes {
            packed: limit,
            cut,
            aligned,
        };
    }
    let cut = best.min(limit) / ALIGNMENT * ALIGNMENT;
    Sizes {
        packed: cut,
        cut,
        aligned,
    }
}
