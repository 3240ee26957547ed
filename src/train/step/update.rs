//! What a step reports.

use burn::tensor::Device;

/// The result of one update of a [`Trainer`](crate::Trainer).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update<O = ()> {
    /// The loss of all rows together, before the update.
    pub loss: f64,
    /// The number of rows in all batches of all processes.
    pub rows: u64,
    /// The L2 norm of all gradients together, before clipping. NaN if the loss is not finite.
    pub grad_norm: f64,
    /// False if the loss, a gradient or a new running statistic was not finite, so that the update was skipped. The
    /// weights, the optimizer's state, the running statistics and the step count are then as they were.
    pub applied: bool,
    /// The devices that failed during this update, and that training goes on without. Empty without
    /// [`with_recovery`](crate::TrainerConfig::with_recovery).
    pub lost: Vec<Device>,
    /// What the closure passed to [`Loss::with_output`](crate::Loss::with_output), gathered on the model's device.
    pub output: O,
}
