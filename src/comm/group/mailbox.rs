//! The messages that have reached a process, and what they say of its peers.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use burn::tensor::Bytes;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use crate::device::transport::DEFAULT_TIMEOUT;
use crate::error::{Error, FaultKind};

pub(super) struct Message {
    pub(super) head: Head,
    pub(super) pieces: Vec<Bytes>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Head {
    Data {
        call: u64,
        lane: Lane,
        topic: String,
    },
    /// The collective call `call` has failed in the sender, which will send no more messages in it.
    Failed {
        call: u64,
        failure: Failure,
    },
    /// The sender's answer to a roll call: it is alive, and only waiting. `suspect` is the rank whose silence began the
    /// roll call, or `None` if a wait in NCCL began it.
    Waiting {
        suspect: Option<usize>,
    },
    /// The sender has left the group, and will take part in no more calls.
    Left,
    /// The sender has left the group, and asks whether the receiver is still alive. The receiver's MPI thread answers
    /// with `Pong`, however busy its program is.
    Ping,
    Pong,
}

/// An independent sequence of messages within a collective call. Each lane has its own queues, so that several threads
/// of a process can take part in one call.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Lane {
    /// The exchanges that the program's own thread makes, in the same order in every process.
    Ordered,
    /// Announcements of the collectives that each process asks for; see `order.rs`.
    Wishes,
    /// Sharded weights and their gradients.
    Shards,
}

impl From<Head> for Message {
    fn from(head: Head) -> Self {
        let pieces = Vec::new();
        Self { head, pieces }
    }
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
        Self::lost(rank, message.to_owned())
    }

    fn lost(rank: usize, message: String) -> Self {
        Self {
            rank: Some(rank),
            kind: Some(FaultKind::Lost),
            message,
        }
    }
}

/// The topic and the byte buffers of a received message, or the failure that keeps the message from coming.
type Taken = Result<(String, Vec<Bytes>), Failure>;

pub(super) struct Mailbox {
    rank: usize,
    /// The timeout of the model that was wrapped last.
    pub(super) timeout: Mutex<Duration>,
    state: Mutex<MailState>,
    changed: Condvar,
}

#[derive(Default)]
struct MailState {
    /// The messages that have arrived and not been taken, by call number, lane and sender's rank.
    queues: HashMap<(u64, Lane, usize), VecDeque<Message>>,
    /// The queues that threads are waiting on in `take`.
    awaited: Vec<(u64, Lane, usize)>,
    /// The calls that are under way, each with the first failure that this process has met in it.
    open: HashMap<u64, Option<Failure>>,
    next_call: u64,
    /// The number of the call that the program is making, as opposed to a call that runs in the background.
    current: Option<u64>,
    /// The ranks of the processes that have not left the group.
    present: BTreeSet<usize>,
    first_to_leave: Option<usize>,
    /// The processes that owe an answer to a ping.
    pinged: BTreeSet<usize>,
    /// The roll call, if one has begun: the rank whose silence began it, and the ranks that have answered.
    roll_call: Option<(Option<usize>, BTreeSet<usize>)>,
    /// The failure that a roll call has ended with, after which the group can make no further call.
    broken: Option<Failure>,
}

/// How long processes have to answer a roll call, which follows a timeout, before they count as lost.
const ROLL_CALL: Duration = Duration::from_secs(2);

const STALLED: &str = "all processes answer, but NCCL did not finish within the timeout; start the job again from its \
    last checkpoint, with NCCL_DEBUG=INFO to see which link stalls, or with BURN_DATA_PARALLEL_NO_NCCL=1";

