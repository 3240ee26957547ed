//! How messages get from one process to another.

use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;

use super::mailbox::{Failure, Mailbox, Message};
use crate::device::transport::DEFAULT_TIMEOUT;
use crate::error::Error;
use crate::util::bytes::concat;

/// Carries messages to the other processes of a group. Messages to one receiver arrive in the order in which they were
/// sent.
pub(super) trait Wire: Send + Sync {
    /// Sends `message` to the process of rank `to`. Sending never waits, whatever the receiver does.
    fn send(&self, to: usize, message: Message);

    /// Hints that a thread is about to wait for a message, so that an implementation which polls can wake up.
    fn expect(&self) {}

    /// Shuts down after this process has sent its last message. `post` is the process's connection to its group.
    fn close(&self, _post: &Post) {}
}

/// One process's connection to its group: `mailbox` holds the messages that it has received, and `wire` sends messages.
pub(super) struct Post {
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) wire: Box<dyn Wire>,
    /// How long to wait for another process. It is the `with_timeout` of the model that was wrapped last.
    pub(super) timeout: Mutex<Duration>,
    left: Once,
}

impl Post {
    pub(super) fn new(mailbox: Arc<Mailbox>, wire: impl Wire + 'static) -> Arc<Self> {
        Arc::new(Self {
            mailbox,
            wire: Box::new(wire),
            timeout: Mutex::new(DEFAULT_TIMEOUT),
            left: Once::new(),
        })
    }

    pub(super) fn tell_all(&self, message: &Message) {
        for to in (0..self.mailbox.size).filter(|&to| to != self.mailbox.rank) {
            self.wire.send(to, message.clone());
        }
    }

    /// Fails the collective call with the sequence number `call` in every process.
    pub(super) fn fail(&self, call: u64, error: &Error) {
        let failure = Failure::of(error, self.mailbox.rank);
        if self.mailbox.fail(call, &failure) {
            self.tell_all(&Message::Failed { call, failure });
        }
    }

    /// Leaves the group. If another thread is already leaving, this waits for that thread, so that the process does not
    /// end halfway through.
    pub(super) fn leave(&self) {
        self.left.call_once(|| {
            self.mailbox.leave();
            self.tell_all(&Message::Left);
            self.wire.close(self);
        });
    }
}

/// Delivers messages in a group whose ranks are threads of one process, without MPI. A single process uses it too.
pub(super) struct Threads {
    rank: usize,
    mailboxes: Arc<[Arc<Mailbox>]>,
}

impl Threads {
    /// Returns the connections of a new group of `size` threads, by rank.
    pub(super) fn posts(size: usize) -> Vec<Arc<Post>> {
        let mailbox = |rank| Arc::new(Mailbox::new(rank, size));
        let all: Arc<[_]> = (0..size).map(mailbox).collect();
        let post = |rank: usize| {
            let mailboxes = all.clone();
            Post::new(all[rank].clone(), Self { rank, mailboxes })
        };
        (0..size).map(post).collect()
    }
}

impl Wire for Threads {
    fn send(&self, to: usize, mut message: Message) {
        // The bytes are copied so that the receiver gets memory of its own, as it would from a network.
        for piece in message.pieces() {
            *piece = concat(&[piece]);
        }
        self.mailboxes[to].deliver(self.rank, message);
    }
}
