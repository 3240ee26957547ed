//! The messages that have reached a process, sorted by collective call, and waiting for them.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use burn::tensor::Bytes;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::roster::Roster;
use crate::error::{Error, FaultKind};

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Message {
    /// Data for the collective call with the sequence number `call`. `lane` selects a queue, as an MPI tag does.
    Data { call: u64, lane: Lane, data: Data },
    /// The collective call `call` has failed in the sender, which will send no more messages in it.
    Failed { call: u64, failure: Failure },
    /// The sender is alive, and only waiting. Processes send this after a timeout, to find out which of them hangs.
    /// `suspect` is the rank that the timed-out wait was for, or `None` if that wait was in NCCL.
    Waiting { suspect: Option<usize> },
    /// The sender has left the group, and will take part in no more calls.
    Left,
    /// The sender has left the group, and asks whether the receiver is still alive. The receiver's MPI thread answers,
    /// however busy its program is.
    Ping,
    /// The answer to a `Ping`.
    Pong,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Data {
    pub(super) topic: String,
    pub(super) pieces: Vec<Bytes>,
}

impl Message {
    /// Returns the byte buffers that the message carries.
    pub(super) fn pieces(&mut self) -> &mut [Bytes] {
        match self {
            Self::Data { data, .. } => &mut data.pieces,
            _ => &mut [],
        }
    }
}

/// An independent sequence of messages within a collective call, like an MPI tag. Each has its own queues, so that
/// several threads of a process can communicate in one call.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Lane {
    /// The messages of the collectives that the program's own thread runs, in the same order in every process.
    Ordered,
    /// The messages by which each process requests collectives, so that all can agree on an order; see `order.rs`.
    Requests,
    /// The messages that all-gather sharded weights and reduce-scatter their gradients.
    Shards,
}

/// An [`Error::Group`] in a form that can be sent to other processes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Failure {
    rank: Option<usize>,
    kind: Option<FaultKind>,
    message: String,
}

impl Failure {
    /// Converts `error`, which the process of rank `own` has met. That rank is blamed unless `error` is already a group
    /// error.
    pub(super) fn of(error: &Error, own: usize) -> Self {
        let (rank, kind, message) = match error {
            Error::Group {
                rank,
                kind,
                message,
            } => (*rank, *kind, message.clone()),
            Error::Device { kind, .. } => (Some(own), Some(*kind), error.to_string()),
            _ => (Some(own), None, error.to_string()),
        };
        Self {
            rank,
            kind,
            message,
        }
    }

    pub(super) fn into_error(self) -> Error {
        Error::Group {
            rank: self.rank,
            kind: self.kind,
            message: self.message,
        }
    }

    fn left(rank: usize) -> Self {
        let message = "it has left the group, by returning early or by a panic; see its own message, and \
                       have every process make the same number of collective calls";
        Self::lost(Some(rank), message)
    }

    pub(super) fn lost(rank: Option<usize>, message: &str) -> Self {
        Self {
            rank,
            kind: Some(FaultKind::Lost),
            message: message.to_owned(),
        }
    }
}

/// The key of a queue of received messages: their collective call's sequence number, their tag and their sender's rank.
type Queue = (u64, Lane, usize);

pub(super) struct Mailbox {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) state: Mutex<MailState>,
    pub(super) changed: Condvar,
}

#[derive(Default)]
pub(super) struct MailState {
    /// The messages that have arrived from other processes, and that no thread has read yet.
    queues: HashMap<Queue, VecDeque<Data>>,
    /// The message queues on which threads are blocked in `take`. Data for any other queue wakes no thread.
    awaited: Vec<Queue>,
    /// The failures that other processes have reported, by the collective call's sequence number and the sender's rank.
    /// A failure takes the place of all later data from its sender in that call.
    told: HashMap<(u64, usize), Failure>,
    /// The collective calls under way, by sequence number, each with the first failure that this process has met in it.
    open: HashMap<u64, Option<Failure>>,
    next_call: u64,
    /// The sequence number of the collective call that the program is in, as opposed to one in the background.
    pub(super) current: Option<u64>,
    pub(super) roster: Roster,
}