impl Mailbox {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        let state = MailState {
            present: (0..size).collect(),
            ..MailState::default()
        };
        Self {
            rank,
            timeout: Mutex::new(DEFAULT_TIMEOUT),
            state: Mutex::new(state),
            changed: Condvar::new(),
        }
    }

    pub(super) fn deliver(&self, from: usize, message: Message) {
        let state = &mut *self.state.lock();
        match message.head {
            Head::Data { call, lane, .. } => {
                state.push((call, lane, from), message);
                // No thread is woken unless it waits for this queue. In a large group, most messages arrive while their
                // reader waits for another sender.
                if !state.awaited.contains(&(call, lane, from)) {
                    return;
                }
            }
            Head::Failed { call, .. } => {
                for lane in [Lane::Ordered, Lane::Wishes, Lane::Shards] {
                    state.push((call, lane, from), message.head.clone().into());
                }
            }
            Head::Waiting { suspect } => _ = state.answer(from, suspect),
            Head::Left => {
                state.present.remove(&from);
                state.pinged.remove(&from);
                state.first_to_leave.get_or_insert(from);
            }
            Head::Pong => drop(state.pinged.remove(&from)),
            Head::Ping => {}
        }
        self.changed.notify_all();
    }

    /// Opens the program's next collective call, and returns its number.
    pub(super) fn begin(&self) -> Result<u64, Error> {
        let mut state = self.state.lock();
        if let Some(failure) = &state.broken {
            return Err(failure.clone().into_error());
        }
        if !state.present.contains(&self.rank) {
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

    /// Returns the number of the collective call that the program is making, if any.
    #[cfg(feature = "train")]
    pub(super) fn current(&self) -> Option<u64> {
        self.state.lock().current
    }

    /// Opens a collective call that runs in the background, beside the program's calls, and returns its number.
    pub(super) fn begin_aside(&self) -> u64 {
        self.state.lock().open_next()
    }

    /// Closes `call`, drops its unread messages, and returns the first failure that this process has met in it.
    pub(super) fn end(&self, call: u64) -> Option<Failure> {
        let mut state = self.state.lock();
        state.current.take_if(|current| *current == call);
        self.changed.notify_all();
        state.queues.retain(|(of, ..), _| *of != call);
        state.open.remove(&call).flatten()
    }

    /// Records `failure` for `call`, which ends this process's waits in that call. Returns `false` if the call had
    /// already failed or ended.
    pub(super) fn fail(&self, call: u64, failure: &Failure) -> bool {
        let mut state = self.state.lock();
        let first = state.open.get_mut(&call).filter(|first| first.is_none());
        self.changed.notify_all();
        first.map(|first| *first = Some(failure.clone())).is_some()
    }

    /// Waits for the next message that the process `from` has sent in `call` and `lane`. Returns `None` if the timeout
    /// passes, or if a timeout in any process has begun a roll call.
    pub(super) fn take(
        &self,
        call: u64,
        lane: Lane,
        from: usize,
        timeout: Duration,
    ) -> Option<Taken> {
        let mut found = None;
        let is_pending = |state: &mut MailState| {
            found = state.take(call, lane, from);
            found.is_none() && state.roll_call.is_none()
        };
        let (mut state, queue) = (self.state.lock(), (call, lane, from));
        state.awaited.push(queue);
        self.changed.wait_while_for(&mut state, is_pending, timeout);
        let own = state.awaited.iter().position(|other| *other == queue);
        state.awaited.swap_remove(own.expect("it was added"));
        found
    }

    /// Returns the failure that keeps `call` from going on, if one is known, without removing any message from the
    /// queues.
    #[cfg(feature = "cuda")]
    pub(super) fn failure(&self, call: u64) -> Option<Failure> {
        let state = self.state.lock();
        let Some(own) = state.open.get(&call) else {
            return Some(Failure::lost(self.rank, "its call has ended".to_owned()));
        };
        let queues = state.queues.iter().filter(|((of, ..), _)| *of == call);
        let told = queues
            .flat_map(|(_, queue)| queue)
            .find_map(|message| match &message.head {
                Head::Failed { failure, .. } => Some(failure.clone()),
                _ => None,
            });
        own.clone()
            .or(told)
            .or(state.first_to_leave.map(Failure::left))
    }

    #[cfg(feature = "cuda")]
    pub(super) fn has_roll_call(&self) -> bool {
        self.state.lock().roll_call.is_some()
    }

    /// Answers a roll call through `answer`, waits for the other processes' answers, and returns a failure that names
    /// the silent processes. If no roll call is under way, one begins, with `awaited` as its suspect.
    pub(super) fn roll_call(
        &self,
        awaited: Option<usize>,
        answer: impl FnOnce(Option<usize>),
    ) -> Failure {
        let suspect = self.state.lock().answer(self.rank, awaited);
        answer(suspect);
        let mut state = self.state.lock();
        let is_open = |state: &mut MailState| state.broken.is_none() && !state.silent().is_empty();
        self.changed.wait_while_for(&mut state, is_open, ROLL_CALL);
        let silent = state.silent();
        let others = match silent.get(1..) {
            None | Some([]) => String::new(),
            Some(others) => format!(", nor did the ranks {others:?}"),
        };
        let message = format!(
            "it did not answer within the timeout{others}; start the job again from its last \
             checkpoint, with a longer `with_timeout` if the process was only busy"
        );
        let failure = match silent.first().copied().or(suspect) {
            Some(rank) => Failure::lost(rank, message),
            None => Failure {
                rank: None,
                kind: Some(FaultKind::Lost),
                message: STALLED.to_owned(),
            },
        };
        state.broken.get_or_insert(failure).clone()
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
        state.present.remove(&self.rank);
    }

    /// Waits until all processes have left the group or stopped answering, and returns the ranks that have stopped
    /// answering.
    ///
    /// A process may go on by itself for any time after its last collective call. So each time that the timeout passes,
    /// `ping` asks the remaining processes whether they are alive.
    #[cfg(feature = "mpi")]
    pub(super) fn wait_for_all_to_leave(&self, ping: impl Fn(usize)) -> Vec<usize> {
        let (state, changed) = (&mut self.state.lock(), &self.changed);
        let waits = |state: &mut MailState| !state.present.is_empty() && state.roll_call.is_none();
        while changed
            .wait_while_for(state, waits, *self.timeout.lock())
            .timed_out()
        {
            state.pinged = state.present.clone();
            state.pinged.iter().copied().for_each(&ping);
            let patience = ROLL_CALL.max(*self.timeout.lock() / 10);
            if changed
                .wait_while_for(state, |state| !state.pinged.is_empty(), patience)
                .timed_out()
            {
                return Vec::from_iter(state.pinged.clone());
            }
        }
        changed.wait_while_for(state, |state| !state.present.is_empty(), ROLL_CALL);
        let has_answerers = |state: &mut MailState| state.present.len() > state.silent().len();
        changed.wait_while_for(state, has_answerers, ROLL_CALL.max(*self.timeout.lock()));
        Vec::from_iter(state.present.clone())
    }
}

impl MailState {
    fn open_next(&mut self) -> u64 {
        self.open.insert(self.next_call, None);
        self.next_call += 1;
        self.next_call - 1
    }

    fn push(&mut self, queue: (u64, Lane, usize), message: Message) {
        if queue.0 >= self.next_call || self.open.contains_key(&queue.0) {
            self.queues.entry(queue).or_default().push_back(message);
        }
    }

    fn pop(&mut self, queue: (u64, Lane, usize)) -> Option<Message> {
        self.queues.get_mut(&queue)?.pop_front()
    }

    fn take(&mut self, call: u64, lane: Lane, from: usize) -> Option<Taken> {
        if let Some(Some(own)) = self.open.get(&call) {
            return Some(Err(own.clone()));
        }
        if self.roll_call.is_some() {
            return None;
        }
        let next = self.pop((call, lane, from));
        let failure = match next.map(|message| (message.head, message.pieces)) {
            Some((Head::Data { topic, .. }, pieces)) => return Some(Ok((topic, pieces))),
            Some((Head::Failed { failure, .. }, _)) => failure,
            _ if self.present.contains(&from) => return None,
            _ => Failure::left(from),
        };
        Some(Err(failure))
    }

    /// Records that the process `rank` has answered the roll call, which begins with `suspect` if none is under way.
    /// Returns the suspect that the roll call began with.
    fn answer(&mut self, rank: usize, suspect: Option<usize>) -> Option<usize> {
        let (first, answered) = self.roll_call.get_or_insert((suspect, BTreeSet::new()));
        answered.insert(rank);
        *first
    }

    fn silent(&self) -> Vec<usize> {
        let answers = self.roll_call.iter().map(|(_, answered)| answered);
        Vec::from_iter(answers.flat_map(|answered| self.present.difference(answered).copied()))
    }
}
