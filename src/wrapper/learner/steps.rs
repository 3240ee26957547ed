//! `TrainStep` and `InferenceStep` for the wrapper.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams};
use burn::train::{InferenceStep, TrainOutput, TrainStep};

use crate::batch::{Gather, Scatter, Shard, Tracking};
use crate::collective::Sums;
use crate::error::Error;
use crate::params::take_gradients;
use crate::runtime::Graphs;
use crate::store::Leaves;
use crate::wrapper::DataParallel;

impl<M> DataParallel<M>
where
    M: Module + TrainStep<Input: Scatter, Output: Gather>,
{
    fn try_step(&self, batch: M::Input) -> Result<TrainOutput<M::Output>, Error> {
        let (mut call, jobs) = self.begin(batch, Graphs::Separate)?;
        let results = call.apply(jobs, |call, replica, member, job| {
            let net = call.instance(&job.template, call.rank_of(replica), Leaves::Own);
            let mut sums = Sums::default();
            let step = |net: &M, input, shard: &Shard<()>| {
                member.set_loss_weight(shard.weight);
                net.step(input)
            };
            let done = call.each_piece(
                (replica, member),
                &net,
                job.pieces,
                step,
                |output, shard| {
                    // A shard of weight 0 is left out, unless the others' losses reach its rows through
                    // shared statistics.
                    let is_reached = shard.weight == 0.0 && member.last_result().is_some();
                    let weight = if is_reached { 1.0 } else { shard.weight };
                    if weight > 0.0 {
                        sums.add(take_gradients(&net, output.grads), weight);
                    }
                    Ok(output.item)
                },
            )?;
            call.confirm(replica, &sums)?;
            Ok((done, (replica, sums)))
        })?;
        let (done, sums) = results.into_iter().unzip();
        let shards = call.blend(&self.module, done)?;
        let item = call.gather(shards, Tracking::Drop)?;
        let grads = call.reduce(sums, call.weight)?;
        let grads = self.commit(call, grads);
        Ok(TrainOutput { grads, item })
    }
}

/// Runs the model's own `step` on each replica. Its loss is taken to be a mean over the shard's
/// rows, or over what the batch declares with `#[scatter(weight = path)]`.
///
/// Leave `Learner` on its default, single-device strategy: the wrapper does the splitting.
///
/// # Panics
///
/// `step` panics where [`DataParallel::par_backward`] returns an error.
impl<M> TrainStep for DataParallel<M>
where
    M: Module + TrainStep<Input: Scatter, Output: Gather>,
{
    type Input = M::Input;
    type Output = M::Output;

    fn step(&self, batch: M::Input) -> TrainOutput<M::Output> {
        self.attempt(|| self.try_step(batch))
            .unwrap_or_else(|error| panic!("{error}"))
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

/// Runs the model's own `step` on each replica.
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
        self.par_run(batch, M::step)
            .unwrap_or_else(|error| panic!("{error}"))
    }
}
