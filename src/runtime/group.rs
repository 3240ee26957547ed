//! The ranks of a call, and where their work runs.

use std::thread;

use burn::tensor::StreamId;

use super::{Endpoint, Mesh, Topology};
use crate::error::{Error, panic_message};

#[derive(Clone, Copy)]
pub(crate) struct Group<'a> {
    pub(crate) mesh: &'a Mesh,
    pub(crate) topology: &'a Topology,
    /// Whether it works beside the replicas, whose workers may be busy.
    pub(crate) is_aside: bool,
}

impl<'a> Group<'a> {
    pub(crate) fn new(mesh: &'a Mesh, topology: &'a Topology) -> Self {
        Self {
            mesh,
            topology,
            is_aside: false,
        }
    }

    /// Runs each job for its replica, with the endpoint of that replica's rank, and waits for them all.
    pub(crate) fn run<J: Send, R: Send>(
        &self,
        jobs: Vec<(usize, J)>,
        work: impl Fn(&Endpoint, J) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let work = &|replica, job| work(self.topology.endpoint_of(replica), job);
        if !self.is_aside {
            return self.mesh.run(jobs, work);
        }
        let stream = StreamId::current();
        thread::scope(|scope| {
            let start = |(index, job)| {
                (
                    index,
                    scope.spawn(move || stream.executes(|| work(index, job))),
                )
            };
            let finish = |(index, thread): (usize, thread::ScopedJoinHandle<'_, _>)| {
                thread.join().unwrap_or_else(|panic| {
                    Err(Error::Replica {
                        index,
                        device: Box::new(self.mesh.workers.devices()[index].clone()),
                        message: panic_message(&*panic),
                    })
                })
            };
            let threads = Vec::from_iter(jobs.into_iter().map(start));
            Vec::from_iter(threads.into_iter().map(finish))
                .into_iter()
                .collect()
        })
    }
}
