//! How messages get from one process to another.

use std::sync::{Arc, Once};

use super::mailbox::{Failure, Head, Mailbox, Message};
use crate::error::Error;
use crate::util::bytes::concat;

/// Carries messages to the other processes' mailboxes. Messages to one receiver arrive in the order in which they were
/// sent.
pub(super) trait Wire: Send + Sync {
    /// Sends `message` to the process of rank `to`. Sending never waits, whatever the receiver does.
    fn send(&self, to: usize, message: Message);

    /// Whether the wire connects operating-system processes rather than threads.
    fn joins_processes(&self) -> bool {
        false
    }

    /// Tells the wire that a thread is about to wait for a message, so that a wire which polls can wake up.
    fn expect(&self) {}

    /// Tells the wire that this process has sent its last message.
    fn close(&self) {}
}

/// One process's connection to its group: the mailbox in which it receives, and the wire on which it sends.
pub(super) struct Post {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) wire: Box<dyn Wire>,
    pub(super) left: Once,
}

impl Post {
    pub(super) fn tell_all(&self, head: &Head) {
        for to in (0..self.size).filter(|&to| to != self.rank) {
            self.wire.send(to, Message::from(head.clone()));
        }
    }

    /// Holds a roll call after a wait for the process `awaited` has timed out, and returns a failure that names the
    /// processes that do not answer.
    pub(super) fn roll_call(&self, awaited: Option<usize>) -> Failure {
        let answer = |suspect| self.tell_all(&Head::Waiting { suspect });
        self.mailbox.roll_call(awaited, answer)
    }

    /// Fails `call` in every process.
    pub(super) fn fail(&self, call: u64, error: &Error) {
        let failure = Failure::of(error, self.rank);
        if self.mailbox.fail(call, &failure) {
            self.tell_all(&Head::Failed { call, failure });
        }
    }

    /// Leaves the group. If another thread is already leaving, this waits for that thread, so that the process does not
    /// end halfway through.
    pub(super) fn leave(&self) {
        self.left.call_once(|| {
            self.mailbox.leave();
            self.tell_all(&Head::Left);
            self.wire.close();
        });
    }
}

/// The wire of a group whose members are threads of one process. A process that is alone uses it too.
pub(super) struct Threads {
    rank: usize,
    mailboxes: Arc<[Arc<Mailbox>]>,
}

impl Threads {
    pub(super) fn posts(size: usize) -> impl Iterator<Item = Post> {
        let mailbox = |rank| Arc::new(Mailbox::new(rank, size));
        let all: Arc<[_]> = (0..size).map(mailbox).collect();
        (0..size).map(move |rank| Post {
            rank,
            size,
            mailbox: all[rank].clone(),
            wire: Box::new(Self {
                rank,
                mailboxes: all.clone(),
            }),
            left: Once::new(),
        })
    }
}

impl Wire for Threads {
    fn send(&self, to: usize, mut message: Message) {
        // The bytes are copied so that the receiver gets memory of its own, as it would from a network.
        for piece in &mut message.pieces {
            *piece = concat(&[piece]);
        }
        self.mailboxes[to].deliver(self.rank, message);
    }
}
