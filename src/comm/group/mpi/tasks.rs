//! Running many transfers at once on MPI's one thread.
//!
//! The crate `mpi` lends a buffer to a request only inside a closure, which must not return before the request has
//! ended. So each transfer is a coroutine, which can pause inside that closure. A transfer that a frozen process has
//! stalled then holds up no other, and its buffers are free as soon as it ends.

use std::collections::{BTreeMap, VecDeque};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

/// The handle through which the coroutine of an MPI send or receive pauses until the next poll.
pub(super) type Pauser = Yielder<(), ()>;

type Task = Box<dyn FnOnce(&Pauser)>;

/// A queue of MPI sends or receives for each peer, which run as coroutines. Those of one queue run one after another,
/// and the queues take turns in the order of their keys.
#[derive(Default)]
pub(super) struct Tasks {
    queues: BTreeMap<usize, PeerQueue>,
    spare_stacks: Vec<DefaultStack>,
}

#[derive(Default)]
struct PeerQueue {
    paused: Option<Coroutine<(), (), ()>>,
    waiting: VecDeque<Task>,
}

impl Tasks {
    pub(super) fn push(&mut self, peer: usize, task: impl FnOnce(&Pauser) + 'static) {
        let queue = self.queues.entry(peer).or_default();
        queue.waiting.push_back(Box::new(task));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Runs each peer's queue of transfers until one has to wait or none is left. Returns whether any has ended.
    pub(super) fn advance(&mut self) -> bool {
        let (stacks, mut has_ended) = (&mut self.spare_stacks, false);
        self.queues.retain(|_, queue| {
            while let Some(mut running) = queue.next(stacks) {
                if running.resume(()) == CoroutineResult::Yield(()) {
                    queue.paused = Some(running);
                    return true;
                }
                stacks.push(running.into_stack());
                has_ended = true;
            }
            false
        });
        has_ended
    }
}

impl PeerQueue {
    fn next(&mut self, stacks: &mut Vec<DefaultStack>) -> Option<Coroutine<(), (), ()>> {
        self.paused.take().or_else(|| {
            let task = self.waiting.pop_front()?;
            let stack = stacks.pop().unwrap_or_default();
            Some(Coroutine::with_stack(stack, |pause, ()| task(pause)))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_task_that_pauses_holds_up_its_own_queue_and_no_other() {
        let (mut tasks, (tell, ended)) = (Tasks::default(), mpsc::channel());
        for (peer, name, pauses) in [(0, "slow", 2), (0, "behind it", 0), (1, "beside it", 0)] {
            let tell = tell.clone();
            tasks.push(peer, move |pause| {
                (0..pauses).for_each(|_| pause.suspend(()));
                tell.send(name).unwrap();
            });
        }
        assert!(tasks.advance() && !tasks.advance());
        assert_eq!(Vec::from_iter(ended.try_iter()), ["beside it"]);
        assert!(tasks.advance() && tasks.is_empty());
        assert_eq!(Vec::from_iter(ended.try_iter()), ["slow", "behind it"]);
    }
}
