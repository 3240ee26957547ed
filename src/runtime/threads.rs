//! The threads that replicas run on.

use std::cell::Cell;
use std::fmt;
use std::thread::{self, JoinHandle};

use burn::tensor::Device;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::compat::{Kind, Label};
use crate::devices::{Endpoint, STACK_BYTES};
use crate::error::Error;

thread_local! {
    static IS_REPLICA_THREAD: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_replica_thread() -> bool {
    IS_REPLICA_THREAD.get()
}

/// A replica that waited for replicas could be waiting for itself.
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
pub(crate) struct ReplicaThreads {
    pub(crate) devices: Vec<Device>,
    pub(crate) endpoints: Vec<Endpoint>,
    /// One for each replica, and then one that sends weights.
    pub(super) pools: Vec<ThreadPool>,
    threads: Vec<JoinHandle<()>>,
    /// One for each pool, held while that has a job.
    pub(super) locks: Vec<async_lock::Mutex<()>>,
}

impl ReplicaThreads {
    /// `endpoints` has that of each device. The CPU replicas have so many `cores` among them.
    pub(crate) fn new(
        devices: Vec<Device>,
        endpoints: Vec<Endpoint>,
        cores: usize,
    ) -> Result<Self, Error> {
        let kinds: Vec<_> = endpoints.iter().map(|endpoint| endpoint.kind).collect();
        let cpu_replicas = kinds.iter().filter(|kind| kind.is_cpu()).count();
        let cores = (cores / cpu_replicas.max(1)).max(1);
        if cpu_replicas > 0 {
            super::heap::keep_freed_memory();
        }

        let mut all = Self {
            locks: (0..=devices.len()).map(|_| Default::default()).collect(),
            devices,
            endpoints,
            pools: Vec::new(),
            threads: Vec::new(),
        };
        for (index, kind) in kinds.into_iter().enumerate() {
            let threads = if kind == Kind::Cpu { cores } else { 1 };
            let pool = all.start(&format!("replica-{index}"), threads)?;
            #[cfg(feature = "tch")]
            if kind == Kind::TorchCpu {
                crate::compat::limit_torch_threads(&pool, cores);
            }
            all.pools.push(pool);
        }
        let pool = all.start("weights", 1)?;
        all.pools.push(pool);
        Ok(all)
    }

    /// The error for a panic in the replica `index`.
    pub(super) fn panic_in(&self, index: usize, message: String) -> Error {
        Error::Replica {
            index,
            device: Box::new(self.devices[index].clone()),
            name: self.endpoints[index].name.to_string(),
            message,
        }
    }

    fn start(&mut self, name: &str, threads: usize) -> Result<ThreadPool, Error> {
        let spawn = |thread: rayon::ThreadBuilder| {
            let builder = thread::Builder::new().name(name.to_owned());
            self.threads.push(builder.stack_size(STACK_BYTES).spawn(|| {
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
}

impl Drop for ReplicaThreads {
    fn drop(&mut self) {
        self.pools.clear();
        let current = thread::current().id();
        for handle in self.threads.drain(..) {
            if handle.thread().id() != current {
                // Panics in jobs are caught, so there is nothing to learn here.
                let _ = handle.join();
            }
        }
    }
}

impl fmt::Debug for ReplicaThreads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices = Vec::from_iter(self.devices.iter().map(Label));
        devices.fmt(f)
    }
}
