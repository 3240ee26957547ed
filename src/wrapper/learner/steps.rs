//! `TrainStep` and `InferenceStep` for the wrapper.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams};
use burn::train::{InferenceStep, TrainOutput, TrainStep};

use crate::engine::batch::{Gather, Scatter, Tracking};
use crate::engine::runtime::Graphs;
use crate::engine::{Intent, Setup, Step, closure_id};
use crate::wrapper::DataParallel;

/// Runs the model's own `step` on each replica. The model's loss must be a mean over the shard's rows, or over what the
/// batch declares with `#[scatter(weight = path)]`. The wrapper checks this with the model's `InferenceStep`, on the
/// first four steps and then at doubling intervals.
///
/// In a group the output covers the rows of all processes, so that every process reports the same metrics.
///
/// Leave `Learner` on its default, single-device strategy: the wrapper does the splitting.
///
/// # Panics
///
/// `step` panics if the check of the loss fails, and wherever [`DataParallel::par_backward`] returns an error.
impl<M> TrainStep for DataParallel<M>
where
    M: Module
        + TrainStep<Input: Scatter, Output: Gather>
        + InferenceStep<Input: Scatter, Output: Gather>,
{
    type Input = <M as TrainStep>::Input;
    type Output = <M as TrainStep>::Output;

    fn step(&self, batch: Self::Input) -> TrainOutput<Self::Output> {
        let batch = self
            .check_means(batch, <M as InferenceStep>::step)
            .unwrap_or_else(|error| panic!("{error}"));
        let name = "a step of `Learner`";
        let step = self.train_on(batch, name, None, |gradients, call, jobs| {
            let done = gradients.backward(call, jobs, true, |replica, job, own| {
                replica.train_by_step(job, own)
            })?;
            let output = call.gather(&self.module, done, Tracking::Drop)?;
            call.gather_in_group(output)
        });
        let Step { grads, output, .. } = step.unwrap_or_else(|error| panic!("{error}"));
        TrainOutput {
            grads,
            item: output,
        }
    }

    fn optimize(
        self,
        optim: &mut ModuleOptimizer,
        lr: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        self.optimizer_step(|module| module.optimize(optim, lr, grads))
    }

    fn optimize_multi(
        self,
        optim: &mut ModuleOptimizer,
        lr: ModuleLearningRate,
        grads: MultiGradientsParams,
    ) -> Self {
        self.optimizer_step(|module| module.optimize_multi(optim, lr, grads))
    }
}

/// Runs the model's own `step` on each replica. In a group every process must call `step`, and each gets the output for
/// the rows of all processes.
///
/// # Panics
///
/// `step` panics where [`DataParallel::par_run`] returns an error.
impl<M> InferenceStep for DataParallel<M>
where
    M: Module + InferenceStep<Input: Scatter, Output: Gather>,
{
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, batch: M::Input) -> M::Output {
        let output = match self.group().is_alone() {
            true => self.par_run(batch, M::step),
            false => self.collectively(|group| {
                let name = "a validation step of `Learner`";
                let agreement =
                    self.open_training(group, name, || Ok(Vec::new()), Intent::one_batch(None))?;
                self.begin_inference()?;
                let setup = Setup::new(closure_id(&M::step), Graphs::Joined, None);
                self.run_once(batch, setup, Some(&agreement), &M::step)
            }),
        };
        output.unwrap_or_else(|error| panic!("{error}"))
    }
}
