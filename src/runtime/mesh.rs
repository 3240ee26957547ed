//! The replicas' devices, with their workers and the transport between them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use burn::tensor::StreamId;

use super::{Bookings, Endpoint, Stage, Transport, Workers};
use crate::error::{Error, catch};

/// Everything that a call needs to reach the devices. It knows nothing of any model.
#[derive(Debug)]
pub(crate) struct Mesh {
    pub(crate) workers: Workers,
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
    pub(crate) fn new(workers: Workers, transport: Transport) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            bookings: Bookings::new(workers.endpoints.len()),
            workers,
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
        &self.workers.endpoints
    }

    /// Runs each job on the worker of its replica, and waits for them all.
    pub(crate) fn run<J: Send, R: Send>(
        &self,
        jobs: Vec<(usize, J)>,
        work: impl Fn(usize, J) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let _work = self.transport.begin_work();
        self.workers.run(&self.transport, jobs, work)
    }

    /// Runs `work` in the caller's stream, while no other thread does so. No replica is held up.
    ///
    /// A lock would not do. Tensor operations may wait on rayon's global pool, whose threads may
    /// all be waiting for that lock in calls of their own. A worker has a pool to itself.
    pub(crate) fn exclusively<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T, Error> {
        let stream = StreamId::current();
        self.workers.run_aside(|| stream.executes(work))
    }

    /// Runs and times one stage of a call, which queues work on `ranks`. A panic becomes an error.
    pub(crate) fn stage<T>(
        &self,
        stage: Stage,
        ranks: &[Endpoint],
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _work = self.transport.begin_work();
        let finish = |result: &Result<Result<T, Error>, String>| {
            if matches!(result, Ok(Ok(_))) {
                self.settle(ranks);
            }
        };
        let result = self.transport.meter.time(stage, || catch(work), finish);
        let stage = stage.name();
        result
            .unwrap_or_else(|message| Err(Error::Panic { stage, message }))
            .map_err(|error| self.transport.diagnose(error, ranks))
    }

    /// Waits for the work that this thread has queued, for the sake of a clock.
    pub(crate) fn settle(&self, ranks: &[Endpoint]) {
        // A device that has failed will say so where its results are needed.
        let _ = self.transport.sync(ranks);
    }
}
