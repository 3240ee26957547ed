//! Whether a call overlaps, where, and with how many buckets.

use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::StreamId;
use parking_lot::Mutex;

use super::order::GradientOrder;
use crate::engine::loss::ClosureId;
use crate::error::Error;
use crate::params::Role;
use crate::runtime::Topology;
use crate::transport::Transport;
use crate::weights::Placement;

/// A bucket has a fixed cost of its own, so among fewer ranks than this it is as large as for this many.
const FEWEST_RANKS: usize = 4;
/// The last bucket is never hidden, so more of them hide more. But each costs two transfers for every pair of
/// ranks, and one thread issues them all.
const MOST_BUCKETS: usize = 8;
const MOST_PAIRS: usize = 512;

/// In a group each process sends its own, two messages per bucket to each of the others. Beyond the last figure
/// it has fewer buckets, down to the first of the pair.
const GROUP_BUCKET_BYTES: usize = 256 << 10;
const GROUP_BUCKETS: (usize, usize) = (4, 16);
const GROUP_MESSAGES: usize = 2048;

/// The order that the latest call of one closure has shown.
type KnownOrder = Arc<Mutex<Option<Arc<GradientOrder>>>>;

/// What an engine that overlaps keeps from call to call.
pub(crate) struct Overlap {
    orders: Mutex<HashMap<ClosureId, KnownOrder>>,
    /// The reducer's. A card keeps a pool of memory for each stream, so it is the same every time.
    stream: StreamId,
}

/// Where one call's gradients are reduced while its replicas compute.
pub(crate) struct Background {
    pub(crate) topology: Topology,
    pub(crate) buckets: usize,
    pub(super) stream: StreamId,
    pub(super) order: KnownOrder,
}

impl Overlap {
    pub(crate) fn new() -> Self {
        let stream = std::thread::spawn(StreamId::current).join();
        Self {
            orders: Mutex::default(),
            stream: stream.unwrap_or_else(|_| StreamId::current()),
        }
    }

    pub(crate) fn order_of(&self, closure: ClosureId) -> Option<Arc<GradientOrder>> {
        self.orders.lock().get(&closure)?.lock().clone()
    }

    /// The background for a call of `closure`, if overlap is safe there and pays.
    pub(crate) fn background(
        &self,
        (closure, processes): (ClosureId, usize),
        placement: &Placement,
        transport: &Transport,
    ) -> Result<Option<Background>, Error> {
        let buckets = count_buckets(placement, processes, transport);
        // `SyncBatchNorm` has the backward passes wait for each other, which a hook must not hold up.
        if buckets < 2 || placement.layout.synchronised {
            return Ok(None);
        }
        let Topology { ranks, rank_of } = &placement.topology;
        let background = |ranks| Background {
            topology: Topology {
                ranks,
                rank_of: rank_of.clone(),
            },
            buckets,
            stream: self.stream,
            order: self.orders.lock().entry(closure).or_default().clone(),
        };
        Ok(transport.background(ranks)?.map(background))
    }
}

/// In a group, this must not depend on the process's own devices.
fn count_buckets(placement: &Placement, processes: usize, transport: &Transport) -> usize {
    let (ranks, entries) = (&placement.topology.ranks, &placement.layout.entries);
    let trainable = || entries.iter().filter(|entry| entry.role == Role::Trainable);
    let (smallest, most) = if processes > 1 {
        let most = GROUP_MESSAGES / (2 * processes);
        (
            GROUP_BUCKET_BYTES,
            most.clamp(GROUP_BUCKETS.0, GROUP_BUCKETS.1),
        )
    } else if let Some(per_rank) = transport.least_worth_hiding(ranks) {
        let most = MOST_BUCKETS.min(MOST_PAIRS / ranks.len().pow(2));
        (per_rank * ranks.len().max(FEWEST_RANKS), most)
    } else {
        return 1;
    };
    let bytes: usize = trainable()
        .map(|entry| entry.len * entry.dtype.size())
        .sum();
    (bytes / smallest.min(transport.chunk_bytes))
        .min(most)
        .min(trainable().count())
}
