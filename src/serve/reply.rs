//! The channel on which the result of a request, or of a stream's batch, returns. A thread or an async task can wait on
//! it.

use oneshot::{Receiver, Sender};

use crate::error::Error;
use crate::util::panics::catch;

/// The end on which the client waits for its result. Dropping it cancels work that has not begun.
pub(super) type ReplyReceiver<O> = Receiver<Result<O, Error>>;

/// The end through which the thread that has run the work returns the result. It holds no lock while it wakes the
/// client, since an executor may poll or drop the client's future at that moment.
pub(super) struct Reply<O>(Sender<Result<O, Error>>);

impl<O> Reply<O> {
    pub(super) fn channel() -> (Self, ReplyReceiver<O>) {
        let (sender, receiver) = oneshot::channel();
        (Self(sender), receiver)
    }

    pub(super) fn is_wanted(&self) -> bool {
        !self.0.is_closed()
    }

    /// Sends `answer` and wakes the client. If the client has gone, the answer is dropped here, and a panic in its
    /// `Drop` is caught so that it cannot end the serving thread.
    pub(super) fn send(self, answer: Result<O, Error>) {
        let _ = catch(move || self.0.send(answer).is_ok());
    }
}
