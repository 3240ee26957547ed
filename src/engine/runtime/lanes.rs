//! *Lanes*: threads that make one call after another, for a stream of batches or a service.
//!
//! Sending a job to a replica's thread and waking the caller again costs as much as a small batch. So the lane of a CPU
//! replica has as many threads as the replica, and runs the replica's job itself while it holds the replica's lock.

use std::cell::Cell;
use std::sync::Arc;
use std::thread::JoinHandle;

use super::threads::{ReplicaThreads, as_replica, start_pool};
use crate::compat::{Kind, StreamPool};
use crate::error::Error;

static LANE_STREAMS: StreamPool = StreamPool::new();

thread_local! {
    /// `Some` on a thread that submits batch after batch for a stream of batches or a service. The inner value names
    /// the CPU replica whose jobs the thread can run itself, if any, by the id of its `ReplicaThreads` and its index.
    static LANE: Cell<Option<Option<(u64, usize)>>> = const { Cell::new(None) };
}

/// Whether this thread can wait without holding up a rayon pool that others need.
pub(super) fn may_block() -> bool {
    rayon::current_thread_index().is_none() || LANE.get().is_some()
}

pub(super) fn own_replica(threads: &ReplicaThreads) -> Option<usize> {
    let (id, index) = LANE.get()??;
    (id == threads.id).then_some(index)
}

impl ReplicaThreads {
    /// Starts threads that submit batches to the replicas, and runs `work` once on each. Each of `replicas` gets one
    /// such thread if it is a CPU, and otherwise `per_device`. They are added to `handles`, and end when `work`
    /// returns.
    pub(crate) fn start_lanes(
        &self,
        replicas: &[usize],
        per_device: usize,
        handles: &mut Vec<JoinHandle<()>>,
        work: impl Fn() + Send + Sync + 'static,
    ) -> Result<(), Error> {
        let work = Arc::new(work);
        for &replica in replicas {
            let own = (self.endpoints[replica].kind == Kind::Cpu).then_some((self.id, replica));
            let (name, threads, lanes) = match own {
                Some(_) => ("replica", self.pools[replica].current_num_threads(), 1),
                None => ("lane", 1, per_device),
            };
            for _ in 0..lanes {
                let (work, stream) = (work.clone(), LANE_STREAMS.borrow());
                start_pool(&format!("{name}-{replica}"), threads, handles)?.spawn(move || {
                    LANE.set(Some(own));
                    as_replica(false, || stream.id.executes(|| work()));
                    drop(stream);
                });
            }
        }
        Ok(())
    }
}
