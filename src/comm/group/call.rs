//! One collective call, and the protocol that keeps it from hanging or from ending differently in two processes.
//!
//! 1. Each process counts its calls, and every message has its call's number. So what is left of a failed
//!    call cannot reach the next.
//! 2. Within a call, all processes make the same exchanges in the same order. Each message has a *topic*, and
//!    a message with another topic than its receiver expects fails the call.
//! 3. Sending never waits. Receiving waits for one sender.
//! 4. A process whose call fails tells all others, and sends no more in that call. Whoever waits for it
//!    gets that notice in place of data, and fails in turn, with the first cause. Leaving the group acts the same.
//! 5. Before a call changes anything it has a *vote*: each process sends to all, and then waits for all. A
//!    process has sent its vote to all or to none, so either all have every vote, or none has.
//! 6. A wait that outlasts the timeout begins a *roll call*. The processes that are only waiting answer it,
//!    and the others are named. A late process may have missed a vote, so there are no further calls.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use burn::tensor::{Bytes, DType, Shape, TensorData};
use itertools::Itertools;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::mailbox::{Data, Failure, Lane, Message};
use super::wire::{Post, Threads};
use crate::error::Error;
use crate::util::panics::catch_stage;

/// The content of a message between processes: a small serialized value, and tensors that are sent as raw bytes.
pub(crate) type Payload<T> = (T, Vec<TensorData>);

/// This process's handle to an operation that all processes run together, such as a training step. It sends and
/// receives that operation's messages.
#[derive(Clone, derive_more::Debug)]
#[debug("call {number} among {}", members.len())]
pub(crate) struct Call {
    post: Arc<Post>,
    number: u64,
    timeout: Duration,
    /// The ranks of the processes that send and receive through this handle, in ascending order.
    members: Arc<[usize]>,
    lane: Lane,
    /// The callback that runs before each all-gather or broadcast, if `Call::watch` has set one. Clones share it.
    watcher: Arc<Mutex<Option<Watcher>>>,
    /// Whether all processes know that one of them has no GPU, so that they need not ask each other about NCCL.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only NCCL asks"))]
    pub(crate) lacks_cards: bool,
}

/// A callback that gets the ranks in an all-gather or a broadcast, just before this process waits for them.
pub(super) type Watcher = Box<dyn Fn(&[usize]) + Send>;

impl Default for Call {
    /// Returns the handle with which a single process runs collectives. It sends nothing, and never ends or fails, so
    /// all threads share it.
    fn default() -> Self {
        static ALONE: LazyLock<Call> =
            LazyLock::new(|| Call::new(&Threads::posts(1)[0], 0, Duration::MAX));
        ALONE.clone()
    }
}

impl Call {
    /// Returns a handle to the collective call with the sequence number `number`, among all processes of the group.
    pub(super) fn new(post: &Arc<Post>, number: u64, timeout: Duration) -> Self {
        Self {
            post: post.clone(),
            number,
            timeout,
            members: (0..post.mailbox.size).collect(),
            lane: Lane::Ordered,
            watcher: Arc::default(),
            lacks_cards: false,
        }
    }

    /// Opens a new collective call, which a background thread can `run` while the program goes on. Every process must
    /// open it right after the same barrier (`Call::vote`), so that it gets the same sequence number everywhere.
    pub(crate) fn follow_up(&self) -> Self {
        let mut next = self.clone();
        if !self.is_alone() {
            next.number = self.post.mailbox.state.lock().open_next();
        }
        next
    }

    /// Runs `work` as this collective call, ends the call, and tells the other processes if `work` has failed. The
    /// error returned is the first that this process met in the call, since it may have caused the later ones.
    pub(crate) fn run<T>(self, work: impl FnOnce(&Self) -> Result<T, Error>) -> Result<T, Error> {
        if self.is_alone() {
            return work(&self);
        }
        let result = catch_stage("collective", || work(&self));
        let result = result.inspect_err(|error| self.fail(error));
        let first = self.post.mailbox.end(self.number);
        result.map_err(|error| first.map_or(error, Failure::into_error))
    }

    /// Fails this collective call in every process, and wakes this process's other threads that wait in it.
    pub(crate) fn fail(&self, error: &Error) {
        self.post.fail(self.number, error);
    }

    /// A barrier that succeeds only if no process has failed in this collective call. It succeeds in all processes or
    /// in none, so changes can be committed after it.
    pub(crate) fn vote(&self) -> Result<(), Error> {
        self.all_gather("the end of its call", ()).map(drop)
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.size() == 1
    }

