//! What the processes of a group agree on before a training call, so that all then run the same collectives.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Engine;
use super::loss::ClosureId;
use super::overlap::GradientOrder;
use crate::comm::group::Call;
use crate::error::Error;

/// What this process is about to do in a training call, which it tells the other processes first.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Intent {
    /// The identity of the training closure, or `None` if it cannot be told from other closures.
    #[serde(skip)]
    pub(crate) closure: Option<ClosureId>,
    pub(crate) batches: usize,
    /// Whether this process's optimizer state is already sharded among its current devices. It is `false` in a training
    /// call without an optimizer.
    pub(crate) is_divided: bool,
    /// Whether this process must settle something with the other processes before the step, such as a request to stop.
    pub(crate) pauses: bool,
}

impl Intent {
    pub(crate) fn one_batch(closure: Option<ClosureId>) -> Self {
        Self {
            closure,
            batches: 1,
            ..Self::default()
        }
    }
}

/// What one process sends to the other processes before a training call.
#[derive(Serialize, Deserialize)]
pub(crate) struct Proposal {
    intent: Intent,
    /// Whether any replica of this process is on a card that NCCL might serve.
    has_card: bool,
    /// A hash of the order in which this process's gradients became ready when the training closure last ran.
    order: Option<u64>,
}

pub(crate) struct Agreement {
    pub(crate) call: Call,
    /// The identity of the training closure, or `None` if it cannot be told from other closures. Nothing is remembered
    /// about a closure without an identity.
    pub(super) closure: Option<ClosureId>,
    /// The number of batches that each process has for this update.
    batches: Vec<usize>,
    /// Whether every process has already divided its optimizer state among its devices. The step then skips the
    /// exchange about dividing the state, which would queue behind the last update's weights and delay the forward
    /// pass.
    pub(crate) are_divided: bool,
    /// Whether any process has asked to pause before the step runs.
    pub(crate) pauses: bool,
    /// The order in which gradients become ready, from which all processes form the same buckets. It comes from the
    /// first process that has recorded one.
    pub(super) order: Option<Arc<GradientOrder>>,
}

impl Agreement {
    /// Settles with the other processes how many batches a training call has, and the order of its gradient buckets.
    /// `exchange` all-gathers each process's proposal.
    pub(crate) fn reach(
        engine: &Engine,
        call: &Call,
        intent: Intent,
        exchange: impl FnOnce(Proposal) -> Result<Vec<Proposal>, Error>,
    ) -> Result<Self, Error> {
        let closure = intent.closure.filter(|_| !call.is_alone());
        let own = closure.and_then(|closure| engine.orders.lock().get(&closure).cloned());
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let order = own.as_ref().map(|order| hasher.hash_one(order));
        let has_card = engine.mesh.endpoints().iter().any(|on| on.kind.is_cube());
        let all = exchange(Proposal {
            intent,
            has_card,
            order,
        })?;
        let order = match all.iter().position(|other| other.order.is_some()) {
            Some(first) if all.iter().any(|other| other.order != order) => {
                let own = || Ok((own.as_deref().cloned(), Vec::new()));
                let (order, _) = call.broadcast(first, "the order of its gradients", own)?;
                order.map(Arc::new)
            }
            _ => own,
        };
        let mut call = call.clone();
        call.lacks_cards = !all.iter().all(|other| other.has_card);
        Ok(Self {
            call,
            closure: intent.closure,
            are_divided: all.iter().all(|other| other.intent.is_divided),
            pauses: all.iter().any(|other| other.intent.pauses),
            batches: all.iter().map(|other| other.intent.batches).collect(),
            order,
        })
    }

    /// The most batches that any process has.
    pub(crate) fn batches(&self) -> usize {
        self.batches.iter().copied().max().unwrap_or(0)
    }

    /// Returns a handle for collectives among only those processes that have a batch number `index` in this update.
    pub(crate) fn with_batch(&self, index: usize) -> Call {
        self.call.among(|process| index < self.batches[process])
    }
}
