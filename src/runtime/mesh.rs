//! The replicas' devices, with their threads and the transport between them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use burn::tensor::StreamId;

use super::bookings::Bookings;
use super::threads::ReplicaThreads;
use super::topology::HOME;
use crate::devices::Endpoint;
use crate::error::{Error, catch_stage};
use crate::report::Stage;
use crate::tensor::Tensors;
use crate::transport::Transport;

/// Everything that a call needs to reach the devices. It knows nothing of any model.
#[derive(Debug)]
pub(crate) struct Mesh {
    pub(crate) threads: ReplicaThreads,
    pub(crate) transport: Arc<Transport>,
    pub(crate) bookings: Bookings,
    id: u64,
}

/// One replica among those of all meshes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ReplicaId {
    mesh: u64,
    pub(crate) index: usize,
}

impl Mesh {
    pub(crate) fn new(threads: ReplicaThreads, transport: Transport) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            bookings: Bookings::new(threads.endpoints.len()),
            threads,
            transport: Arc::new(transport),
            id: NEXT_ID.fetch_add(1, Relaxed),
        }
    }

    pub(crate) fn replica(&self, index: usize) -> ReplicaId {
        let mesh = self.id;
        ReplicaId { mesh, index }
    }

    /// The device of each replica.
    pub(crate) fn endpoints(&self) -> &[Endpoint] {
        &self.threads.endpoints
    }

    /// Runs each job on the threads of its replica, and waits for them all.
    pub(crate) fn run<J: Send, R: Send>(
        &self,
        jobs: Vec<(usize, J)>,
        work: impl Fn(usize, J) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let _call = self.transport.begin_call();
        self.threads.run(&self.transport, jobs, work)
    }

    /// Runs `work` in the caller's stream, while no other thread does so. No replica is held up.
    ///
    /// A lock would not do. Tensor operations may wait on rayon's global pool, whose threads may
    /// all be waiting for that lock in calls of their own. The thread used here has a pool to itself.
    pub(crate) fn exclusively<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T, Error> {
        let stream = StreamId::current();
        self.threads.run_aside(|| stream.executes(work))
    }

    /// Runs and times one stage of a call, which queues work on `ranks`. A panic becomes an error.
    pub(crate) fn stage<T>(
        &self,
        stage: Stage,
        ranks: &[Endpoint],
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _call = self.transport.begin_call();
        let finish = |result: &Result<T, Error>| {
            if result.is_ok() {
                self.settle(ranks);
            }
        };
        (self.transport.meter)
            .time(stage, || catch_stage(stage.name(), work), finish)
            .map_err(|error| self.transport.diagnose(error, ranks))
    }

    /// As `stage`, for one whose result is tensors at home. They come back computed.
    pub(crate) fn compute<T: Tensors>(
        &self,
        stage: Stage,
        ranks: &[Endpoint],
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.stage(stage, ranks, || {
            self.transport.compute(&ranks[HOME], work).wait()
        })
    }

    /// Waits for the work that this thread has queued, for the sake of a clock.
    pub(crate) fn settle(&self, ranks: &[Endpoint]) {
        // A device that has failed will say so where its results are needed.
        let _ = self.transport.sync(ranks);
    }
}
