//! Choosing a collective's route and the size of its chunks.

use super::chunks::{ALIGNMENT, Item, Sizes};
use super::schedule::Route;
use crate::compat::Kind;
use crate::runtime::{Endpoint, HOME, Path};

/// A smaller chunk costs more in its round's fixed time than it gains in the pipeline.
const SMALLEST_CUT: usize = 32 << 10;

/// The bytes that a link could carry in the fixed time of one round. The first is measured on
/// 200 Mbit/s links, and the second is an estimate: 100 µs of fences on a 10 GB/s bus.
const NETWORK_ROUND: usize = 48 << 10;
const BUS_ROUND: usize = 1 << 20;

pub(super) fn choose(items: &[Item], ranks: &[Endpoint], bucket: usize) -> (Route, Sizes) {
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
    if !has_links || total <= round.min(bucket) {
        return (Route::Star, sizes(usize::MAX, ranks, bucket));
    }

    let best = match largest * ranks.len() <= total + total / 4 {
        // With even shares every link is busy from the first round, and there is no pipeline to fill.
        true => largest,
        // This size minimises (total / size + ranks - 2) * (size + round).
        false => (total as f64 * round as f64 / (ranks.len() - 2) as f64).sqrt() as usize,
    };
    let best = best.max(SMALLEST_CUT).next_multiple_of(ALIGNMENT);
    (Route::Ring, sizes(best, ranks, bucket))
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
