//! Where the replicas of one call wait for each other, to combine small values in host memory.
//!
//! Each replica brings a contribution on some *topic*. The last to arrive combines them all, once,
//! and everyone goes on with the result. A replica that ends, or comes with another topic, closes the
//! rendezvous, and those that wait get an error instead of waiting for ever.

use std::any::Any;
use std::sync::Arc;

use burn::module::ParamId;
use burn::tensor::Shape;
use parking_lot::{Condvar, Mutex};

use super::turns::Turns;
use crate::comm::group::Call;
use crate::device::Endpoint;
use crate::device::transport::Transport;

/// How the replicas of a call relate to each other: whether they share an autodiff graph, and a batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Graphs {
    /// There is one graph, and one backward pass after the call.
    Joined,
    /// Each replica has its own graph, and they run backward side by side.
    Separate,
    /// Each replica runs its shard in micro-batches, so the whole batch is never in the forward pass at once.
    InPieces,
    /// There is no batch, and the closure inspects each replica by itself.
    NoBatch,
}

/// What a collective among the replicas is for. All replicas must arrive with the same value, or the collective fails.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(
    not(feature = "flex"),
    allow(dead_code, reason = "`SyncBatchNorm` needs flex")
)]
pub(crate) enum Topic {
    Moments(ParamId),
    MomentGradients(ParamId),
    AllReduce(String, Shape),
    /// The replicas add up how many items each term of the loss covers. The value is the number of terms.
    Denominators(usize),
    EndOfForward,
}

impl Topic {
    /// Returns the error message for a replica whose collective with the other replicas cannot complete, for `reason`.
    pub(super) fn failure(&self, reason: &str) -> String {
        match self {
            Self::MomentGradients(layer) => format!(
                "{}; and the loss must use no tracked tensor from outside the closure, which would \
                 make the backward passes wait for each other",
                Self::Moments(*layer).failure(reason)
            ),
            Self::Moments(_) => format!(
                "SyncBatchNorm cannot share its statistics: {reason}; every replica must run the \
                 same SyncBatchNorm layers in the same order, whatever its rows hold"
            ),
            Self::AllReduce(op, shape) => format!(
                "`all_reduce` with {op} of shape {:?} cannot go on: {reason}; every replica must \
                 make the same calls in the same order, with the same shapes, whatever its rows hold",
                shape.as_slice()
            ),
            Self::Denominators(_) | Self::EndOfForward => format!(
                "the terms of the loss cannot be matched: {reason}; return the same kinds of term \
                 in the same order from every shard, with a count of 0 where there is nothing to count"
            ),
        }
    }
}

const ENDED: &str = "a replica ended without reaching it";

/// The other processes whose replicas have rows of the same batch. By default there are none.
#[derive(Clone, Debug, Default)]
pub(crate) struct Peers {
    pub(crate) call: Call,
    /// The id of each of the model's float tensors. Ids differ between processes, so messages name a tensor by its
    /// index here.
    pub(crate) ids: Arc<[ParamId]>,
}

