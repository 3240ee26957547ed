//! The trainer's methods that make an update: `step` and `step_over`.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;

use super::Trainer;
use crate::comm::group::Call;
use crate::engine::batch::{Gather, Scatter};
use crate::engine::{Agreement, ClosureId, Intent, Loss, closure_id};
use crate::error::Error;
use crate::train::optim::check_rate;
use crate::train::step::{StepInput, Update, explain};

/// Training fails with an error once this many updates in a row are skipped for values that are not finite, since it
/// will not recover. The f16 loss scale needs only a third as many to fall from its largest value to its smallest.
const MOST_SKIPPED: u32 = 100;

impl<M: Module, W> Trainer<M, W> {
    /// Trains on one batch. `f` is as for [`par_backward`](crate::DataParallel::par_backward).
    ///
    /// # Errors
    ///
    /// The errors of `par_backward`. Also if `lr` is negative or not finite, or this is the 100th update in a row that
    /// is skipped. The weights and the optimizer's state are then as they were.
    #[track_caller]
    pub fn step<I: Scatter + Clone, O: Gather>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        batch: I,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Update<O>, Error> {
        let mut update = self.step_over(lr, [batch], f)?;
        Ok(Update {
            output: update.output.remove(0),
            loss: update.loss,
            rows: update.rows,
            grad_norm: update.grad_norm,
            applied: update.applied,
            lost: update.lost,
        })
    }

    /// Makes one update from several batches of any sizes, as if they were one large batch. Only one
    /// batch's activations are in memory at a time, and the gradients travel once. Sharded weights and their
    /// gradients travel for each batch.
    ///
    /// Layers that look across rows, such as batch normalisation, see one batch at a time. A loss that adds up several
    /// terms needs each term's denominator over all batches before its first backward pass, so then `f` runs twice on
    /// each batch.
    ///
    /// In a group, processes may have different numbers of batches, or none. The processes' batches with the same index
    /// count as one batch.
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
    /// The errors of [`step`](Self::step), and [`Error::NoBatch`] in every process if no process has a batch.
    #[track_caller]
    pub fn step_over<I: Scatter + Clone, O: Gather>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        batches: impl IntoIterator<Item = I>,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Update<Vec<O>>, Error> {
        let (batches, closure) = (Vec::from_iter(batches), closure_id(&f));
        let update = self.update(&lr.into(), Some(&batches), closure, &f)?;
        update.ok_or(Error::NoBatch)
    }

    /// Makes one update. Returns `None` without training if no process has a batch, or if any process passes `None` as
    /// `batches`, which a `Run` does to make all processes pause, for example to stop or save.
    pub(crate) fn update<I: Scatter + Clone, O: Gather>(
        &mut self,
        lr: &ModuleLearningRate,
        batches: Option<&[I]>,
        closure: ClosureId,
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<Option<Update<Vec<O>>>, Error> {
        self.state.model.enter()?;
        let model = &self.state.model;
        let (group, timeout) = (model.group().clone(), model.mesh().transport.timeout);
        let update = group.call_within(timeout, |call| {
            let agreement = &self.open(call, lr, closure, batches.map(<[I]>::len))?;
            let Some(batches) = batches.filter(|_| !agreement.pauses && agreement.batches() > 0)
            else {
                return Ok(None);
            };
            self.state.apply_edits();
            self.state.model.check_same(call)?;
            let state = &mut self.state;
            let input = &StepInput {
                lr,
                batches,
                f,
                agreement,
            };
            let update = match self.config.recovery {
                true => self.recovery.step(state, input),
                false => state.step(input).map_err(|it| state.after_failure(it)),
            };
            update.map(Some)
        });
        let dtype = self.state.precision.dtype;
        let Some(update) = update.map_err(|error| explain(error, dtype))? else {
            return Ok(None);
        };
        self.state.apply_edits();
        self.skipped = if update.applied { 0 } else { self.skipped + 1 };
        if self.skipped >= MOST_SKIPPED {
            return Err(Error::loss(format!(
                "{} updates in a row were skipped, since the loss, a gradient or running state was not finite; \
                 look for NaN in the data, or `load` a checkpoint and lower the learning rate; if it is \
                 an overflow in f16, use bf16, or `SyncBatchNorm` in place of `BatchNorm`",
                self.skipped
            )));
        }
        Ok(Some(update))
    }

    /// Checks a step's learning rate, and that all processes have the same options, step count and learning rates.
    /// Returns what the processes have settled for the step, such as how many micro-batches each has.
    fn open(
        &self,
        call: &Call,
        lr: &ModuleLearningRate,
        closure: ClosureId,
        batches: Option<usize>,
    ) -> Result<Agreement, Error> {
        check_rate(lr.base(), "")?;
        let (model, steps) = (&self.state.model, self.state.steps);
        let facts = || {
            let mut facts = self.config.facts();
            facts.push(format!("made {steps} steps"));
            facts.extend(model.rates(lr)?);
            Ok(facts)
        };
        let is_divided = |placement| self.state.optimizer.is_divided_for(&placement);
        let intent = Intent {
            closure: Some(closure),
            batches: batches.unwrap_or(0),
            pauses: batches.is_none(),
            is_divided: !call.is_alone() && model.placement().is_ok_and(is_divided),
        };
        model.open_training(call, "`step`", facts, intent)
    }
}
