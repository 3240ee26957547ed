//! Updating weights where the replicas are.
//!
//! | File | Job |
//! |---|---|
//! | `config`, `step` | the [`Trainer`]'s options and its steps |
//! | `attempt`, `updater` | one update: from batches to gradients, and from those to new weights |
//! | `sharded` | the [`ShardedOptimizer`], which starts from gradients at home |
//! | `parts` | which replica owns which elements of which parameter |
//! | `state`, `part_state` | the optimizer's state, part by part |
//! | `owners` | gradients to their owners, the step there, and new weights to every rank |
//! | `precision`, `loss_scale` | computing in another type than the weights have |
//! | `recovery`, `roster`, `spares` | going on without a device, taking it back, and a second copy of the state |
//! | `checkpoint` | the file that a run resumes from |

mod attempt;
mod checkpoint;
mod config;
mod loss_scale;
mod owners;
mod part_state;
mod parts;
mod precision;
mod recovery;
mod roster;
mod sharded;
mod spares;
mod state;
mod step;
mod updater;

use std::fmt;

use burn::module::Module;

pub use config::TrainerConfig;
pub use sharded::ShardedOptimizer;
pub use step::Update;

use self::loss_scale::LossScale;
use self::precision::Precision;
use self::roster::Roster;
use self::state::State;
use crate::wrapper::DataParallel;

/// A wrapped model and its optimizer, with each step made on the replicas' devices.
///
/// Each replica adds up a share of the gradients, keeps the optimizer's state for that share, and
/// updates it. The weights are those that the plain optimizer would give on one device.
/// [`TrainerConfig`] makes one, and has the options.
///
/// ```
/// use burn::{nn::LinearConfig, optim::AdamWConfig, prelude::*};
/// use burn_data_parallel::{DataParallel, Loss, TrainerConfig};
///
/// let device = Device::flex().autodiff();
/// let model = DataParallel::new(LinearConfig::new(3, 1).init(&device), vec![Device::flex(); 2])?;
/// let mut trainer = TrainerConfig::new()
///     .with_clip_norm(1.0)
///     .init(model, AdamWConfig::new().init())?;
///
/// let x = Tensor::<2>::ones([8, 3], &device);
/// let update = trainer.step(1e-3, x, |net, x| Loss::mean(net.forward(x).square().mean()))?;
/// assert!(update.applied);
/// assert_eq!(trainer.steps(), 1);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
pub struct Trainer<M> {
    model: DataParallel<M>,
    config: TrainerConfig,
    state: State,
    precision: Option<Precision<M>>,
    loss_scale: Option<LossScale>,
    steps: u64,
    /// Whether the latest update was clipped, as the next one then probably will be.
    was_clipped: bool,
    roster: Roster,
}

impl<M: Module> Trainer<M> {
    /// The model, with the weights of the latest update.
    pub fn model(&self) -> &DataParallel<M> {
        &self.model
    }

    /// The model, for a change between two steps: to freeze a layer, set a field or move to other
    /// devices. The optimizer's state follows.
    pub fn model_mut(&mut self) -> &mut DataParallel<M> {
        &mut self.model
    }

    /// Ends training, and drops the optimizer's state.
    pub fn into_model(self) -> DataParallel<M> {
        self.model
    }

    /// The updates that have been applied, with those before a checkpoint that was loaded.
    pub fn steps(&self) -> u64 {
        self.steps
    }
}

#[cfg(all(test, feature = "flex"))]
impl<M> Trainer<M> {
    /// The bytes of optimizer state on each device that has any.
    pub(crate) fn state_bytes(&self) -> Vec<usize> {
        self.state.bytes()
    }
}

impl<M: fmt::Debug> fmt::Debug for Trainer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("model", &self.model)
            .field("config", &self.config)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}
