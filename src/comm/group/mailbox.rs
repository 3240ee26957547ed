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
    /// The sender will send no more in this call.
    Failed {
        call: u64,
        failure: Failure,
    },
    /// The sender's answer to a roll call, which began with a wait for `suspect`, or else with one in NCCL.
    Waiting {
        suspect: Option<usize>,
    },
    /// The sender will send no more at all.
    Left,
    /// The sender has left, and asks whether the receiver is still alive. The thread for MPI answers, however busy the program is.
    Ping,
    Pong,
}

/// A call has a queue of messages for each lane, so that several threads of a process can take part in it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Lane {
    /// The exchanges that the program makes.
    Ordered,
    /// The collectives that each process asks for; see `order.rs`.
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

/// An [`Error::Group`] on its way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Failure {
    rank: Option<usize>,
    kind: Option<FaultKind>,
    message: String,
}

impl Failure {
    /// `error` is one that the process `own` has met.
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

/// The topic and the pieces of a message, or why it will not come.
type Taken = Result<(String, Vec<Bytes>), Failure>;

pub(super) struct Mailbox {
    rank: usize,
    /// The timeout of the model that was wrapped last.
    pub(super) timeout: Mutex<Duration>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By call, lane and sender.
    queues: HashMap<(u64, Lane, usize), VecDeque<Message>>,
    /// The queues that threads are waiting on in `take`.
    awaited: Vec<(u64, Lane, usize)>,
    /// The calls that are under way, each with the first failure that this process has met in it.
    open: HashMap<u64, Option<Failure>>,
    next_call: u64,
    /// The one of them that the program is in.
    current: Option<u64>,
    present: BTreeSet<usize>,
    first_to_leave: Option<usize>,
    /// The processes that owe an answer to a ping.
    pinged: BTreeSet<usize>,
    /// Who a roll call began with, and who has answered it.
    roll_call: Option<(Option<usize>, BTreeSet<usize>)>,
    /// Why there can be no further call.
    broken: Option<Failure>,
}

/// How long the processes that are only waiting have to say so.
const ROLL_CALL: Duration = Duration::from_secs(2);

const STALLED: &str = "all processes answer, but NCCL did not finish within the timeout; start the job again from its \
    last checkpoint, with NCCL_DEBUG=INFO to see which link stalls, or with BURN_DATA_PARALLEL_NO_NCCL=1";

impl Mailbox {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        let state = State {
            present: (0..size).collect(),
            ..State::default()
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
                // Among many processes, most messages come while their reader waits for another sender.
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

    /// Gives the number of the program's next call.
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

    /// The call that the program is in.
    #[cfg(feature = "train")]
    pub(super) fn current(&self) -> Option<u64> {
        self.state.lock().current
    }

    /// Gives the number of a call that runs beside the program's.
    pub(super) fn begin_aside(&self) -> u64 {
        self.state.lock().open_next()
    }

    /// Forgets `call`, and gives its failure.
    pub(super) fn end(&self, call: u64) -> Option<Failure> {
        let mut state = self.state.lock();
        state.current.take_if(|current| *current == call);
        self.changed.notify_all();
        state.queues.retain(|(of, ..), _| *of != call);
        state.open.remove(&call).flatten()
    }

    /// Ends this process's waits in `call`. It says whether that is news.
    pub(super) fn fail(&self, call: u64, failure: &Failure) -> bool {
        let mut state = self.state.lock();
        let first = state.open.get_mut(&call).filter(|first| first.is_none());
        self.changed.notify_all();
        first.map(|first| *first = Some(failure.clone())).is_some()
    }

    /// The next data that `from` has sent in `call`. `None` if the timeout has passed, here or in another
    /// process that waited for this one.
    pub(super) fn take(
        &self,
        call: u64,
        lane: Lane,
        from: usize,
        timeout: Duration,
    ) -> Option<Taken> {
        let mut found = None;
        let is_pending = |state: &mut State| {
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

    /// Why `call` cannot go on, if that is known. It takes no message.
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

    /// Answers a roll call through `answer`, waits for the others to, and names those that have not. If none is
    /// under way, it begins with the wait for `awaited`.
    pub(super) fn roll_call(
        &self,
        awaited: Option<usize>,
        answer: impl FnOnce(Option<usize>),
    ) -> Failure {
        let suspect = self.state.lock().answer(self.rank, awaited);
        answer(suspect);
        let mut state = self.state.lock();
        let is_open = |state: &mut State| state.broken.is_none() && !state.silent().is_empty();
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

    /// Whether its calls have all ended after this time at the latest.
    pub(super) fn is_idle_within(&self, patience: Duration) -> bool {
        let mut state = self.state.lock();
        (self.changed).wait_while_for(&mut state, |state| !state.open.is_empty(), patience);
        state.open.is_empty()
    }

    /// Takes this process out, once its calls have ended.
    pub(super) fn leave(&self) {
        let mut state = self.state.lock();
        self.changed
            .wait_while(&mut state, |state| !state.open.is_empty());
        state.present.remove(&self.rank);
    }

    /// Waits until all have left, and gives the processes that no longer answer instead.
    ///
    /// A process may go on by itself for any time after its last collective call. So each time that the timeout
    /// has passed, `ping` asks those that are left whether they are alive.
    #[cfg(feature = "mpi")]
    pub(super) fn wait_for_all_to_leave(&self, ping: impl Fn(usize)) -> Vec<usize> {
        let (state, changed) = (&mut self.state.lock(), &self.changed);
        let is_open = |state: &mut State| !state.present.is_empty() && state.roll_call.is_none();
        while changed
            .wait_while_for(state, is_open, *self.timeout.lock())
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
        let has_answerers = |state: &mut State| state.present.len() > state.silent().len();
        changed.wait_while_for(state, has_answerers, ROLL_CALL.max(*self.timeout.lock()));
        Vec::from_iter(state.present.clone())
    }
}

impl State {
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

    /// Notes the answer of `rank`, and gives the suspect that the roll call began with.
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
