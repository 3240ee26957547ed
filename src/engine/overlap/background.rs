//! Decides whether a call sends gradients during its backward pass, and in how many buckets.

use crate::compat::{BorrowedStream, Kind, StreamPool};
use crate::device::transport::Transport;
use crate::device::{Endpoint, HOME};
use crate::engine::Engine;
use crate::engine::agreement::Agreement;
use crate::engine::loss::ClosureId;
use crate::engine::weights::Placement;
use crate::params::Role;

/// The smallest gradient bucket among a process's own devices, in bytes per device. A smaller transfer costs more in
/// fixed time than overlap with the backward pass can hide. The figure is an estimate for a 10 GB/s bus.
const BYTES_PER_DEVICE: usize = 2 << 20;
/// Buckets are sized for at least this many devices, since each bucket has a fixed cost however few devices there are.
const FEWEST_DEVICES: usize = 4;
/// The most buckets among a process's own devices. More buckets shrink the last one, which cannot overlap the backward
/// pass, but each costs a wait for all devices.
const MOST_BUCKETS: usize = 8;

/// The smallest gradient bucket in a group of processes, in bytes.
const GROUP_BUCKET_BYTES: usize = 256 << 10;
/// The smallest gradient bucket in a process group, in bytes per process. Each bucket takes two messages to every other
/// process.
const BYTES_PER_PROCESS: usize = 16 << 10;
/// The range of the limit on the number of gradient buckets in a process group. Larger groups get a lower limit.
const GROUP_BUCKETS: (usize, usize) = (4, 16);
/// How many messages a process may send per optimizer step, which limits the number of gradient buckets in a group.
const GROUP_MESSAGES: usize = 2048;

static REDUCER_STREAMS: StreamPool = StreamPool::new();

/// What a background thread needs to reduce gradients while the replicas' backward passes still run.
pub(crate) struct Background {
    /// The stream of the thread that reduces gradients. It is `None` on CUDA cards, where that thread uses the caller's
    /// stream, since CubeCL would give a second stream a second pool of memory. NCCL still runs in parallel with the
    /// caller's stream.
    pub(super) stream: Option<BorrowedStream>,
    pub(super) closure: ClosureId,
}

impl Background {
    /// Returns what is needed to reduce gradients during the backward pass. If that is unsafe or useless here, it warns
    /// with the reason and returns `None`.
    pub(crate) fn new(
        engine: &Engine,
        placement: &Placement,
        agreement: &Agreement,
    ) -> Option<Self> {
        let devices = &placement.topology.devices;
        let has = |kind: Kind, devices: &[Endpoint]| devices.iter().any(|on| on.kind == kind);
        let are_cards = has(Kind::Cuda, &devices[HOME + 1..]) && !has(Kind::Remote, devices);
        let obstacle = match agreement.closure {
            None => "it needs `par_backward` or a `Trainer`",
            // A gradient hook could stall backward passes that wait for each other.
            _ if placement.layout.synchronised => {
                "`SyncBatchNorm` has the backward passes wait for each other"
            }
            _ if engine.planner.is_adaptive => "it would blur the times that adaptive shares go by",
            _ if agreement.call.is_alone() && !are_cards => {
                "it needs a group, or CUDA cards and no workers"
            }
            Some(closure) => {
                let stream = (!placement.topology.is_on_cards()).then(|| REDUCER_STREAMS.borrow());
                return Some(Self { stream, closure });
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

/// Returns how many buckets the gradients are sent in. In a group, the number must not depend on this process's own
/// devices, since all processes need the same buckets.
pub(crate) fn count_buckets(
    placement: &Placement,
    processes: usize,
    transport: &Transport,
) -> usize {
    let (devices, entries) = (&placement.topology.devices, &placement.layout.entries);
    let trainable = || entries.iter().filter(|entry| entry.role == Role::Trainable);
    let (smallest, most) = if processes > 1 {
        let smallest = GROUP_BUCKET_BYTES.max(BYTES_PER_PROCESS * processes);
        let most = GROUP_MESSAGES / (2 * processes);
        (smallest, most.clamp(GROUP_BUCKETS.0, GROUP_BUCKETS.1))
    } else if devices.len() > 1 && devices.iter().any(|on| !on.kind.is_cpu()) {
        let smallest = BYTES_PER_DEVICE * devices.len().max(FEWEST_DEVICES);
        (smallest, MOST_BUCKETS)
    } else {
        return 1;
    };
    let bytes: usize = trainable().map(|it| it.len * it.dtype.size()).sum();
    let buckets = match transport.bucket_bytes {
        Some(chosen) => bytes / chosen,
        None => (bytes / smallest.min(transport.chunk_bytes())).min(most),
    };
    buckets.min(trainable().count()).max(1)
}
