//! Training loops that run whole updates, from batches to new weights and checkpoints.
//!
//! The replicas compute gradients, which are reduce-scattered to *owners*. Each owner keeps the optimizer's state for
//! its slices of the parameters and updates those, and the new weights are all-gathered.
//!
//! | Folder | Job |
//! |---|---|
//! | `trainer` | `Trainer` as users see it: its options, calls and checkpoints |
//! | `step` | one training step, mixed precision, and the moving average of the weights |
//! | `optim` | the owners' update and the optimizer's state, which `sharded_optimizer` uses too |
//! | `recovery` | retrying a step without a lost device, and taking that device back |
//! | `sharded`, `sharded_weights` | `ShardedTrainer`, and its weights, which are split among the processes |
//! | `loader` | the batches of each update |
//! | `run` | `Run`, which owns a trainer, a loader and a schedule, and resumes them together |

#[cfg(feature = "train")]
mod loader;
mod optim;
mod recovery;
#[cfg(feature = "train")]
mod run;
mod sharded;
mod sharded_optimizer;
mod sharded_weights;
mod step;
mod trainer;

#[cfg(feature = "train")]
pub use loader::{Loader, LoaderConfig};
#[cfg(feature = "train")]
pub use run::{Run, RunConfig};
pub use sharded::ShardedTrainer;
pub use sharded_optimizer::ShardedOptimizer;
pub use step::Update;
pub use trainer::{Evaluation, Sharded, Trainer, TrainerConfig, Whole};
