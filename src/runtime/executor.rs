//! Where the work between the backward pass and the new weights runs.

use std::collections::BTreeMap;
use std::thread;

use burn::tensor::StreamId;

use super::mesh::Mesh;
use super::topology::Topology;
use crate::devices::Endpoint;
use crate::error::Error;
use crate::panics::catch;
use crate::tensor::Tensors;

/// The ranks of a call, and the threads that work on them.
#[derive(Clone, Copy)]
pub(crate) struct Executor<'a> {
    pub(crate) mesh: &'a Mesh,
    pub(crate) topology: &'a Topology,
    /// If so, it starts threads of its own, since those of the replicas are in their backward passes.
    pub(crate) is_background: bool,
}

impl<'a> Executor<'a> {
    pub(crate) fn new(mesh: &'a Mesh, topology: &'a Topology) -> Self {
        Self {
            mesh,
            topology,
            is_background: false,
        }
    }

    /// Each item names a replica. This runs `work` once for each replica, on its items and its device.
    /// `work` makes one result per item, and they come back computed, in the order of `items`.
    pub(crate) fn map<I: Send, R: Tensors + Send>(
        &self,
        items: impl IntoIterator<Item = (usize, I)>,
        work: impl Fn(&Endpoint, Vec<I>) -> Result<Vec<R>, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let (mut jobs, mut replicas) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (replica, item) in items {
            jobs.entry(replica).or_default().push(item);
            replicas.push(replica);
        }
        let work = |replica, items| {
            let own = self.topology.endpoint_of(replica);
            let transport = &self.mesh.transport;
            // The background of cards is one stream, and whatever takes a result off its card checks it.
            let results = match self.is_background && transport.has_all_reduce(&self.topology.ranks)
            {
                true => work(own, items)?,
                false => transport.compute(own, || work(own, items)).wait()?,
            };
            Ok((replica, results.into_iter()))
        };
        let mut results = BTreeMap::from_iter(match self.is_background {
            true => self.on_new_threads(jobs, &work)?,
            false => self.mesh.run(Vec::from_iter(jobs), work)?,
        });
        let next = |replica| results.get_mut(replica)?.next();
        Ok(replicas.iter().filter_map(next).collect())
    }

    fn on_new_threads<J: Send, R: Send>(
        &self,
        jobs: BTreeMap<usize, J>,
        work: &(impl Fn(usize, J) -> Result<R, Error> + Sync),
    ) -> Result<Vec<R>, Error> {
        let stream = StreamId::current();
        let run = |replica, job| {
            catch(|| stream.executes(|| work(replica, job)))
                .unwrap_or_else(|message| Err(self.mesh.threads.panic_in(replica, message)))
        };
        thread::scope(|scope| {
            let start = |(replica, job)| scope.spawn(move || run(replica, job));
            let threads = Vec::from_iter(jobs.into_iter().map(start));
            (threads
                .into_iter()
                .map(|thread| thread.join().expect("panics are caught")))
            .collect()
        })
    }
}
