//! The threads that replicas run on.

use std::cell::Cell;
use std::fmt;
use std::thread::{self, JoinHandle};

use burn::tensor::Device;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::Endpoint;
use crate::compat::Kind;
use crate::devices;
use crate::error::Error;

/// What a main thread has on Linux and macOS, so that a model which runs bare runs here too.
pub(crate) const STACK_BYTES: usize = 8 << 20;

thread_local! {
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_worker() -> bool {
    IS_WORKER.get()
}

/// A worker that waited for workers could be waiting for itself.
pub(crate) fn refuse_nested_call() -> Result<(), Error> {
    if is_worker() {
        Err(Error::NestedCall)
    } else {
        Ok(())
    }
}

/// One long-lived worker per replica, for [`parallel_apply`](crate::parallel_apply).
///
/// A GPU replica has one thread. CPU replicas divide the cores among them, and the back end's own
/// threads stay within each one's share. Dropping the workers ends their threads.
pub struct Workers {
    devices: Vec<Device>,
    pub(crate) endpoints: Vec<Endpoint>,
    /// One for each replica, and then one that sends weights.
    pub(super) pools: Vec<ThreadPool>,
    threads: Vec<JoinHandle<()>>,
    /// One for each pool, held while that has a job.
    pub(super) locks: Vec<async_lock::Mutex<()>>,
}

impl Workers {
    /// Starts one worker per device. A device may be listed several times.
    ///
    /// # Errors
    ///
    /// If there are no devices or more than 1,024, or the system refuses a thread.
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Result<Self, Error> {
        let devices = devices::collect(devices)?;
        let endpoints = devices.iter().map(Endpoint::new).collect();
        Self::on(devices, endpoints)
    }

    /// `endpoints` has that of each device.
    pub(crate) fn on(devices: Vec<Device>, endpoints: Vec<Endpoint>) -> Result<Self, Error> {
        let kinds: Vec<_> = endpoints.iter().map(|endpoint| endpoint.kind).collect();
        let cpu_replicas = kinds.iter().filter(|kind| kind.is_cpu()).count();
        let share = (devices::cores() / cpu_replicas.max(1)).max(1);
        if cpu_replicas > 0 {
            super::heap::keep_freed_memory();
        }

        let mut workers = Self {
            locks: (0..=devices.len()).map(|_| Default::default()).collect(),
            devices,
            endpoints,
            pools: Vec::new(),
            threads: Vec::new(),
        };
        for (index, kind) in kinds.into_iter().enumerate() {
            let threads = if kind == Kind::Cpu { share } else { 1 };
            let pool = workers.start(&format!("replica-{index}"), threads)?;
            #[cfg(feature = "tch")]
            if kind == Kind::TorchCpu {
                crate::compat::limit_torch_threads(&pool, share);
            }
            workers.pools.push(pool);
        }
        let pool = workers.start("weights", 1)?;
        workers.pools.push(pool);
        Ok(workers)
    }

    /// The device of each worker.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn start(&mut self, name: &str, threads: usize) -> Result<ThreadPool, Error> {
        let spawn = |worker: rayon::ThreadBuilder| {
            let builder = thread::Builder::new().name(name.to_owned());
            self.threads.push(builder.stack_size(STACK_BYTES).spawn(|| {
                IS_WORKER.set(true);
                worker.run();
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

impl Drop for Workers {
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

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices = Vec::from_iter(self.devices.iter().map(devices::Label));
        f.debug_tuple("Workers").field(&devices).finish()
    }
}
