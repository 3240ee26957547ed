//! The threads that replicas run on.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use burn::tensor::Device;
use derive_more::{Deref, DerefMut};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::compat::{BorrowedStream, Kind, Label, StreamPool};
use crate::device::{Endpoint, STACK_BYTES, distinct};
use crate::error::Error;
use crate::util::heap::KeptHeaps;

static REPLICA_STREAMS: StreamPool = StreamPool::new();

thread_local! {
    static IS_REPLICA_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_replica_thread() -> bool {
    IS_REPLICA_THREAD.get()
}

/// Runs `work`, which must not unwind, with this thread marked as a replica's thread or not, as `is_replica` says.
pub(super) fn as_replica(is_replica: bool, work: impl FnOnce()) {
    let before = IS_REPLICA_THREAD.replace(is_replica);
    work();
    IS_REPLICA_THREAD.set(before);
}

/// Fails on a replica's thread, since a replica that made a parallel call could end up waiting for itself.
pub(crate) fn refuse_nested_call() -> Result<(), Error> {
    if is_replica_thread() {
        Err(Error::NestedCall)
    } else {
        Ok(())
    }
}

/// A long-lived pool of threads for each replica. Dropping this ends them.
///
/// A GPU replica has one thread. CPU replicas divide the cores among them, and the back end's own
/// threads stay within each one's pool.
#[derive(derive_more::Debug)]
#[debug("{:?}", Vec::from_iter(devices.iter().map(Label)))]
pub(crate) struct ReplicaThreads {
    pub(crate) devices: Vec<Device>,
    pub(crate) endpoints: Vec<Endpoint>,
    /// A thread pool for each replica, followed by the pools that send weights.
    pub(super) pools: Vec<ThreadPool>,
    /// The threads of `pools`. They end only once their pools are dropped, so this field must come after `pools`.
    threads: JoinOnDrop,
    /// Each replica's own stream, which it uses only if it shares its GPU with another replica.
    pub(super) streams: Vec<BorrowedStream>,
    /// A lock for each pool, held while the pool runs a job.
    pub(super) locks: Vec<async_lock::Mutex<()>>,
    /// For each replica, the index in `pools` of the thread pool that sends it weights. All local replicas share one
    /// pool. Each remote worker has its own, so that a worker which stops answering blocks no other.
    pub(super) senders: Vec<usize>,
    pub(super) id: u64,
    _heaps: KeptHeaps,
}

impl ReplicaThreads {
    /// Starts the threads of one replica per device. `endpoints` has each device's endpoint, and the CPU replicas
    /// divide `cores` among them.
    pub(crate) fn new(
        devices: Vec<Device>,
        endpoints: Vec<Endpoint>,
        cores: usize,
    ) -> Result<Self, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let cpu_replicas = endpoints.iter().filter(|it| it.kind.is_cpu()).count();
        let cores = (cores / cpu_replicas.max(1)).max(1);
        let mut all = Self {
            locks: Vec::new(),
            senders: Vec::new(),
            id: NEXT_ID.fetch_add(1, Relaxed),
            streams: devices.iter().map(|_| REPLICA_STREAMS.borrow()).collect(),
            devices,
            endpoints,
            pools: Vec::new(),
            threads: JoinOnDrop::default(),
            _heaps: KeptHeaps::new(),
        };
        for (index, &Endpoint { kind, .. }) in all.endpoints.iter().enumerate() {
            let threads = if kind == Kind::Cpu { cores } else { 1 };
            let pool = start_pool(&format!("replica-{index}"), threads, &mut all.threads)?;
            #[cfg(feature = "tch")]
            if kind == Kind::TorchCpu {
                crate::compat::limit_torch_threads(&pool, cores);
            }
            all.pools.push(pool);
        }
        let mut workers = distinct(&all.endpoints);
        workers.retain(|endpoint| endpoint.kind == Kind::Remote);
        let sender = |own| {
            let worker = workers.iter().position(|worker| *worker == own);
            all.endpoints.len() + worker.map_or(0, |at| at + 1)
        };
        all.senders = all.endpoints.iter().map(sender).collect();
        for _ in 0..=workers.len() {
            all.pools.push(start_pool("weights", 1, &mut all.threads)?);
        }
        all.locks.resize_with(all.pools.len(), Default::default);
        Ok(all)
    }
}

/// Threads that are waited for when this is dropped.
#[derive(Default, Deref, DerefMut)]
pub(crate) struct JoinOnDrop(Vec<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        for handle in self.0.drain(..) {
            if handle.thread().id() != thread::current().id() {
                // The result of the join is ignored, since panics in jobs have already been caught and reported.
                let _ = handle.join();
            }
        }
    }
}

/// Starts a rayon pool whose threads are marked as replica threads, and adds their join handles to `handles`.
pub(super) fn start_pool(
    name: &str,
    threads: usize,
    handles: &mut Vec<JoinHandle<()>>,
) -> Result<ThreadPool, Error> {
    let spawn = |thread: rayon::ThreadBuilder| {
        let builder = thread::Builder::new().name(name.to_owned());
        handles.push(builder.stack_size(STACK_BYTES).spawn(|| {
            IS_REPLICA_THREAD.set(true);
            thread.run();
        })?);
        Ok(())
    };
    let pool = ThreadPoolBuilder::new().num_threads(threads);
    pool.spawn_handler(spawn).build().map_err(|error| {
        Error::config(format!(
            "cannot start the thread {name}: {error}; use fewer replicas"
        ))
    })
}
