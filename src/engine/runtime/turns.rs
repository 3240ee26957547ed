//! Letting one replica run at a time, in a fixed order.
//!
//! A back end has one random generator for the whole process, and burn's layers cannot be given
//! another. Replicas that run at once therefore draw from it in an order that depends on timing.
//! Here they stand in a queue: the first runs until its closure ends or it waits for the others, and
//! then goes to the back.

use std::collections::VecDeque;

use parking_lot::{Condvar, Mutex};

#[derive(Debug)]
pub(super) struct Turns {
    queue: Mutex<VecDeque<usize>>,
    /// A condition variable for each replica, so that letting the next replica run wakes only one thread.
    bells: Vec<Condvar>,
}

impl Turns {
    pub(super) fn new(members: usize) -> Self {
        Self {
            queue: Mutex::new((0..members).collect()),
            bells: (0..members).map(|_| Condvar::new()).collect(),
        }
    }

    pub(super) fn wait(&self, index: usize) {
        let is_waiting = |queue: &mut VecDeque<usize>| queue.front() != Some(&index);
        self.bells[index].wait_while(&mut self.queue.lock(), is_waiting);
    }

    /// Lets the next replica in the queue run. Replica `index` goes to the back, or leaves the queue if `is_last`.
    pub(super) fn end(&self, index: usize, is_last: bool) {
        let mut queue = self.queue.lock();
        queue.retain(|&member| member != index);
        if !is_last {
            queue.push_back(index);
        }
        if let Some(&next) = queue.front() {
            self.bells[next].notify_one();
        }
    }
}
