//! A one-shot channel for the result of a request or of a stream's batch. A thread or an async task can wait on it.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use crate::error::Error;
use crate::util::panics::catch;

struct ReplySlot<O> {
    /// The result, which is `None` before it is sent and after it is taken.
    answer: Option<Result<O, Error>>,
    waker: Option<Waker>,
    /// The request's claim on room in the bounded queue, held while it waits there. A client that drops its future
    /// drops the claim too, which frees the room at once.
    ticket: Option<QueueTicket>,
}

/// A request's claim on room in the queue. All tickets are clones of one `Arc`, whose count says how many are held.
pub(super) type QueueTicket = Arc<()>;

/// The receiving end of a reply channel: a future for the result. Dropping it cancels a request that has not begun.
pub(super) struct ReplyFuture<O>(Arc<Mutex<ReplySlot<O>>>);

/// The sending end of a one-shot channel, through which the thread that ran a request returns the result.
pub(super) struct Reply<O>(Weak<Mutex<ReplySlot<O>>>);

pub(super) fn channel<O>() -> (Reply<O>, ReplyFuture<O>) {
    let slot = Arc::new(Mutex::new(ReplySlot {
        answer: None,
        waker: None,
        ticket: None,
    }));
    (Reply(Arc::downgrade(&slot)), ReplyFuture(slot))
}

impl<O> Reply<O> {
    pub(super) fn is_wanted(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub(super) fn set_ticket(&self, ticket: Option<QueueTicket>) {
        if let Some(slot) = self.0.upgrade() {
            slot.lock().ticket = ticket;
        }
    }

    /// Sends `answer` and wakes the client. If the client has gone, the answer is dropped here, and a panic in its
    /// `Drop` is caught so that it cannot end the serving thread.
    pub(super) fn send(&self, answer: Result<O, Error>) {
        let _ = catch(|| {
            let Some(slot) = self.0.upgrade() else { return };
            slot.lock().answer = Some(answer);
            let waker = slot.lock().waker.take();
            waker.into_iter().for_each(Waker::wake);
        });
    }
}

impl<O> ReplyFuture<O> {
    pub(super) fn is_ready(&self) -> bool {
        self.0.lock().answer.is_some()
    }
}

impl<O> Future for ReplyFuture<O> {
    type Output = Result<O, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut slot = self.0.lock();
        slot.waker = Some(context.waker().clone());
        slot.answer.take().map_or(Poll::Pending, Poll::Ready)
    }
}
