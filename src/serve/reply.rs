//! A one-shot channel for the result of a request or of a stream's batch. A thread or an async task can wait on it.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use crate::error::Error;
use crate::util::panics::catch;

/// The result in a reply channel: `None` before it is sent, and after it is taken.
type ReplyValue<O> = Option<Result<O, Error>>;

struct ReplySlot<O> {
    state: Mutex<(ReplyValue<O>, Option<Waker>)>,
    /// The request's ticket, held while it waits in the queue. A client that drops its future drops the ticket too,
    /// which frees room in the queue at once.
    ticket: Mutex<Option<QueueTicket>>,
}

/// A request's claim on room in the queue. All tickets are clones of one `Arc`, whose count says how many are held.
pub(super) type QueueTicket = Arc<()>;

/// The receiving end of a reply channel: a future for the result. Dropping it cancels a request that has not begun.
pub(super) struct ReplyFuture<O>(Arc<ReplySlot<O>>);

/// The sending end of a reply channel, through which a lane returns the result.
pub(super) struct Reply<O>(Weak<ReplySlot<O>>);

pub(super) fn channel<O>() -> (Reply<O>, ReplyFuture<O>) {
    let slot = Arc::new(ReplySlot {
        state: Mutex::new((None, None)),
        ticket: Mutex::new(None),
    });
    (Reply(Arc::downgrade(&slot)), ReplyFuture(slot))
}

impl<O> Reply<O> {
    pub(super) fn is_wanted(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub(super) fn set_ticket(&self, ticket: Option<QueueTicket>) {
        if let Some(slot) = self.0.upgrade() {
            *slot.ticket.lock() = ticket;
        }
    }

    /// Sends `answer` and wakes the client. If the client has gone, the answer is dropped here, and a panic in its
    /// `Drop` is caught so that it cannot end the lane's thread.
    pub(super) fn send(self, answer: Result<O, Error>) {
        let _ = catch(|| {
            let Some(slot) = self.0.upgrade() else { return };
            let (_, waker) = std::mem::replace(&mut *slot.state.lock(), (Some(answer), None));
            waker.into_iter().for_each(Waker::wake);
        });
    }
}

impl<O> ReplyFuture<O> {
    pub(super) fn is_ready(&self) -> bool {
        self.0.state.lock().0.is_some()
    }
}

impl<O> Future for ReplyFuture<O> {
    type Output = Result<O, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.0.state.lock();
        state.1 = Some(context.waker().clone());
        state.0.take().map_or(Poll::Pending, Poll::Ready)
    }
}
