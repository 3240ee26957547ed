//! Sending gradients while the backward pass still runs.
//!
//! The gradients of the last layers are ready long before those of the first. So the parameters are put
//! into a few *buckets*, in the order in which their gradients were ready in the call before. Each replica
//! has a *tap* on its backward pass, which hands a bucket in when it is full. A *pump* on a thread of its own
//! waits until all replicas have handed that bucket in, and gives it to the caller to reduce:
//!
//! ```text
//! replicas  | forward | backward 1 | backward 2 | backward 3 | backward 4 |
//! pump                             | bucket 1 | | bucket 2 | | bucket 3 | | bucket 4 |
//! ```
//!
//! That is a guess, since a gradient can grow after it has been sent: a layer may be used more often than
//! last time. But the replicas also keep their gradients. If one has grown, the pump's work is dropped,
//! and they are reduced after the backward pass, as they are without overlap.

mod order;
mod pump;
mod tap;

use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::StreamId;
use parking_lot::Mutex;

pub(crate) use order::into_buckets;
pub(crate) use pump::{Pump, Sink};
pub(super) use tap::Tap;

use self::order::Order;
use super::{ClosureId, Engine};
use crate::compat::Kind;
use crate::error::Error;
use crate::params::Role;
use crate::runtime::{Group, HOME, Mesh, Topology};
use crate::store::Placement;

/// The least that a rank owns of a bucket. A smaller transfer costs more in fixed time than it hides. The
/// first is measured on 200 Mbit/s links, and the second is an estimate.
const NETWORK_SHARE: usize = 256 << 10;
const BUS_SHARE: usize = 2 << 20;

/// Among few ranks it is a bucket's own fixed time that counts.
const FEWEST_SHARES: usize = 4;

/// The last bucket is never hidden, so more of them hide more. But each costs two transfers for every pair of
/// ranks, and one thread issues them all.
const MOST_BUCKETS: usize = 8;
const MOST_PAIRS: usize = 512;

/// What an engine that overlaps keeps from call to call.
pub(crate) struct Overlap {
    orders: Mutex<HashMap<ClosureId, Arc<Order>>>,
    /// The pump's. A card keeps a pool of memory for each stream, so it is the same every time.
    stream: StreamId,
}

impl Overlap {
    pub(crate) fn new() -> Self {
        let stream = std::thread::spawn(StreamId::current).join();
        Self {
            orders: Mutex::default(),
            stream: stream.unwrap_or_else(|_| StreamId::current()),
        }
    }
}

/// Where gradients are reduced beside the replicas, and in how many buckets.
pub(crate) struct Side {
    topology: Topology,
    pub(crate) buckets: usize,
}

impl Side {
    pub(crate) fn group<'a>(&'a self, mesh: &'a Mesh) -> Group<'a> {
        Group {
            is_aside: true,
            ..Group::new(mesh, &self.topology)
        }
    }
}

impl Engine {
    /// The side of `placement`, if overlap is safe there and pays.
    pub(crate) fn side(&self, placement: &Placement) -> Result<Option<Side>, Error> {
        let Placement {
            layout, topology, ..
        } = placement;
        let has = |kind| {
            topology.ranks[HOME + 1..]
                .iter()
                .any(|rank| rank.kind == kind)
        };
        let smallest = match () {
            // `SyncBatchNorm` has the backward passes wait for each other, which a tap must not hold up.
            () if self.overlap.is_none() || layout.synchronised => return Ok(None),
            () if topology.home().kind == Kind::Remote => return Ok(None),
            () if has(Kind::Remote) => NETWORK_SHARE,
            () if has(Kind::Cuda) => BUS_SHARE,
            () => return Ok(None),
        };
        let trainable = layout
            .entries
            .iter()
            .filter(|entry| entry.role == Role::Trainable);
        let (count, bytes) = trainable.fold((0, 0), |(count, bytes), entry| {
            (count + 1, bytes + entry.len * entry.dtype.size())
        });
        let transport = &self.mesh.transport;
        let buckets = (bytes
            / (smallest * topology.ranks.len().max(FEWEST_SHARES)).min(transport.bucket_bytes))
        .min(MOST_BUCKETS)
        .min(MOST_PAIRS / topology.ranks.len().pow(2))
        .min(count);
        if buckets < 2 {
            return Ok(None);
        }
        let _work = transport.begin_work();
        let ranks = topology.ranks.iter().map(|rank| transport.side_of(rank));
        let side = |ranks| Side {
            topology: Topology {
                ranks,
                rank_of: topology.rank_of.clone(),
            },
            buckets,
        };
        Ok(ranks.collect::<Result<Option<_>, _>>()?.map(side))
    }
}
