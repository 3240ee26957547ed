//! Sends jobs to the replicas' threads and waits for them.
//!
//! A replica that has its GPU to itself queues its work in the caller's stream, so the whole call is in
//! order on that device with no waiting. Replicas that share a GPU keep their own streams, or they
//! would run one after another. Their work is put after the caller's, and published when it ends.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;
use std::time::{Duration, Instant};

use async_lock::MutexGuard;
use burn::tensor::StreamId;
use rayon::Yield;

use super::bookings::Booking;
use super::lanes::{may_block, own_replica};
use super::member::Abort;
use super::threads::{ReplicaThreads, as_replica, refuse_nested_call};
use crate::device::STACK_BYTES;
use crate::device::transport::Transport;
use crate::error::Error;
use crate::util::panics::panic_message;

/// A job, with the index of the thread pool that runs it. The job receives that pool's lock, and releases it when done.
type PoolTask<'a> = (usize, Box<dyn FnOnce(MutexGuard<'_, ()>) + Send + 'a>);

/// The most jobs that the calling thread waits for itself. Each job adds a few frames to the waiting thread's stack, so
/// more jobs get a thread with a larger stack.
const JOBS_ON_CALLERS_STACK: usize = 32;

const STAY_AWAKE: Duration = Duration::from_millis(1);

