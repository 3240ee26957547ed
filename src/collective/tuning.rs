//! Choosing a collective's route and the size of its chunks.

use super::Collective;
use super::chunks::{ALIGNMENT, Item, Sizes};
use super::schedule::Route;
use crate::compat::Kind;
use crate::error::Error;
use crate::runtime::{Endpoint, HOME, Path};

/// A smaller chunk costs more in its round's fixed time than it gains in the pipeline.
const SMALLEST_CUT: usize = 32 << 10;

/// Planning a swarm takes time in proportion to the square of its ranks.
const LARGEST_SWARM: usize = 64;

/// The bytes that a link could carry in the fixed time of one round. The first is measured on
/// 200 Mbit/s links, and the second is an estimate: 100 µs of fences on a 10 GB/s bus.
const NETWORK_ROUND: usize = 160 << 10;
const BUS_ROUND: usize = 1 << 20;

/// On the direct route the transfers are as many as on a ring, but each pair has a connection.
const LARGEST_DIRECT: usize = 32;

impl Collective<'_> {
    pub(super) fn choose(&self, items: &[Item]) -> Result<(Route, Sizes), Error> {
        let mut can_go_direct = self.ranks.len() <= LARGEST_DIRECT && !items.is_empty();
        for rank in &self.ranks[HOME + 1..] {
            can_go_direct = can_go_direct
                && rank.kind == Kind::Remote
                && (self.ranks.len() == 2 || self.transport.has_inbox(rank)?);
        }
        can_go_direct &= self.ranks[HOME].kind != Kind::Remote;
        Ok(choose(
            items,
            self.ranks,
            self.transport.bucket_bytes,
            can_go_direct,
        ))
    }
}

fn choose(
    items: &[Item],
    ranks: &[Endpoint],
    bucket: usize,
    can_go_direct: bool,
) -> (Route, Sizes) {
    let mut shares = vec![0; ranks.len()];
    for item in items {
        shares[item.owner] += item.len * item.dtype.size();
    }
    let total: usize = shares.iter().sum();
    let largest = shares.into_iter().max().unwrap_or(0);

    let has_servers = ranks.iter().any(|rank| rank.kind == Kind::Remote);
    let round = if has_servers {
        NETWORK_ROUND
    } else {
        BUS_ROUND
    };
    // Where transfers pass through the host anyway, one read there serves every rank.
    let is_link = |pair: &[Endpoint]| {
        !pair[0].kind.is_cpu() && Path::between(&pair[0], &pair[1]) != Path::Host
    };
    let has_links = ranks[HOME + 1..].windows(2).any(is_link);
    let is_even = largest * ranks.len() <= total + total / 4;
    if !(has_links || (is_even && can_go_direct)) || total <= bucket.min(2 * round / ranks.len()) {
        return (Route::Star, sizes(usize::MAX, ranks, bucket));
    }

    let sizes = |best: usize| {
        sizes(
            best.max(SMALLEST_CUT).next_multiple_of(ALIGNMENT),
            ranks,
            bucket,
        )
    };
    // With even shares every link is busy from the first round, and there is no pipeline to fill.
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
    // Any two servers can talk. Each pair of cards would need a communicator.
    let all_servers = ranks[HOME + 1..]
        .iter()
        .all(|rank| rank.kind == Kind::Remote);
    let in_swarm = for_filling(ranks.len().ilog2() as usize);
    let has_few_chunks = total / in_swarm.packed.max(1) <= 4 * ranks.len();
    match all_servers && has_few_chunks && (4..=LARGEST_SWARM).contains(&ranks.len()) {
        true => (Route::Swarm, in_swarm),
        false => (Route::Ring, for_filling(ranks.len() - 2)),
    }
}

/// The chunk sizes nearest to `best` that the user's `bucket` allows.
pub(super) fn sizes(best: usize, ranks: &[Endpoint], bucket: usize) -> Sizes {
    let aligned = ranks.iter().any(|rank| rank.kind.is_cube());
    // A tiny bucket asks for less packing, and not for a round per element.
    if bucket < SMALLEST_CUT {
        let cut = best.min(crate::runtime::DEFAULT_BUCKET_BYTES);
        return Sizes {
            packed: bucket,
            cut,
            aligned,
        };
    }
    let cut = best.min(bucket) / ALIGNMENT * ALIGNMENT;
    Sizes {
        packed: cut,
        cut,
        aligned,
    }
}
