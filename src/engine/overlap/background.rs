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

    /// The background for a call of `closure`, if overlap is safe there and pays.
    pub(crate) fn background(
        &self,
        closure: ClosureId,
        placement: &Placement,
        transport: &Transport,
    ) -> Result<Option<Background>, Error> {
        let buckets = count_buckets(placement, transport);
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

fn count_buckets(placement: &Placement, transport: &Transport) -> usize {
    let ranks = &placement.topology.ranks;
    let Some(per_rank) = transport.least_worth_hiding(ranks) else {
        return 1;
    };
    let trainable = || {
        placement
            .layout
            .entries
            .iter()
            .filter(|entry| entry.role == Role::Trainable)
    };
    let bytes: usize = trainable()
        .map(|entry| entry.len * entry.dtype.size())
        .sum();
    let smallest = (per_rank * ranks.len().max(FEWEST_RANKS)).min(transport.chunk_bytes);
    (bytes / smallest)
        .min(MOST_BUCKETS)
        .min(MOST_PAIRS / ranks.len().pow(2))
        .min(trainable().count())
}
