//! The calls that train.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::tensor::Device;

use super::Trainer;
use super::precision::explain;
use crate::batch::{Gather, Scatter};
use crate::engine::{ClosureId, Loss, closure_id};
use crate::error::Error;

/// What a [`Trainer`] has made of one update's batches.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update<O = ()> {
    /// The loss of all rows together, before the update.
    pub loss: f64,
    /// The L2 norm of all gradients together, before clipping. NaN if the loss is not finite.
    pub grad_norm: f64,
    /// False if the loss or a gradient was not finite. The weights, the optimizer's state, the
    /// running statistics and the step count are then as they were.
    pub applied: bool,
    /// The devices that were given up during this update, with
    /// [`with_recovery`](crate::TrainerConfig::with_recovery).
    pub lost: Vec<Device>,
    /// What the closure passed to [`Loss::with_output`], gathered at home.
    pub output: O,
}

impl<M: Module> Trainer<M> {
    /// Trains on one batch. `f` is as for [`par_backward`](crate::DataParallel::par_backward).
    ///
    /// # Errors
    ///
    /// Those of `par_backward`, and if `lr` is negative or not finite. Nothing has changed then.
    #[track_caller]
    pub fn step<I: Scatter + Clone, O: Gather>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        batch: I,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Update<O>, Error> {
        let mut update = self.update(&lr.into(), &[batch], closure_id(&f), &f)?;
        Ok(Update {
            output: update.output.remove(0),
            loss: update.loss,
            grad_norm: update.grad_norm,
            applied: update.applied,
            lost: update.lost,
        })
    }

    /// Makes one update from several batches of any sizes, as if they were one large batch. Only one
    /// batch's activations are in memory at a time, and the gradients travel once.
    ///
    /// Layers that look across rows, such as batch normalisation, see one batch at a time. A loss of
    /// several terms needs the counts of all batches before its first backward pass, so then `f` runs
    /// twice on each batch.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*};
    /// # use burn_data_parallel::{DataParallel, Loss, TrainerConfig};
    /// # let device = Device::flex().autodiff();
    /// # let model = DataParallel::new(LinearConfig::new(3, 1).init(&device), vec![Device::flex(); 2])?;
    /// # let mut trainer = TrainerConfig::new().init(model, AdamConfig::new().init())?;
    /// let batches = [8, 8, 3].map(|rows| Tensor::<2>::ones([rows, 3], &device));
    /// trainer.step_over(1e-3, batches, |net, x| Loss::mean(net.forward(x).square().mean()))?;
    /// assert_eq!(trainer.steps(), 1);
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`step`](Self::step), and if there are no batches.
    #[track_caller]
    pub fn step_over<I: Scatter + Clone, O: Gather>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        batches: impl IntoIterator<Item = I>,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Update<Vec<O>>, Error> {
        self.update(&lr.into(), &Vec::from_iter(batches), closure_id(&f), &f)
    }

    fn update<I: Scatter + Clone, O: Gather>(
        &mut self,
        lr: &ModuleLearningRate,
        batches: &[I],
        closure: ClosureId,
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<Update<Vec<O>>, Error> {
        if !(lr.base().is_finite() && lr.base() >= 0.0) {
            return Err(Error::config(format!(
                "the learning rate is {}; give a finite one, 0 or more",
                lr.base()
            )));
        }
        if batches.is_empty() {
            return Err(Error::EmptyBatch);
        }
        self.model.enter()?;
        self.model.par_apply_edits();
        let (mut update, lost) = self.surviving(|trainer| {
            trainer
                .attempt(lr, batches, closure, f)
                .map_err(|error| match &trainer.precision {
                    Some(precision) => explain(error, precision.dtype),
                    None => error,
                })
        })?;
        update.lost = lost;
        self.model.par_apply_edits();
        Ok(update)
    }
}
