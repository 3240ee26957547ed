//! `TrainStep` and `InferenceStep` for the wrapper.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer, MultiGradientsParams};
use burn::train::{InferenceStep, TrainOutput, TrainStep};

use crate::batch::{Gather, Scatter, Shard};
use crate::runtime::Member;
use crate::wrapper::DataParallel;
use crate::wrapper::backward::ShardResult;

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
        let learn = |net: &M, input, shard: &Shard<()>, member: &Member| {
            let weight = shard.weight;
            member.set_loss_weight(weight);
            let TrainOutput { grads, item } = net.step(input);
            // A shard of weight 0 is left out, unless the others' losses reach its rows through
            // shared statistics.
            let is_reached = weight == 0.0 && member.last_result().is_some();
            Ok(ShardResult {
                grads,
                weight: if is_reached { 1.0 } else { weight },
                tally: weight,
                output: item,
            })
        };
        match self.train_replicas(batch, learn, |weights| Ok(weights.iter().sum())) {
            Ok((grads, item)) => TrainOutput { grads, item },
            Err(error) => panic!("{error}"),
        }
    }

    fn optimize(
        self,
        optim: &mut ModuleOptimizer,
        lr: ModuleLearningRate,
        grads: GradientsParams,
    ) -> Self {
        self.update(|module| module.optimize(optim, lr, grads))
    }

    fn optimize_multi(
        self,
        optim: &mut ModuleOptimizer,
        lr: ModuleLearningRate,
        grads: MultiGradientsParams,
    ) -> Self {
        self.update(|module| module.optimize_multi(optim, lr, grads))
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
