//! Handing jobs to workers and waiting for them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use rayon::ThreadPool;

use super::group::Stranded;
use super::workers::{STACK_BYTES, Workers, refuse_nested_call};
use crate::error::{Error, panic_message};
use crate::lock::lock;
use crate::transfer::flush;

type Task<'a> = (&'a ThreadPool, Box<dyn FnOnce() + Send + 'a>);

/// Each job adds a few frames to the stack of the thread that waits.
const JOBS_ON_CALLERS_STACK: usize = 32;

impl Workers {
    /// Runs each job on the worker whose index it carries, and waits for them all.
    /// The failure reported is that of the first job.
    pub(crate) fn run<J: Send, R: Send>(
        &self,
        jobs: Vec<(usize, J)>,
        work: impl Fn(usize, J) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        refuse_nested_call()?;
        let hand_over = |index: usize| flush(&self.devices()[index], self.classes[index]);
        jobs.iter().try_for_each(|(index, _)| hand_over(*index))?;
        let work = |index, job| work(index, job).and_then(|done| hand_over(index).map(|()| done));
        let mut outcomes: Vec<_> = jobs.iter().map(|(index, _)| (*index, None)).collect();
        let work = &work;
        let tasks = jobs.into_iter().zip(&mut outcomes);
        let tasks = tasks.map(|((index, job), (_, outcome))| -> Task<'_> {
            let task = move || {
                #[cfg(feature = "tracing")]
                let _span = tracing::debug_span!("replica", index).entered();
                *outcome = Some(catch_unwind(AssertUnwindSafe(|| work(index, job))));
            };
            (&self.pools[index], Box::new(task))
        });
        self.run_tasks(tasks.collect())?;

        let mut results = Vec::new();
        let mut stranded = None;
        for (index, outcome) in outcomes {
            let panicked = |message| Error::Replica {
                index,
                device: Box::new(self.devices()[index].clone()),
                message,
            };
            match outcome.expect("every task has run") {
                Ok(result) => results.push(result?),
                // A replica that others left waiting is the symptom; go on to look for the cause.
                Err(payload) => match payload.downcast::<Stranded>() {
                    Ok(symptom) => stranded = stranded.or(Some(panicked(symptom.0))),
                    Err(payload) => return Err(panicked(panic_message(payload.as_ref()))),
                },
            }
        }
        stranded.map_or(Ok(results), Err)
    }

    fn run_tasks(&self, tasks: Vec<Task<'_>>) -> Result<(), Error> {
        // A rayon thread that waits in a scope takes on other jobs of its pool, which may call
        // here again until its stack overflows. A plain thread just waits.
        let wait_here =
            rayon::current_thread_index().is_none() && tasks.len() <= JOBS_ON_CALLERS_STACK;
        let run = || {
            let _turn = lock(&self.turn);
            spawn_all(&mut tasks.into_iter());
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
}

/// A scope belongs to one pool, so the scopes nest: every job has started before the first wait.
fn spawn_all(tasks: &mut std::vec::IntoIter<Task<'_>>) {
    if let Some((pool, task)) = tasks.next() {
        pool.in_place_scope(|scope| {
            scope.spawn(|_| task());
            spawn_all(tasks);
        });
    }
}
