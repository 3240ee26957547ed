//! Giving each worker one job at a time.
//!
//! The replicas of a call may wait for each other, as in a `SyncBatchNorm`. If two such calls each got
//! one of two workers, neither could end. So a call starts only once it has all its workers, and gives
//! each back as its job there ends. It may overtake an earlier call only if they have no worker in
//! common, so small calls cannot starve a large one.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::mpsc::{SyncSender, sync_channel};

use super::lock;

pub(super) struct Queue(Mutex<State>);

struct State {
    /// The jobs that each worker has been given and has not ended.
    jobs: Vec<usize>,
    waiting: VecDeque<(Vec<usize>, SyncSender<()>)>,
}

impl State {
    fn serve(&mut self) {
        if self.waiting.is_empty() {
            return;
        }
        let mut is_taken = Vec::from_iter(self.jobs.iter().map(|&jobs| jobs > 0));
        self.waiting.retain(|(workers, caller)| {
            let must_wait = workers.iter().any(|&worker| is_taken[worker]);
            workers.iter().for_each(|&worker| is_taken[worker] = true);
            if !must_wait {
                workers.iter().for_each(|&worker| self.jobs[worker] += 1);
                caller.send(()).expect("a caller waits for its turn");
            }
            must_wait
        });
    }
}

impl Queue {
    pub(super) fn new(workers: usize) -> Self {
        Self(Mutex::new(State {
            jobs: vec![0; workers],
            waiting: VecDeque::new(),
        }))
    }

    /// Waits until the caller has all of `workers`. It must give each one back.
    pub(super) fn take(&self, workers: Vec<usize>) {
        let (caller, turn) = sync_channel(1);
        let mut state = lock(&self.0);
        state.waiting.push_back((workers, caller));
        state.serve();
        drop(state);
        turn.recv().expect("every call gets its turn");
    }

    /// Says whether the next call has got the worker.
    pub(super) fn give_back(&self, worker: usize) -> bool {
        let mut state = lock(&self.0);
        state.jobs[worker] -= 1;
        state.serve();
        state.jobs[worker] > 0
    }
}
