//! Running one call over a mesh: planning its shards, and taking it through its stages.

mod accumulate;
mod apply;
mod backward;
mod balancer;
mod learn;
mod loss;
mod overlap;
mod plan;
mod reduce;
mod running_state;
mod tally;
mod transaction;

use std::collections::HashSet;
use std::panic::Location;

use burn::tensor::StreamId;
use parking_lot::Mutex;

pub(crate) use accumulate::{Accumulated, Training};
pub use apply::parallel_apply;
pub(crate) use backward::{Denominators, Rules};
pub use loss::{Loss, Step};
pub(crate) use loss::{Weighting, check_single, unconnected};
pub(crate) use overlap::{Overlap, Pump, Side, Sink, into_buckets};
pub(crate) use plan::{Planner, Spread};
pub(crate) use reduce::reduce;
pub(crate) use tally::Total;
pub(crate) use transaction::{Job, PerReplica, Transaction};

use crate::compat::Watermark;
use crate::runtime::Mesh;
use crate::store::SharedStores;

/// Tells training closures apart: by their type, and by where they are passed in.
pub(crate) type ClosureId = (&'static str, &'static Location<'static>);

#[track_caller]
pub(crate) fn closure_id<F>(_: &F) -> ClosureId {
    (std::any::type_name::<F>(), Location::caller())
}

/// What the clones of a wrapper share.
pub(crate) struct Engine {
    pub(crate) mesh: Mesh,
    pub(crate) planner: Planner,
    pub(crate) shared: SharedStores,
    /// Whether replicas run their closures one at a time.
    pub(crate) is_repeatable: bool,
    /// `None` if gradients wait for the end of the backward pass.
    pub(crate) overlap: Option<Overlap>,
    /// The device streams that earlier `par_stream`s have left. A GPU keeps memory for each.
    pub(crate) spare_streams: Mutex<Vec<StreamId>>,
    /// The training closures that have succeeded.
    pub(crate) proven: Mutex<HashSet<ClosureId>>,
}

impl Engine {
    /// The rules for a call of `closure` that begins now.
    pub(crate) fn rules(&self, closure: Option<ClosureId>) -> Rules {
        Rules {
            since: Watermark::now(),
            is_careful: closure.is_none_or(|id| !self.proven.lock().contains(&id)),
            loss_scale: 1.0,
            denominators: Denominators::OfBatch,
        }
    }
}
