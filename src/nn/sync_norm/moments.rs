//! Exchanging the replicas' moments, in the forward and in the backward pass.
//!
//! A custom backward step has to name its back end. So the moments take a differentiable detour
//! over the CPU back end, where one step serves replicas on any device.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind, unary};
use burn::backend::{Autodiff, Flex};
use burn::module::ParamId;
use burn::tensor::{Device, Tensor, TensorData};

use crate::params::{cast, with_context};
use crate::runtime::{Graphs, Member, cpu_hop};

/// The mean and variance of the whole batch, from those of this replica's `count` values.
pub(super) fn whole_batch(
    member: &Member,
    layer: ParamId,
    [mean, variance]: [Tensor<1>; 2],
    count: usize,
) -> [Tensor<1>; 2] {
    let (device, [channels]) = (mean.device(), mean.dims());
    let own = Tensor::cat(vec![mean, variance], 0).unsqueeze();
    let (all, counts) = all_gather(member, layer, cpu_hop(own, &Device::flex()), count);

    let total: f64 = counts.iter().sum();
    let fractions: Vec<_> = counts.iter().map(|count| count / total).collect();
    let fractions = TensorData::new(fractions, [counts.len(), 1]);
    let fractions = Tensor::<2>::from_data(fractions, (&Device::flex(), all.dtype()));
    let [means, variances] = [0, channels].map(|start| all.clone().narrow(1, start, channels));
    let mean = (means.clone() * fractions.clone()).sum_dim(0);
    // The law of total variance, which has none of the cancellation of E[x²] - E[x]².
    let variance = ((variances + (means - mean.clone()).square()) * fractions).sum_dim(0);

    let both = cpu_hop(Tensor::cat(vec![mean, variance], 1), &device).reshape([2 * channels]);
    [0, channels].map(|start| both.clone().narrow(0, start, channels))
}

/// Every replica's row, stacked by rank, and their counts.
fn all_gather(
    member: &Member,
    layer: ParamId,
    mut own: Tensor<2>,
    count: usize,
) -> (Tensor<2>, Vec<f64>) {
    let gather = |own| {
        let (rows, counts) = member
            .all_gather((layer, false), (own, count as f64))
            .into_iter()
            .unzip();
        (Tensor::cat(rows, 0), counts)
    };
    if member.rendezvous.graphs == Graphs::Joined {
        return gather(own);
    }

    // Depending on the last result fixes the order of the backward exchanges, whatever the loss.
    if let Some(last) = member.last_result() {
        let nothing = cast(last.sum() * 0.0, own.dtype());
        own = own + nothing.unsqueeze();
    }
    let (all, counts) = gather(own.clone().without_autodiff());
    let context = own.device();
    let own = own.with_gradient_checkpointing_strategy(Default::default());
    let own = own.try_into_primitive::<Autodiff<Flex>>().expect(ON_CPU);
    let all = all.try_into_primitive::<Flex>().expect(ON_CPU);
    let step = ReduceScatter.prepare::<NoCheckpointing>([own.node()]);
    let all = match step.compute_bound().stateful() {
        OpsKind::Tracked(step) => step.finish(layer, all),
        OpsKind::UnTracked(step) => step.finish(all),
    };
    let all = with_context(Tensor::from_primitive::<Autodiff<Flex>>(all), &context);
    if all.is_tracked() {
        member.set_last_result(all.clone());
    }
    (all, counts)
}

const ON_CPU: &str = "the moments were moved to the CPU back end";

/// The backward step of `all_gather`: each replica collects the gradients for its row from all.
#[derive(Debug)]
struct ReduceScatter;

impl Backward<Flex, 1> for ReduceScatter {
    type State = ParamId;

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let layer = ops.state;
        unary::<Flex, _>(ops.parents, ops.node, grads, |grad| {
            let grad = Tensor::<2>::from_primitive::<Flex>(grad);
            let member = Member::current().expect(
                "the backward pass of a SyncBatchNorm ran outside its replica; return tensors to \
                 the loss as tensors, and not inside `Rows`",
            );
            // The replica's gradients are later multiplied by its weight, or by 1 if that is 0.
            let weight = match member.loss_weight() {
                0.0 => {
                    assert!(
                        grad.clone().is_finite().all().into_scalar::<bool>(),
                        "a shard of weight 0 has NaN gradients, which SyncBatchNorm would share; \
                         have its loss divide by at least 1"
                    );
                    1.0
                }
                weight => weight,
            };
            let parts = member.all_gather((layer, true), (grad, weight)).into_iter();
            let terms =
                parts.map(|(grad, theirs)| grad.narrow(0, member.index, 1) * (theirs / weight));
            let sum = Tensor::cat(terms.collect(), 0).sum_dim(0);
            sum.try_into_primitive::<Flex>().expect(ON_CPU)
        });
    }
}
