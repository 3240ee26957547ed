//! Whether a call overlaps, and how many buckets it has.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::order::GradientOrder;
use crate::compat::{BorrowedStream, Kind, StreamPool};
use crate::device::transport::Transport;
use crate::device::{Endpoint, HOME};
use crate::engine::Engine;
use crate::engine::agreement::Agreement;
use crate::engine::loss::ClosureId;
use crate::engine::weights::Placement;
use crate::params::Role;

/// A bucket among a process's own devices has at least this many bytes per rank, since a smaller transfer costs more in
/// fixed time than it can hide. The figure is an estimate for a 10 GB/s bus.
const BYTES_PER_RANK: usize = 2 << 20;
/// A bucket has a fixed cost of its own, so among fewer devices than this it is as large as for this many.
const FEWEST_RANKS: usize = 4;
/// The last bucket is never hidden, so more of them hide more. But each costs a wait for all devices.
const MOST_BUCKETS: usize = 8;

/// In a group a bucket has at least this many bytes, and at least so many for each process, since it takes two messages
/// from each process to each of the others. Beyond `GROUP_MESSAGES` there are fewer buckets, down to the first of the pair.
const GROUP_BUCKET_BYTES: usize = 256 << 10;
const BYTES_PER_PROCESS: usize = 16 << 10;
const GROUP_BUCKETS: (usize, usize) = (4, 16);
const GROUP_MESSAGES: usize = 2048;

static REDUCER_STREAMS: StreamPool = StreamPool::new();

/// The order that the latest call of one closure has shown.
type KnownOrder = Arc<Mutex<Option<Arc<GradientOrder>>>>;

/// What an engine that overlaps keeps from call to call.
#[derive(Default)]
pub(crate) struct Overlap {
    orders: Mutex<HashMap<ClosureId, KnownOrder>>,
}

/// What one call needs to reduce its gradients while its replicas compute.
pub(crate) struct Background {
    /// The reducer's stream. On CUDA cards it has none and queues its work in the caller's, since CubeCL would give a
    /// second stream a second pool of memory. NCCL runs beside that stream all the same.
    pub(super) stream: Option<BorrowedStream>,
    pub(super) order: KnownOrder,
}

impl Overlap {
    pub(crate) fn order_of(&self, closure: ClosureId) -> Option<Arc<GradientOrder>> {
        self.orders.lock().get(&closure)?.lock().clone()
    }

    /// The background for a call that has several buckets, if overlap is safe there.
    pub(crate) fn background(
        &self,
        agreement: &Agreement,
        placement: &Placement,
        engine: &Engine,
    ) -> Option<Background> {
        let devices = &placement.topology.devices;
        let has = |kind: Kind, devices: &[Endpoint]| devices.iter().any(|rank| rank.kind == kind);
        let are_cards = has(Kind::Cuda, &devices[HOME + 1..]) && !has(Kind::Remote, devices);
        let obstacle = match agreement.closure {
            None => "it needs `par_backward` or a `Trainer`",
            // A hook must not hold them up.
            _ if placement.layout.synchronised => {
                "`SyncBatchNorm` has the backward passes wait for each other"
            }
            _ if engine.planner.is_adaptive => "it would blur the times that adaptive shares go by",
            _ if agreement.call.is_alone() && !are_cards => {
                "it needs a group, or CUDA cards and no workers"
            }
            Some(closure) => {
                return Some(Background {
                    stream: (!placement.topology.is_on_cards()).then(|| REDUCER_STREAMS.borrow()),
                    order: self.orders.lock().entry(closure).or_default().clone(),
                });
            }
        };
        warn_of_no_overlap(&engine.mesh.transport, obstacle);
        None
    }
}

pub(crate) fn warn_of_no_overlap(transport: &Transport, cause: &str) {
    transport.meter.warn(&format!(
        "gradients are sent after the backward pass, without overlap: {cause}"
    ));
}

/// How many buckets the gradients travel in. In a group, this must not depend on the process's own devices.
pub(crate) fn count_buckets(
    placement: &Placement,
    processes: usize,
    transport: &Transport,
) -> usize {
    let (devices, entries) = (&placement.topology.devices, &placement.layout.entries);
    let trainable = || entries.iter().filter(|entry| entry.role == Role::Trainable);
    let (smallest, most) = if processes > 1 {
        let most = GROUP_MESSAGES / (2 * processes);
        (
            GROUP_BUCKET_BYTES.max(BYTES_PER_PROCESS * processes),
            most.clamp(GROUP_BUCKETS.0, GROUP_BUCKETS.1),
        )
    } else if devices.len() > 1 && devices.iter().any(|rank| !rank.kind.is_cpu()) {
        (
            BYTES_PER_RANK * devices.len().max(FEWEST_RANKS),
            MOST_BUCKETS,
        )
    } else {
        return 1;
    };
    let bytes: usize = trainable()
        .map(|entry| entry.len * entry.dtype.size())
        .sum();
    let filled = bytes / smallest.min(transport.chunk_bytes);
    filled.min(trainable().count()).clamp(1, most)
}
