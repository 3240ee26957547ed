//! What the processes of a group settle before a training call, so that all then wait in the same places.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Engine;
use super::loss::ClosureId;
use super::overlap::GradientOrder;
use crate::comm::group::Call;
use crate::error::Error;

/// What this process is about to do.
#[derive(Clone, Copy)]
pub(crate) struct Intent {
    /// `None` for a closure that cannot be told from others.
    pub(crate) closure: Option<ClosureId>,
    pub(crate) batches: usize,
    /// Whether this process's optimizer state is already divided among the devices that it has now. A call without
    /// an optimizer says no.
    pub(crate) is_divided: bool,
    /// Whether this process has something to settle with the others first, such as a stop.
    pub(crate) pauses: bool,
}

impl Intent {
    pub(crate) fn one_batch(closure: Option<ClosureId>) -> Self {
        Self {
            closure,
            batches: 1,
            is_divided: false,
            pauses: false,
        }
    }
}

/// What one process tells the others.
#[derive(Serialize, Deserialize)]
pub(crate) struct Proposal {
    batches: usize,
    is_divided: bool,
    pauses: bool,
    /// A hash of the order in which its gradients were ready last time.
    order: Option<u64>,
}

pub(crate) struct Agreement {
    pub(crate) call: Call,
    /// `None` for a closure that cannot be told from others, of which nothing is remembered.
    pub(super) closure: Option<ClosureId>,
    /// The number that each process has.
    batches: Vec<usize>,
    /// Whether every process has already divided its optimizer's state among its devices. The step then skips the
    /// exchange about dividing it, which would queue behind the last update's weights and delay the forward pass.
    pub(crate) are_divided: bool,
    /// Whether any process has asked that the call go no further.
    pub(crate) pauses: bool,
    /// The order that the buckets of a group follow: that of the first process which knows one.
    pub(super) order: Option<Arc<GradientOrder>>,
}

impl Agreement {
    /// `exchange` gives the proposals of all processes for this one's.
    pub(crate) fn reach(
        engine: &Engine,
        call: &Call,
        intent: Intent,
        exchange: impl FnOnce(Proposal) -> Result<Vec<Proposal>, Error>,
    ) -> Result<Self, Error> {
        let overlap = engine
            .overlap
            .as_ref()
            .zip(intent.closure)
            .filter(|_| !call.is_alone());
        let own = overlap.and_then(|(overlap, closure)| overlap.order_of(closure));
        let order = own.as_ref().map(|order| {
            let mut hasher = DefaultHasher::new();
            order.hash(&mut hasher);
            hasher.finish()
        });
        let all = exchange(Proposal {
            batches: intent.batches,
            is_divided: intent.is_divided,
            pauses: intent.pauses,
            order,
        })?;
        let order = match all.iter().position(|other| other.order.is_some()) {
            Some(first) if all.iter().any(|other| other.order != order) => {
                let own = || Ok((own.as_deref().cloned(), Vec::new()));
                call.broadcast((first, "the order of its gradients"), own)?
                    .0
                    .map(Arc::new)
            }
            _ => own,
        };
        Ok(Self {
            call: call.clone(),
            closure: intent.closure,
            are_divided: all.iter().all(|other| other.is_divided),
            pauses: all.iter().any(|other| other.pauses),
            batches: all.iter().map(|other| other.batches).collect(),
            order,
        })
    }

    /// The most batches that any process has.
    pub(crate) fn batches(&self) -> usize {
        self.batches.iter().copied().max().unwrap_or(0)
    }

    /// The call among the processes that have a batch of this index.
    pub(crate) fn with_batch(&self, index: usize) -> Call {
        self.call.among(|process| index < self.batches[process])
    }
}
