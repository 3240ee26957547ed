//! The replicas' devices, with their threads and the transport between them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::bookings::Bookings;
use super::threads::ReplicaThreads;
use crate::device::report::Stage;
use crate::device::transport::Transport;
use crate::device::{Endpoint, HOME, Owner};
use crate::error::Error;
use crate::util::panics::catch_stage;
use crate::util::tensor::Tensors;

/// The replicas' threads, the means to move tensors between their devices, and the record of which replicas are in use.
/// It knows nothing of any model.
#[derive(Debug)]
pub(crate) struct Mesh {
    pub(crate) threads: ReplicaThreads,
    pub(crate) transport: Arc<Transport>,
    pub(super) bookings: Mutex<Bookings>,
    /// An `Arc` for each replica, which holds the id of `threads`. Every `ReplicaId` of that replica holds a clone, so
    /// the reference count tells how many values are kept there.
    tokens: Vec<Arc<u64>>,
}

/// Identifies one replica among those of all models in this process.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ReplicaId {
    token: Arc<u64>,
    /// The version of the list of live devices in which the replica's device joined, so that a restarted remote worker
    /// counts as a different replica.
    since: u64,
    pub(crate) index: usize,
}

impl Mesh {
    pub(crate) fn new(threads: ReplicaThreads, transport: Transport) -> Self {
        let replicas = threads.endpoints.len();
        Self {
            bookings: Mutex::new(Bookings::new(replicas)),
            tokens: (0..replicas).map(|_| Arc::new(threads.id)).collect(),
            threads,
            transport: Arc::new(transport),
        }
    }

    pub(crate) fn replica(&self, index: usize) -> ReplicaId {
        ReplicaId {
            token: self.tokens[index].clone(),
            since: self.transport.health.since(index),
            index,
        }
    }

    /// Returns the number of references to replica `index`, which grows with each output (`Kept`) that is left there.
    pub(super) fn handles(&self, index: usize) -> usize {
        Arc::strong_count(&self.tokens[index])
    }

    /// The device of each replica.
    pub(crate) fn endpoints(&self) -> &[Endpoint] {
        &self.threads.endpoints
    }

    /// Groups `items` by the device or CPU replica (`Owner`) that is to process them, and runs `work` once per group,
    /// on that replica's threads if it names one. `work` must return one result per item, and the results are returned
    /// in the order of `items`.
    pub(crate) fn on_owners<I: Send, R: Send>(
        &self,
        items: impl IntoIterator<Item = (Owner, I)>,
        work: impl Fn(Owner, Vec<I>) -> Result<Vec<R>, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let (mut by_owner, mut order) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (owner, item) in items {
            by_owner.entry(owner).or_default().push(item);
            order.push(owner);
        }
        let work = |(owner, items)| Ok((owner, work(owner, items)?.into_iter()));
        let (mut results, mut jobs) = (BTreeMap::new(), Vec::new());
        for job in by_owner {
            match job.0.replica {
                Some(replica) => jobs.push((replica, job)),
                None => results.extend([work(job)?]),
            }
        }
        let work = |_, job| work(job);
        results.extend(self.threads.run(&self.transport, None, jobs, work)?);
        let next = |owner| results.get_mut(owner)?.next();
        Ok(order.iter().filter_map(next).collect())
    }

    /// Runs and times one stage of a call, which queues work on `devices`. A panic becomes an error.
    pub(crate) fn stage<T>(
        &self,
        stage: Stage,
        devices: &[Endpoint],
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _call = self.transport.begin_call();
        let finish = |result: &Result<T, Error>| {
            if result.is_ok() {
                self.settle(devices);
            }
        };
        (self.transport.meter)
            .time(stage, || catch_stage(stage.name(), work), finish)
            .map_err(|error| self.transport.diagnose(error, devices))
    }

    /// Runs and times one stage of a call, such as the reduction, and makes sure that the tensors which it returns on
    /// the model's own device have been computed.
    pub(crate) fn compute<T: Tensors>(
        &self,
        stage: Stage,
        devices: &[Endpoint],
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.stage(stage, devices, || {
            self.transport.compute(&devices[HOME], work)
        })
    }

    /// Waits for the work that this thread has queued on `devices`, so that a timing includes that work.
    pub(crate) fn settle(&self, devices: &[Endpoint]) {
        // The error is ignored, since a failed device reports it again where its results are needed.
        let _ = self.transport.sync(devices);
    }
}
