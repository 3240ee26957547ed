//! Runs one data-parallel call, and sums the gradients of its replicas.
//!
//! A `Transaction` splits the batch, copies the module to the devices, runs the user's closure on each replica's
//! threads and gathers the outputs. In training, each replica also runs its own backward pass, and the `Pipeline`
//! weights and reduces the gradients so that they equal those of one device.
//!
//! | File or folder | Job |
//! |---|---|
//! | `transaction`, `plan`, `replica` | the stages of one call |
//! | `running_state`, `coupling` | combining the replicas' running state, and calls that no split makes exact |
//! | `batch` | `scatter` and `gather`: splitting inputs, and joining outputs |
//! | `weights` | `replicate`, and what each device holds of the module |
//! | `parallel_apply`, `runtime` | the replicas' threads, and where they wait for each other |
//! | `loss`, `backward`, `denominators` | from a replica's loss to its gradients |
//! | `pipeline`, `overlap`, `destination` | from the replicas' gradients to their total, a bucket at a time |

mod accumulate;
mod agreement;
mod backward;
mod balancer;
pub(crate) mod batch;
mod coupling;
mod cpu_sums;
mod denominators;
mod destination;
mod half_norms;
mod loss;
mod overlap;
mod parallel_apply;
mod pipeline;
mod plan;
mod replica;
mod running_state;
pub(crate) mod runtime;
mod transaction;
pub(crate) mod weights;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

pub(crate) use agreement::{Agreement, Intent};
pub(crate) use balancer::Balancer;
pub(crate) use coupling::Coupling;
pub(crate) use denominators::{Tally, Total, unconnected};
pub(crate) use destination::Destination;
pub(crate) use loss::{Closure, ClosureId, Weighting, check_single, closure_id};
pub use loss::{Loss, Step};
#[cfg(all(test, feature = "flex"))]
pub(crate) use overlap::count_buckets;
pub use parallel_apply::{Workers, parallel_apply};
pub(crate) use pipeline::{Accumulator, Pipeline};
pub(crate) use plan::{Planner, Spread};
pub(crate) use running_state::NewState;
pub(crate) use transaction::{PerReplica, ReplicaJob, Setup, Transaction};

use crate::engine::runtime::Mesh;
use crate::engine::weights::SharedStores;

/// The threads, options and learnt state that all clones of a `DataParallel` share.
pub(crate) struct Engine {
    pub(crate) mesh: Mesh,
    pub(crate) planner: Planner,
    pub(crate) coupling: Coupling,
    /// How many training steps `Learner` has started on this model.
    #[cfg(feature = "train")]
    pub(crate) learner_steps: std::sync::atomic::AtomicU64,
    pub(crate) shared: SharedStores,
    /// Whether replicas run the user's closure one at a time, so that they draw random numbers in a fixed order.
    pub(crate) is_repeatable: bool,
    /// Whether gradients may be sent during the backward pass.
    pub(crate) overlaps: bool,
    /// For each training closure, the order in which its gradients became ready when it last ran. Buckets follow that
    /// order.
    pub(crate) orders: Mutex<HashMap<ClosureId, Arc<overlap::GradientOrder>>>,
    /// Whether a closure has shown that it needs all weights in place before it starts. If so, no weight may be
    /// sharded, or still be arriving from the last update.
    pub(crate) awaits_weights: AtomicBool,
    /// The training closures that have succeeded once, and so are known not to merge the replicas' autodiff graphs.
    /// With such a closure, a replica starts its backward pass without waiting for the others' forward passes.
    pub(crate) proven: Mutex<HashSet<ClosureId>>,
}