impl ReplicaThreads {
    /// Runs each job on the threads of the replica that it names, and waits for them all. If several jobs fail, the
    /// first job's error is returned. A replica's reservation in `booking` ends as soon as its job has succeeded.
    pub(crate) fn run<J: Send, R: Send>(
        &self,
        transport: &Transport,
        booking: Option<&Booking<'_>>,
        jobs: Vec<(usize, J)>,
        work: impl Fn(usize, J) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        refuse_nested_call()?;
        let _call = transport.begin_call();
        let endpoints = jobs.iter().map(|(index, _)| &self.endpoints[*index]);
        let with_streams = Vec::from_iter(endpoints.filter(|on| on.kind.has_streams()));
        let is_shared = |endpoint| with_streams.iter().filter(|on| **on == endpoint).count() > 1;
        let stream = StreamId::current();
        let work = |index: usize, job| match &self.endpoints[index] {
            endpoint if is_shared(endpoint) => self.streams[index].id.executes(|| {
                transport.follow(stream, [endpoint])?;
                let result = work(index, job)?;
                transport.publish([endpoint]).map(|()| result)
            }),
            endpoint if endpoint.kind.has_streams() => stream.executes(|| work(index, job)),
            _ => work(index, job),
        };
        let mut outcomes: Vec<_> = jobs.iter().map(|(index, _)| (*index, None)).collect();
        let work = &work;
        let tasks = jobs.into_iter().zip(&mut outcomes);
        let tasks = tasks.map(|((index, job), (_, outcome))| -> PoolTask<'_> {
            let task = move |lock: MutexGuard<'_, ()>| {
                #[cfg(feature = "tracing")]
                let _span = tracing::debug_span!("replica", index).entered();
                *outcome = Some(catch_unwind(AssertUnwindSafe(|| work(index, job))));
                let has_succeeded = matches!(outcome, Some(Ok(Ok(_))));
                let endpoint = &self.endpoints[index];
                if !has_succeeded && is_shared(endpoint) {
                    let own = self.streams[index].id;
                    own.executes(|| transport.drain([endpoint]));
                }
                drop(lock);
                if has_succeeded && booking.is_some_and(|booking| booking.release(index)) {
                    self.expect_job(index);
                }
            };
            (index, Box::new(task))
        });
        self.run_tasks(tasks.collect())?;

        let mut results = Vec::new();
        let mut stranded = None;
        for (index, outcome) in outcomes {
            let panicked = |message| Error::Replica {
                index,
                device: Box::new(self.devices[index].clone()),
                name: self.endpoints[index].name.to_string(),
                message,
            };
            match outcome.expect("every task has run") {
                Ok(result) => results.push(result?),
                Err(payload) => match payload.downcast::<Abort>().map(|abort| *abort) {
                    // A replica that gave up waiting for the others is only a symptom of another's failure, so the loop
                    // goes on to look for the cause.
                    Ok(Abort::Stranded(message)) => stranded = stranded.or(Some(panicked(message))),
                    Ok(Abort::Failed(error)) => return Err(error),
                    Err(payload) => return Err(panicked(panic_message(payload.as_ref()))),
                },
            }
        }
        stranded.map_or(Ok(results), Err)
    }

    /// Runs `work`, which sends weights to one replica's device or to several, in the caller's stream, while no other
    /// thread sends there. No replica is held up, and a panic is passed on.
    ///
    /// A lock would not do. Tensor operations may wait on rayon's global pool, whose threads may all be waiting for
    /// that lock in calls of their own. So `work` runs on a thread that has a pool to itself.
    pub(crate) fn exclusively<T: Send>(
        &self,
        replica: Option<usize>,
        work: impl FnOnce() -> T + Send,
    ) -> Result<T, Error> {
        let stream = StreamId::current();
        let work = move || stream.executes(work);
        let mut outcome = None;
        let task = |_lock: MutexGuard<'_, ()>| outcome = Some(catch_unwind(AssertUnwindSafe(work)));
        let pool = replica.map_or(self.endpoints.len(), |replica| self.senders[replica]);
        self.run_tasks(vec![(pool, Box::new(task))])?;
        Ok(outcome
            .expect("the task has run")
            .unwrap_or_else(|panic| resume_unwind(panic)))
    }

    /// Keeps a replica's thread awake for a job that is about to come. A thread that sleeps between short jobs is often
    /// woken on another replica's core, while its own core stays idle.
    fn expect_job(&self, index: usize) {
        if own_replica(self) == Some(index) {
            return;
        }
        self.pools[index].spawn(|| {
            let start = Instant::now();
            while rayon::yield_now() == Some(Yield::Idle) && start.elapsed() < STAY_AWAKE {
                thread::yield_now();
            }
        });
    }

    fn run_tasks(&self, mut tasks: Vec<PoolTask<'_>>) -> Result<(), Error> {
        if let [(index, _)] = tasks[..]
            && own_replica(self) == Some(index)
        {
            let (task, lock) = (tasks.remove(0).1, self.locks[index].lock_blocking());
            as_replica(true, || task(lock));
            return Ok(());
        }
        // A rayon thread that waits in a scope takes on other jobs of its pool, which may call this function again
        // until the stack overflows. So a rayon thread leaves the waiting to a plain thread.
        let wait_here = may_block() && tasks.len() <= JOBS_ON_CALLERS_STACK;
        // The jobs of a call may wait for each other, as in a `SyncBatchNorm`, so none starts until the call has locked
        // all its pools. Every call locks the pools in the order of their indices, to avoid deadlock.
        tasks.sort_by_key(|task| task.0);
        let run = || {
            let locks = Vec::from_iter(tasks.iter().map(|task| self.locks[task.0].lock_blocking()));
            self.spawn_all(&mut tasks.into_iter().zip(locks));
        };
        if wait_here {
            run();
            return Ok(());
        }
        thread::scope(|scope| {
            let waiter = thread::Builder::new().stack_size(STACK_BYTES);
            waiter.spawn_scoped(scope, run).map(drop)
        })
        .map_err(|error| Error::config(format!("cannot start a thread to wait on: {error}")))
    }

    /// Starts each task on its pool, and waits for them all. A rayon scope belongs to one pool, so the scopes nest, and
    /// every task has started before the first wait.
    fn spawn_all<'a>(&self, tasks: &mut dyn Iterator<Item = (PoolTask<'a>, MutexGuard<'a, ()>)>) {
        if let Some(((index, task), lock)) = tasks.next() {
            self.pools[index].in_place_scope(|scope| {
                scope.spawn(move |_| task(lock));
                self.spawn_all(tasks);
            });
        }
    }
}
