//! The threads that replicas run on.

use std::cell::Cell;
use std::fmt;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};

use burn::tensor::Device;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::devices::{self, Class};
use crate::error::Error;

/// What a main thread has on Linux and macOS, so that a model which runs bare runs here too.
pub(super) const STACK_BYTES: usize = 8 << 20;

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
/// A GPU replica has one thread, and so keeps its stream and its memory pools. CPU replicas divide
/// the cores among them, and the back end's own threads stay within each one's share. Dropping the
/// workers ends their threads.
pub struct Workers {
    devices: Vec<Device>,
    pub(super) classes: Vec<Class>,
    pub(super) pools: Vec<ThreadPool>,
    threads: Vec<JoinHandle<()>>,
    /// Replicas of one call may wait for each other, so calls must not interleave.
    pub(super) turn: Mutex<()>,
}

impl Workers {
    /// Starts one worker per device. A device may be listed several times.
    ///
    /// # Errors
    ///
    /// If there are no devices or more than 1,024, or the system refuses a thread.
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Result<Self, Error> {
        let devices = devices::collect(devices)?;
        let classes: Vec<_> = devices.iter().map(Class::of).collect();
        let cpu_replicas = classes.iter().filter(|class| class.is_cpu()).count();
        let share = (devices::cores() / cpu_replicas.max(1)).max(1);
        if cpu_replicas > 0 {
            super::heap::keep_freed_memory();
        }

        let mut workers = Self {
            devices,
            classes: classes.clone(),
            pools: Vec::new(),
            threads: Vec::new(),
            turn: Mutex::new(()),
        };
        for (index, class) in classes.into_iter().enumerate() {
            let pool = workers.start(index, if class == Class::Cpu { share } else { 1 })?;
            #[cfg(feature = "tch")]
            if class == Class::TorchCpu {
                limit_torch_threads(&pool, share);
            }
            workers.pools.push(pool);
        }
        Ok(workers)
    }

    /// The device of each worker.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn start(&mut self, index: usize, threads: usize) -> Result<ThreadPool, Error> {
        let spawn = |worker: rayon::ThreadBuilder| {
            let builder = thread::Builder::new().name(format!("replica-{index}"));
            self.threads.push(builder.stack_size(STACK_BYTES).spawn(|| {
                IS_WORKER.set(true);
                worker.run();
            })?);
            Ok(())
        };
        let pool = ThreadPoolBuilder::new().num_threads(threads);
        pool.spawn_handler(spawn).build().map_err(|error| {
            Error::config(format!(
                "cannot start a thread for replica {index}: {error}; use fewer replicas"
            ))
        })
    }
}

/// Left alone, LibTorch starts a thread per core in every worker.
#[cfg(feature = "tch")]
fn limit_torch_threads(pool: &ThreadPool, share: usize) {
    // The limit is per thread, but setting it also sets the default, which a thread adopts on its
    // first call. So each thread makes a call first, and the default is put back afterwards.
    static DEFAULT: Mutex<()> = Mutex::new(());
    let limit = || {
        let _changing = crate::lock::lock(&DEFAULT);
        let default = tch::get_num_threads();
        pool.install(|| {
            tch::get_num_threads();
            tch::set_num_threads(share.try_into().unwrap_or(default));
        });
        tch::set_num_threads(default);
    };
    thread::scope(|scope| drop(scope.spawn(limit).join()));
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
        f.debug_tuple("Workers").field(&self.devices).finish()
    }
}