    /// Returns this process's index among the processes that take part. It is the rank in the whole group unless
    /// `among` has selected a subgroup.
    pub(crate) fn rank(&self) -> usize {
        let own = self.post.mailbox.rank;
        self.members.partition_point(|&rank| rank < own)
    }

    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    /// Returns this collective call's sequence number, which is the same in all processes and is never reused.
    pub(crate) fn number(&self) -> u64 {
        self.number
    }

    /// Returns a handle for the subgroup of ranks for which `takes_part` is true. This process must be one of them.
    pub(crate) fn among(&self, takes_part: impl Fn(usize) -> bool) -> Self {
        let (mut narrowed, all) = (self.clone(), self.members.iter().copied());
        narrowed.members = all.filter(|&rank| takes_part(rank)).collect();
        match narrowed.size() {
            0 | 1 => Self::default(),
            _ => narrowed,
        }
    }

    /// Returns the other processes' ranks, starting after this process's own, so that not all processes send to the
    /// same peer first.
    pub(crate) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, size) = (self.rank(), self.size());
        (1..size).map(move |step| (rank + step) % size)
    }

    pub(crate) fn send<T: Serialize>(
        &self,
        targets: impl IntoIterator<Item = usize>,
        topic: &str,
        value: &T,
        tensors: Vec<TensorData>,
    ) {
        let (mut forms, mut pieces) = (Vec::new(), Vec::new());
        for (bytes, shape, dtype) in tensors.into_iter().map(TensorData::into_parts) {
            forms.push((shape, dtype));
            pieces.push(bytes.shared());
        }
        let value = rmp_serde::to_vec(&(value, forms)).expect("plain data");
        pieces.push(Bytes::from_elems(value).shared());
        let (call, lane) = (self.number, self.lane);
        for to in targets {
            let (topic, pieces) = (topic.to_owned(), pieces.clone());
            let data = Data { topic, pieces };
            let message = Message::Data { call, lane, data };
            self.post.wire.send(self.members[to], message);
        }
    }

    pub(crate) fn receive<T: DeserializeOwned>(
        &self,
        from: usize,
        topic: &str,
    ) -> Result<Payload<T>, Error> {
        let (post, from) = (&self.post, self.members[from]);
        post.wire.expect();
        let queue = (self.number, self.lane, from);
        let taken = post.mailbox.take(queue, self.timeout);
        let taken = taken.unwrap_or_else(|| Err(post.roll_call(Some(from))));
        let data = taken.map_err(Failure::into_error)?;

        if data.topic != topic {
            let mut both = [(post.mailbox.rank, topic), (from, &data.topic)];
            both.sort_unstable();
            let [(first, at), (second, other)] = both;
            return Err(Error::differing(format!(
                "rank {first} is at {at}, but rank {second} at {other}; every process must make the \
                 same calls in the same order, whatever its rows hold"
            )));
        }
        unpack(data.pieces)
    }

    /// Returns a handle to the same collective call that uses the message queues of `lane`, which acts as an MPI tag.
    pub(crate) fn on(&self, lane: Lane) -> Self {
        Self {
            lane,
            ..self.clone()
        }
    }

    /// Sets a callback that runs before each later all-gather or broadcast that the program's own thread makes in this
    /// collective call. `None` removes it. A single process sends nothing, and so keeps no callback.
    pub(super) fn watch(&self, watcher: Option<Watcher>) {
        *self.watcher.lock() = watcher.filter(|_| !self.is_alone());
    }

    fn tell_watcher(&self) {
        if self.lane == Lane::Ordered
            && let Some(watcher) = &*self.watcher.lock()
        {
            watcher(&self.members);
        }
    }

    /// Sends `own` to all other processes, and returns every process's value in rank order.
    pub(crate) fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        own: T,
    ) -> Result<Vec<T>, Error> {
        let all = self.all_gather_payloads(topic, (own, Vec::new()))?;
        Ok(all.into_iter().map(|(value, _)| value).collect())
    }

    /// Returns whether `own` is true in every process.
    pub(crate) fn all(&self, topic: &str, own: bool) -> Result<bool, Error> {
        Ok(!self.all_gather(topic, own)?.contains(&false))
    }

    /// Sends `own`, a value with tensors, to all other processes, and returns every process's payload in rank order.
    pub(crate) fn all_gather_payloads<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        own: Payload<T>,
    ) -> Result<Vec<Payload<T>>, Error> {
        self.receive_all(topic, self.send_to_all(topic, own))
    }

    /// Sends `own` to every other process without waiting, and returns it for `receive_all`.
    pub(crate) fn send_to_all<T: Serialize>(&self, topic: &str, own: Payload<T>) -> Payload<T> {
        if self.is_alone() {
            return own;
        }
        let (value, tensors) = own;
        let tensors = Vec::from_iter(tensors.into_iter().map(shareable));
        self.send(self.peers(), topic, &value, tensors.clone());
        (value, tensors)
    }

    /// Waits for a payload from every other process, and returns all payloads in rank order, with `own` at this
    /// process's rank.
    pub(crate) fn receive_all<T: DeserializeOwned>(
        &self,
        topic: &str,
        own: Payload<T>,
    ) -> Result<Vec<Payload<T>>, Error> {
        self.tell_watcher();
        let others = (0..self.size()).filter(|&from| from != self.rank());
        let mut all: Vec<_> = others.map(|from| self.receive(from, topic)).try_collect()?;
        all.insert(self.rank(), own);
        Ok(all)
    }

    /// Calls `make` in the process `root`, and returns its payload in every process. The payload goes down a binary
    /// tree, so no process sends it more than twice.
    pub(crate) fn broadcast<T: Serialize + DeserializeOwned>(
        &self,
        root: usize,
        topic: &str,
        make: impl FnOnce() -> Result<Payload<T>, Error>,
    ) -> Result<Payload<T>, Error> {
        if self.is_alone() {
            return make();
        }
        self.tell_watcher();
        let size = self.size();
        let place = (self.rank() + size - root) % size;
        let rank_at = |place| (place + root) % size;
        let (value, tensors) = match place {
            0 => make()?,
            _ => self.receive(rank_at((place - 1) / 2), topic)?,
        };
        let tensors = Vec::from_iter(tensors.into_iter().map(shareable));
        let children = (2 * place + 1..size).take(2).map(rank_at);
        self.send(children, topic, &value, tensors.clone());
        Ok((value, tensors))
    }
}