impl Mailbox {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        let mut state = MailState::default();
        state.roster.present.extend(0..size);
        Self {
            rank,
            size,
            state: Mutex::new(state),
            changed: Condvar::new(),
        }
    }

    pub(super) fn deliver(&self, from: usize, message: Message) {
        let state = &mut *self.state.lock();
        match message {
            Message::Data { call, .. } | Message::Failed { call, .. }
                if state.is_stale(call, from) => {}
            Message::Data { call, lane, data } => {
                let queue = (call, lane, from);
                state.queues.entry(queue).or_default().push_back(data);
                // No thread is woken unless it waits for this queue. In a large group, most messages arrive while their
                // reader waits for another sender.
                if !state.awaited.contains(&queue) {
                    return;
                }
            }
            Message::Failed { call, failure } => _ = state.told.insert((call, from), failure),
            Message::Waiting { suspect } => _ = state.roster.answer(from, suspect),
            Message::Left => {
                state.roster.present.remove(&from);
                state.roster.pinged.remove(&from);
                state.roster.first_to_leave.get_or_insert(from);
            }
            Message::Pong => _ = state.roster.pinged.remove(&from),
            Message::Ping => {}
        }
        self.changed.notify_all();
    }

    /// Registers the start of the program's next collective call, and returns its sequence number.
    pub(super) fn begin(&self) -> Result<u64, Error> {
        let mut state = self.state.lock();
        if let Some(failure) = &state.roster.broken {
            return Err(failure.clone().into_error());
        }
        if !state.roster.present.contains(&self.rank) {
            return Err(Error::config(
                "this group has ended; make collective calls inside the closure of `ProcessGroup::threads`",
            ));
        }
        if state.current.is_some() {
            return Err(Error::config(
                "a collective call was made while another was under way, and the other processes could \
                 not tell their order; make them from one thread, and inside a closure use the \
                 function `all_reduce`",
            ));
        }
        state.current = Some(state.next_call);
        Ok(state.open_next())
    }

    /// Ends the collective call with the number `call`, drops its unread messages, and returns the first failure that
    /// this process has met in it.
    pub(super) fn end(&self, call: u64) -> Option<Failure> {
        let mut state = self.state.lock();
        state.current.take_if(|current| *current == call);
        self.changed.notify_all();
        state.queues.retain(|(of, ..), _| *of != call);
        state.told.retain(|(of, _), _| *of != call);
        state.open.remove(&call).flatten()
    }

    /// Records `failure` for the collective call with the number `call`, which ends this process's waits in it. Returns
    /// `false` if the call had already failed or ended.
    pub(super) fn fail(&self, call: u64, failure: &Failure) -> bool {
        let mut state = self.state.lock();
        let first = state.open.get_mut(&call).filter(|first| first.is_none());
        self.changed.notify_all();
        first.map(|first| *first = Some(failure.clone())).is_some()
    }

    /// Waits for the next message in `queue`, or for the failure that keeps it from coming. Returns `None` if the
    /// timeout passes, here or in any other process.
    pub(super) fn take(&self, queue: Queue, timeout: Duration) -> Option<Result<Data, Failure>> {
        let mut found = None;
        let is_pending = |state: &mut MailState| {
            found = state.take(queue);
            found.is_none() && !state.roster.has_roll_call()
        };
        let mut state = self.state.lock();
        state.awaited.push(queue);
        self.changed.wait_while_for(&mut state, is_pending, timeout);
        let own = state.awaited.iter().position(|other| *other == queue);
        state.awaited.swap_remove(own.expect("it was added"));
        found
    }

    /// Returns why the collective call with the number `call` cannot go on: it has failed or ended, or a process has
    /// left.
    #[cfg(feature = "cuda")]
    pub(super) fn failure(&self, call: u64) -> Option<Failure> {
        let state = self.state.lock();
        let Some(own) = state.open.get(&call) else {
            return Some(Failure::lost(Some(self.rank), "its call has ended"));
        };
        let told = state.told.iter().find(|((of, _), _)| *of == call);
        let known = own.as_ref().or(told.map(|(_, failure)| failure)).cloned();
        known.or(state.roster.first_to_leave.map(Failure::left))
    }

    /// Waits up to `patience` for this process's collective calls to end, and returns whether they all have.
    pub(super) fn is_idle_within(&self, patience: Duration) -> bool {
        let mut state = self.state.lock();
        (self.changed).wait_while_for(&mut state, |state| !state.open.is_empty(), patience);
        state.open.is_empty()
    }

    /// Waits for this process's collective calls to end, and then marks the process as having left the group.
    pub(super) fn leave(&self) {
        let mut state = self.state.lock();
        self.changed
            .wait_while(&mut state, |state| !state.open.is_empty());
        state.roster.present.remove(&self.rank);
    }
}

impl MailState {
    /// Registers a new collective call, and returns its sequence number. It counts as a background call unless the
    /// caller stores that number in `current`.
    pub(super) fn open_next(&mut self) -> u64 {
        self.open.insert(self.next_call, None);
        self.next_call += 1;
        self.next_call - 1
    }

    /// Whether a message from the rank `from` is to be dropped, because its collective call has ended in this process,
    /// or the sender has already reported a failure in that call.
    fn is_stale(&self, call: u64, from: usize) -> bool {
        let has_ended = call < self.next_call && !self.open.contains_key(&call);
        has_ended || self.told.contains_key(&(call, from))
    }

    fn take(&mut self, queue @ (call, _, from): Queue) -> Option<Result<Data, Failure>> {
        if let Some(Some(own)) = self.open.get(&call) {
            return Some(Err(own.clone()));
        }
        if self.roster.has_roll_call() {
            return None;
        }
        if let Some(data) = self.queues.get_mut(&queue).and_then(VecDeque::pop_front) {
            return Some(Ok(data));
        }
        let left = || (!self.roster.present.contains(&from)).then(|| Failure::left(from));
        self.told.get(&(call, from)).cloned().or_else(left).map(Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_follows_its_senders_earlier_data_and_replaces_the_later_in_every_lane() {
        let mailbox = Mailbox::new(0, 2);
        let call = mailbox.begin().unwrap();
        let data = |topic: &str| {
            let (lane, topic, pieces) = (Lane::Ordered, topic.to_owned(), Vec::new());
            let data = Data { topic, pieces };
            Message::Data { call, lane, data }
        };
        let failure = Failure::lost(Some(1), "failed");
        for message in [
            data("early"),
            Message::Failed { call, failure },
            data("late"),
        ] {
            mailbox.deliver(1, message);
        }
        let next = |lane| match mailbox.take((call, lane, 1), Duration::ZERO).unwrap() {
            Ok(data) => data.topic,
            Err(failure) => failure.message,
        };
        let lanes = [Lane::Shards, Lane::Ordered, Lane::Ordered];
        assert_eq!(lanes.map(next), ["failed", "early", "failed"]);
    }
}
