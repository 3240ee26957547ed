//! `all_reduce`, which a replica calls to combine a tensor with those of the other replicas.

use burn::tensor::{DType, Tensor};

use crate::comm::group::Reduce;
use crate::engine::runtime::{Graphs, Member, Topic, or_abort};
use crate::util::tensor::with_context;

/// Combines `tensor` over all replicas of the current call, in every process of its group. The result has no gradient.
/// Outside a replica, returns `tensor` unchanged.
///
/// With `all_reduce`, a running state follows the whole batch as it would on one device:
///
/// ```
/// # use burn::{module::RunningState, prelude::*};
/// use burn_data_parallel::{DataParallel, Reduce, all_reduce};
///
/// let lowest = RunningState::new(Tensor::<1>::from_floats([f32::INFINITY], &Device::flex()));
/// let model = DataParallel::new(lowest, vec![Device::flex(); 2])?;
/// let x = Tensor::<1>::from_floats([-1.0, -2.0, -8.0, -3.0], &Device::flex());
/// model.par_run(x, |lowest, x| {
///     lowest.update(lowest.value_sync().min_pair(all_reduce(x.min(), Reduce::Min)));
/// })?;
/// assert_eq!(model.value().into_scalar::<f32>(), -8.0);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// The replicas wait for each other here, and the values pass through host memory, or through NCCL if each CUDA card
/// has one replica at work. Replicas that got no rows take no part. A NaN on any replica gives NaN.
///
/// The call fails with an error if the replicas do not all make the same calls with the same shapes,
/// or if it has micro-batches, which never have the whole batch at once.
pub fn all_reduce<const D: usize>(tensor: Tensor<D>, op: Reduce) -> Tensor<D> {
    let Some(member) = Member::current("`all_reduce`") else {
        return tensor;
    };
    member.notes.lock().has_all_reduced = true;
    let rendezvous = &member.rendezvous;
    assert!(
        rendezvous.graphs != Graphs::InPieces,
        "`all_reduce` needs the whole batch at once; drop `with_micro_batch`"
    );
    let (device, dtype, shape) = (tensor.device(), tensor.dtype(), tensor.shape());
    if rendezvous.is_of_one() {
        return with_context(tensor.without_autodiff(), &device);
    }

    // The replicas check that they all give the same `topic`, a label for this exchange. It names the precision,
    // because NCCL would not notice if one replica sent f64 and another f32.
    let precision = if dtype == DType::F64 { " in f64" } else { "" };
    let topic = Topic::AllReduce(format!("{op:?}{precision}"), shape);
    #[cfg(feature = "cuda")]
    if tensor.shape().num_elements() > 0
        && let Some(cards) = member.meet_on_cards(&topic, 0.0)
    {
        // The closure may have moved the tensor off its replica's card.
        let (transport, card) = (&rendezvous.transport, &member.endpoint);
        let own = or_abort(transport.send(tensor.without_autodiff(), card, None));
        let combined = transport.send(cards.reduce(own, op), &transport.locate(&device), None);
        return with_context(or_abort(combined), &device);
    }
    let own = or_abort(rendezvous.transport.read_from(tensor, &member.endpoint));
    let combined = member.exchange_in_group(topic, own, |all| op.combine(&all));
    Tensor::from_data(combined, (&device, dtype))
}
