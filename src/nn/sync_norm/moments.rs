//! Exchanges the replicas' moments (mean and variance per channel) in the forward pass, and their gradients in the
//! backward pass.
//!
//! A custom backward step has to name its back end. So unless they stay on CUDA cards, the moments take a
//! differentiable detour over the CPU back end, where one step serves replicas on any device.

use burn::module::ParamId;
use burn::tensor::{Device, Tensor, TensorData};

use crate::compat::{Watermark, with_custom_gradient};
use crate::device::transport::cpu_hop;
use crate::engine::runtime::{Graphs, Member, Topic};
use crate::util::tensor::{cast, widen};

/// Returns the mean and variance of the whole batch, given this replica's, which cover `count` values per channel.
pub(super) fn whole_batch(
    member: &Member,
    layer: ParamId,
    mean: Tensor<1>,
    variance: Tensor<1>,
    count: usize,
) -> [Tensor<1>; 2] {
    let (device, [channels]) = (mean.device(), mean.dims());
    let own = Tensor::cat(vec![mean, variance], 0).unsqueeze();
    let both = match member.rendezvous.graphs {
        Graphs::Joined => {
            let own = (cpu_hop(own, &Device::flex()), count as f64);
            member.exchange(Topic::Moments(layer), own, pool).0
        }
        _ => across_graphs(member, layer, own, count as f64),
    };
    let both = cpu_hop(both, &device).reshape([2 * channels]);
    [0, channels].map(|start| both.clone().narrow(0, start, channels))
}

/// Combines the replicas' means and variances into those of the whole batch, and returns them with the total number of
/// values per channel. Each of `parts` is one replica's row, with the channels' means and then their variances, and its
/// number of values per channel.
fn pool(parts: Vec<(Tensor<2>, f64)>) -> (Tensor<2>, f64) {
    let (rows, counts): (_, Vec<_>) = parts.into_iter().unzip();
    let (all, total) = (Tensor::cat(rows, 0), counts.iter().sum::<f64>());
    let fractions: Vec<_> = counts.iter().map(|count| count / total).collect();
    let fractions = TensorData::new(fractions, [counts.len(), 1]);
    let fractions = Tensor::<2>::from_data(fractions, (&Device::flex(), all.dtype()));
    let centre = (all.clone().without_autodiff() * fractions.clone()).sum_dim(0);
    ((about(all, centre) * fractions).sum_dim(0), total)
}

/// Converts each row of means and variances so that its variances are about the means in `centre`. The weighted average
/// of the results is the whole batch's mean and variance, without the cancellation of E[x²] - E[x]². If `centre` is the
/// whole batch's mean, its gradient is zero, so it need not be tracked.
fn about(rows: Tensor<2>, centre: Tensor<2>) -> Tensor<2> {
    let channels = rows.dims()[1] / 2;
    let [means, variances] = [0, channels].map(|start| rows.clone().narrow(1, start, channels));
    let offsets = means.clone() - centre.narrow(1, 0, channels);
    Tensor::cat(vec![means, variances + offsets.square()], 1)
}

/// Combines this replica's means and variances, `own`, with the other replicas', when each has its own autodiff graph.
/// The result is part of this replica's graph, and its backward step sums the gradients of all replicas.
fn across_graphs(member: &Member, layer: ParamId, own: Tensor<2>, count: f64) -> Tensor<2> {
    let (mut own, all, total) = pool_in_group(member, Topic::Moments(layer), own, count);
    // Adding zero times the previous layer's pooled statistics links the two layers in the autodiff graph. All replicas
    // then all-reduce these layers' gradients in the same order, whatever the loss.
    if let Some(last) = member.last_result() {
        let nothing = cast(last.sum() * 0.0, own.dtype());
        own = own + nothing.unsqueeze();
    }
    let own = about(own, all.clone()) * (count / total);
    let all = with_custom_gradient(all, own, move |grad| add_gradients(layer, grad));
    if all.is_tracked() {
        member.notes.lock().last_result = Some(all.clone());
        member.notes.lock().last_exchange = Some(Watermark::now());
    }
    all
}

/// Combines the means and variances `own`, of `count` values per channel, over the replicas of all processes. Returns
/// `own`, the whole batch's statistics without autodiff, and the total count. Both tensors are on the device that
/// combined them: this replica's CUDA card, or the CPU.
fn pool_in_group(
    member: &Member,
    topic: Topic,
    own: Tensor<2>,
    count: f64,
) -> (Tensor<2>, Tensor<2>, f64) {
    #[cfg(feature = "cuda")]
    if let Some(cards) = member.meet_on_cards(&topic, count) {
        let mean = |own: Tensor<2>| {
            cards.reduce(own * (count / cards.total), crate::comm::group::Reduce::Sum)
        };
        let plain = own.clone().without_autodiff();
        let all = mean(about(plain.clone(), mean(plain)));
        return (own, all, cards.total);
    }
    let own = cpu_hop(own, &Device::flex());
    let plain = (own.clone().without_autodiff().into_data(), count);
    let (all, total) = member.exchange_in_group(topic, plain, |all| {
        let parts = all
            .into_iter()
            .map(|(moments, count)| (on_cpu(moments), count));
        pool(parts.collect())
    });
    (own, all, total)
}

/// Sums `own` over the replicas of all processes, with NCCL if their CUDA cards can use it, and otherwise on the CPU.
fn sum_in_group(member: &Member, topic: Topic, own: Tensor<2>) -> Tensor<2> {
    #[cfg(feature = "cuda")]
    if let Some(cards) = member.meet_on_cards(&topic, 0.0) {
        return cards.reduce(own, crate::comm::group::Reduce::Sum);
    }
    let add = |all: Vec<_>| Tensor::cat(all.into_iter().map(on_cpu).collect(), 0).sum_dim(0);
    member.exchange_in_group(topic, own.into_data(), add)
}

fn on_cpu(data: TensorData) -> Tensor<2> {
    let dtype = data.dtype();
    Tensor::from_data(data, (&Device::flex(), dtype))
}

/// Sums the gradient of the whole batch's mean and variance over all replicas, which is the backward step of combining
/// the replicas' statistics.
fn add_gradients(layer: ParamId, grad: Tensor<2>) -> Tensor<2> {
    let member = Member::current("a SyncBatchNorm").expect(
        "the backward pass of a SyncBatchNorm ran outside its replica; return tensors to \
         the loss as tensors, and not inside `Rows`",
    );
    // A replica's gradients are later multiplied by its weight in the whole batch's loss, such as its number of rows
    // (by 1 if that weight is 0). So `grad` is scaled by that weight before the sum, and the sum is divided by it.
    let is_finite = |grad: &Tensor<2>| grad.clone().is_finite().all().into_scalar::<bool>();
    let loss_weight = member.notes.lock().loss_weight;
    let is_left_out = loss_weight == 0.0;
    assert!(
        !is_left_out || is_finite(&grad),
        "a shard of weight 0 has NaN gradients, which SyncBatchNorm would share; \
         have its loss divide by at least 1"
    );
    let weight = if is_left_out { 1.0 } else { loss_weight };
    let dtype = grad.dtype();
    let sum = sum_in_group(&member, Topic::MomentGradients(layer), widen(grad) * weight);
    let sum = cast(sum / weight, dtype);
    // If another replica's gradient has overflowed, this replica, whose loss has weight 0, now carries the overflow
    // too. A weight of 1 keeps the next layer's check for NaN gradients from blaming this replica's loss.
    if is_left_out && !is_finite(&sum) {
        member.set_loss_weight(1.0);
    }
    sum
}