impl Peers {
    /// Describes the collective `topic` in words that are the same in all processes, so without any `ParamId`.
    pub(super) fn name(&self, topic: &Topic) -> String {
        let layer = |id| match self.ids.iter().position(|known| known == id) {
            Some(index) => format!("the SyncBatchNorm that begins with the model's tensor {index}"),
            None => "a shared SyncBatchNorm".to_owned(),
        };
        match topic {
            Topic::Moments(id) => layer(id),
            Topic::MomentGradients(id) => format!("the backward pass of {}", layer(id)),
            Topic::AllReduce(op, shape) => format!(
                "a replica's `all_reduce` with {op} of shape {:?}",
                shape.as_slice()
            ),
            Topic::Denominators(terms) => format!("a loss of {terms} terms"),
            Topic::EndOfForward => "the end of its forward pass".to_owned(),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Rendezvous {
    size: usize,
    pub(crate) peers: Peers,
    /// The model's devices if each runs exactly one replica in this call, and otherwise empty.
    pub(crate) devices: Vec<Endpoint>,
    /// The NCCL communicator for `SyncBatchNorm` and `all_reduce`, or `None` if they go through host memory. It is set
    /// when the replicas first reach either in this batch.
    #[cfg(feature = "cuda")]
    pub(super) comm: std::sync::OnceLock<Option<Arc<crate::comm::nccl::NcclComm>>>,
    pub(crate) graphs: Graphs,
    pub(crate) transport: Arc<Transport>,
    /// The queue that lets one replica at a time run the user's closure, or `None` if the replicas run at once.
    pub(super) turns: Option<Turns>,
    state: Mutex<Exchanges>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct Exchanges {
    topic: Option<Topic>,
    arrived: Vec<(usize, Box<dyn Any + Send>)>,
    exchanges: u64,
    /// The result of the last collective among the replicas. The next one needs every replica, so all have read this
    /// before it is replaced.
    result: Option<Box<dyn Any + Send>>,
    /// Why the replicas can run no further collective, such as that one has ended or timed out.
    closed: Option<String>,
}

impl Rendezvous {
    /// Makes the point at which `size` replicas wait for each other and combine values. It includes no other process
    /// yet.
    pub(crate) fn new(size: usize, graphs: Graphs, has_turns: bool, via: &Arc<Transport>) -> Self {
        Self {
            size,
            peers: Peers::default(),
            devices: Vec::new(),
            #[cfg(feature = "cuda")]
            comm: Default::default(),
            graphs,
            transport: via.clone(),
            turns: (has_turns && size > 1).then(|| Turns::new(size)),
            state: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    /// Whether one replica has the whole batch.
    pub(crate) fn is_of_one(&self) -> bool {
        self.size == 1 && self.peers.call.is_alone()
    }

    /// Records that replica `index` has ended, which fails all pending and later collectives among the replicas.
    pub(super) fn leave(&self, index: usize) {
        self.close(&mut self.state.lock(), ENDED);
        self.turns.iter().for_each(|turns| turns.end(index, true));
    }

    /// Fails all pending and later collectives among the replicas, and wakes those that wait. Returns the first reason
    /// that was given, since later reasons follow from it.
    fn close<'a>(&self, state: &'a mut Exchanges, reason: &str) -> &'a str {
        self.changed.notify_all();
        state.closed.get_or_insert_with(|| reason.to_owned())
    }

    /// Waits for all replicas, and returns the result of `combine` on their contributions, in the order of the
    /// replicas.
    pub(super) fn exchange<C: Send + 'static, R: Clone + Send + 'static>(
        &self,
        index: usize,
        topic: &Topic,
        contribution: C,
        combine: impl FnOnce(Vec<C>) -> R,
    ) -> Result<R, String> {
        const SAME_TYPES: &str = "one topic has one type";
        let mut state = self.state.lock();
        let first = state.topic.get_or_insert_with(|| topic.clone());
        if first != topic {
            let reason = match [&*first, topic].contains(&&Topic::EndOfForward) {
                true => ENDED,
                false => "the replicas reached different layers or calls",
            };
            return Err(self.close(&mut state, reason).to_owned());
        }
        let exchange = state.exchanges;
        state.arrived.push((index, Box::new(contribution)));
        if state.arrived.len() == self.size && state.closed.is_none() {
            state.arrived.sort_by_key(|(index, _)| *index);
            let all = state.arrived.drain(..);
            let all = all.map(|(_, any)| *any.downcast().expect(SAME_TYPES));
            state.result = Some(Box::new(combine(all.collect())));
            state.topic = None;
            state.exchanges += 1;
            self.changed.notify_all();
        }

        let timeout = self.transport.timeout;
        let is_pending =
            |state: &mut Exchanges| state.exchanges == exchange && state.closed.is_none();
        self.changed.wait_while_for(&mut state, is_pending, timeout);
        if let Some(result) = state.result.as_ref().filter(|_| state.exchanges > exchange) {
            return Ok(result.downcast_ref::<R>().expect(SAME_TYPES).clone());
        }
        let late =
            format!("a replica did not arrive within {timeout:?}, which `with_timeout` sets");
        Err(self.close(&mut state, &late).to_owned())
    }
}
