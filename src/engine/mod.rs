//! Running one call over a mesh: planning its shards, and taking it through its stages.

mod apply;
mod balancer;
mod loss;
mod plan;
mod reduce;
mod transaction;

pub use apply::parallel_apply;
pub(crate) use loss::Weighting;
pub use loss::{Loss, Step};
pub(crate) use plan::Planner;
pub(crate) use transaction::{Done, Job, PerReplica, Transaction};

use crate::runtime::Mesh;
use crate::store::SharedStores;

/// What the clones of a wrapper share.
pub(crate) struct Engine {
    pub(crate) mesh: Mesh,
    pub(crate) planner: Planner,
    pub(crate) shared: SharedStores,
}