/// The methods for the thread that drives NCCL. No message from another process can interrupt a wait in NCCL, so that
/// thread polls for failures instead.
#[cfg(feature = "cuda")]
impl Call {
    /// Returns an error if this collective call has failed in any process or has ended, or if a process has left.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let failure = self.post.mailbox.failure(self.number);
        // A single process never registers its collective calls, so they would wrongly be reported as ended.
        let failure = failure.filter(|_| !self.is_alone());
        failure.map_or(Ok(()), |failure| Err(failure.into_error()))
    }

    /// Whether this collective call may use NCCL: every process of the group takes part, and no background thread
    /// decides the order of its collectives, as one does for sharded weights.
    pub(crate) fn may_use_nccl(&self) -> bool {
        self.size() == self.post.mailbox.size && self.watcher.lock().is_none()
    }

    /// Whether a wait has timed out in some process, which is now asking all processes whether they are alive.
    pub(crate) fn has_roll_call(&self) -> bool {
        self.post.mailbox.state.lock().roster.has_roll_call()
    }

    /// Asks all processes whether they are alive, after a timeout in NCCL. Returns an error that names a process that
    /// does not answer, if there is one.
    pub(crate) fn roll_call(&self) -> Error {
        self.post.roll_call(None).into_error()
    }

    /// Returns a weak pointer to this rank's connection to its process group. Its address identifies the rank and the
    /// group, and it is alive for as long as the connection. Returns `None` for a single process.
    pub(crate) fn member(&self) -> Option<std::sync::Weak<dyn Send + Sync>> {
        (!self.is_alone()).then(|| Arc::downgrade(&self.post) as _)
    }
}

fn unpack<T: DeserializeOwned>(mut pieces: Vec<Bytes>) -> Result<Payload<T>, Error> {
    let unreadable = |error| {
        Error::config(format!(
            "it cannot read another process's message ({error}); run the same program in all"
        ))
    };
    let last = pieces.pop().expect("the value is the last piece");
    let (value, forms): (T, Vec<(Shape, DType)>) =
        rmp_serde::from_slice(&last).map_err(unreadable)?;
    let tensor = |(bytes, (shape, dtype))| TensorData::from_bytes(bytes, shape, dtype);
    Ok((value, pieces.into_iter().zip(forms).map(tensor).collect()))
}

/// Returns `data` with reference-counted bytes, so that cloning it copies nothing.
fn shareable(data: TensorData) -> TensorData {
    let (bytes, shape, dtype) = data.into_parts();
    TensorData::from_bytes(bytes.shared(), shape, dtype)
}
