//! The `Trainer` as users see it: its options, its calls and its checkpoints.
//!
//! A trainer wraps a `TrainState`, which makes the step itself (see `train/step/`). The methods here check their
//! arguments, open a collective call, and then step, evaluate, verify, save or load that state.

mod checkpoint;
mod config;
mod evaluate;
mod step;
mod verify;

use std::fmt;
use std::marker::PhantomData;

use burn::module::Module;

#[cfg(feature = "train")]
pub(crate) use checkpoint::{is_damaged, read_extra};
pub use config::TrainerConfig;
pub use evaluate::Evaluation;

use crate::train::recovery::Recovery;
use crate::train::step::TrainState;
use crate::wrapper::DataParallel;

/// A wrapped model and its optimizer, with each step made on the replicas' devices.
///
/// Each local device, or CPU replica, owns some slices of the weights. It adds up their gradients, keeps their
/// optimizer state, and updates them. The weights are those that the plain optimizer would give on one device.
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
///
/// `W` says whether its weights are [`Whole`] or [`Sharded`], so a loop that is generic over `W` serves both.
pub struct Trainer<M, W = Whole> {
    pub(crate) state: TrainState<M>,
    pub(crate) config: TrainerConfig,
    /// The replicas and their lost devices, tracked only if `with_recovery` is on.
    recovery: Recovery,
    /// How many updates in a row have been skipped since the last applied update.
    skipped: u32,
    weights: PhantomData<W>,
}

/// Marks a [`Trainer`] in which every replica holds the whole model.
#[derive(Debug)]
pub enum Whole {}

/// Marks a [`Trainer`] whose weights are split among processes: a [`ShardedTrainer`](crate::ShardedTrainer).
#[derive(Debug)]
pub enum Sharded {}

impl<M: Module> Trainer<M> {
    /// The model, with the weights of the latest update. In a group, this waits until all new weights have arrived.
    pub fn model(&self) -> &DataParallel<M> {
        self.state.model()
    }

    /// The model, for a change between two steps: to freeze a layer, set a field or move to other devices. The next
    /// step redistributes the optimizer's state to match.
    pub fn model_mut(&mut self) -> &mut DataParallel<M> {
        self.state.model_mut()
    }

    /// Ends training, drops the optimizer's state and returns the model.
    pub fn into_model(self) -> DataParallel<M> {
        self.state.model.await_weights();
        self.state.model
    }
}

impl<M: Module, W> Trainer<M, W> {
    /// The number of updates that have been applied, including those made before a loaded checkpoint was saved.
    pub fn steps(&self) -> u64 {
        self.state.steps
    }

    /// The number of updates that have been applied or skipped, including those made before a loaded checkpoint was
    /// saved. To resume, start the data loader at the update with this number.
    pub fn attempts(&self) -> u64 {
        self.state.attempts
    }
}

impl<M: fmt::Debug, W> fmt::Debug for Trainer<M, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("model", &self.state.model)
            .field("config", &self.config)
            .field("steps", &self.state.steps)
            .finish_non_exhaustive()
    }
}
