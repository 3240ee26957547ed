//! The queue of a `Service`, which holds the waiting requests and chooses those that form the next batch.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use async_lock::{Semaphore, SemaphoreGuardArc};
use parking_lot::{Condvar, Mutex};

use super::lane::Origin;
use super::reply::Reply;
use crate::error::Error;
use crate::util::panics::catch;

/// The most waiting requests that are skipped, because they do not fit, while one batch is being filled.
const MOST_PASSED: usize = 256;

/// How many requests run unbatched after a batch's output could not be split, before batching is tried again.
const ALONE_AFTER_REFUSAL: usize = 1024;

pub(super) struct Request<I, O> {
    pub(super) input: Input<I>,
    pub(super) rows: usize,
    /// A hash of the input's types and non-batch dimensions. Requests with equal hashes can be joined into one batch.
    /// `None` if the request must run alone.
    pub(super) signature: Option<u64>,
    /// Whether the input contains a `Kept`, a value left on some replicas by an earlier run, such as a KV cache. The
    /// request can then run only on those replicas.
    pub(super) is_kept: bool,
    pub(super) origin: Origin,
    pub(super) reply: Reply<O>,
    pub(super) ticket: Weak<QueueTicket>,
}

/// A request's claim on room in the queue, held while it waits there. The client owns it, so a client that gives up
/// frees the room at once.
pub(super) type QueueTicket = Mutex<Option<SemaphoreGuardArc>>;

impl<I, O> Request<I, O> {
    fn set_claim(&self, claim: Option<SemaphoreGuardArc>) {
        if let Some(ticket) = self.ticket.upgrade() {
            *ticket.lock() = claim;
        }
    }
}

/// A request's input, which is `None` only while it is being dropped.
pub(super) struct Input<I>(pub(super) Option<I>);

impl<I: Clone> Input<I> {
    pub(super) fn copy(&self) -> I {
        self.0.clone().expect("only `drop` takes it")
    }
}

impl<I> Drop for Input<I> {
    fn drop(&mut self) {
        // A panic in the input's `Drop` is caught, so that it cannot end a thread that serves requests.
        let _ = catch(|| self.0 = None);
    }
}

pub(super) struct RequestQueue<I, O> {
    state: Mutex<QueueState<I, O>>,
    arrived: Condvar,
    pub(super) max_batch: usize,
    max_queue: usize,
    /// The room that is left in the queue. Each waiting request whose client still wants the answer holds one permit.
    room: Arc<Semaphore>,
    /// Whether an output's row count has ever differed from its input's. Requests are then never joined again, since a
    /// batch's output could have the right total by chance and be split wrongly.
    pub(super) has_other_rows: AtomicBool,
}

struct QueueState<I, O> {
    waiting: VecDeque<Request<I, O>>,
    idle_lanes: usize,
    to_run_alone: usize,
    is_closed: bool,
}

impl<I, O> RequestQueue<I, O> {
    pub(super) fn new(max_batch: usize, max_queue: usize) -> Self {
        let state = QueueState {
            waiting: VecDeque::new(),
            idle_lanes: 0,
            to_run_alone: 0,
            is_closed: false,
        };
        Self {
            state: Mutex::new(state),
            arrived: Condvar::new(),
            max_batch,
            max_queue,
            room: Arc::new(Semaphore::new(max_queue)),
            has_other_rows: AtomicBool::new(false),
        }
    }

    pub(super) fn push(&self, request: Request<I, O>) {
        let Some(claim) = self.room.try_acquire_arc() else {
            let limit = self.max_queue;
            return request.reply.send(Err(Error::Overloaded { limit }));
        };
        request.set_claim(Some(claim));
        let mut state = self.state.lock();
        // At twice the limit, at least half of the queued requests have been cancelled, so removing them takes
        // amortised constant time.
        if state.waiting.len() / 2 >= self.max_queue {
            state.waiting.retain(|request| request.reply.is_wanted());
        }
        state.waiting.push_back(request);
        drop(state);
        self.arrived.notify_one();
    }

    /// Waits for a request, and returns it with the waiting requests that can join its batch. Returns `None` once the
    /// queue is closed and empty.
    pub(super) fn next_batch(&self) -> Option<Vec<Request<I, O>>> {
        let mut state = self.state.lock();
        let first = loop {
            match state.waiting.pop_front() {
                Some(request) if request.reply.is_wanted() => break request,
                Some(_) => {}
                None if state.is_closed => return None,
                None => {
                    state.idle_lanes += 1;
                    self.arrived.wait(&mut state);
                    state.idle_lanes -= 1;
                }
            }
        };
        first.set_claim(None);
        if state.to_run_alone > 0 || self.has_other_rows.load(Relaxed) {
            state.to_run_alone = state.to_run_alone.saturating_sub(1);
            return Some(vec![first]);
        }
        // The batch takes only its share of the waiting requests, because idle serving threads (lanes) have been woken
        // to run the rest.
        let share = (state.waiting.len() + 1).div_ceil(state.idle_lanes + 1);
        let (signature, mut rows) = (first.signature, first.rows);
        let (mut batch, mut place) = (vec![first], 0);
        while signature.is_some()
            && batch.len() < share
            && rows < self.max_batch
            && place < MOST_PASSED
            && let Some(other) = state.waiting.get(place)
        {
            if other.signature == signature
                && rows + other.rows <= self.max_batch
                && other.reply.is_wanted()
            {
                rows += other.rows;
                other.set_claim(None);
                batch.extend(state.waiting.remove(place));
            } else {
                place += 1;
            }
        }
        Some(batch)
    }

    pub(super) fn pause_joining(&self) {
        self.state.lock().to_run_alone = ALONE_AFTER_REFUSAL;
    }

    pub(super) fn close(&self) {
        self.state.lock().is_closed = true;
        self.arrived.notify_all();
    }
}
