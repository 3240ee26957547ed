//! Using a leaf without joining its graph.
//!
//! Every operation on a leaf joins that leaf's graph. A backward pass holds its graph's lock, and a merge of two
//! graphs takes the locks in the other order, so two threads that train one model deadlock. A *proxy* has the leaf's
//! value in a graph of its own, and its backward step files the gradient under the leaf's id.

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::tensor::Tensor;

use super::graph::for_each_backend;

/// Returns a tensor with the value of the leaf `tensor` in a separate autodiff graph, whose gradient is still recorded
/// for `tensor`. Threads that shared the leaf's own graph could deadlock. Returns `tensor` itself if it is no leaf, or
/// if its back end is not enabled on this crate.
#[allow(unused, reason = "it depends on the features")]
pub(crate) fn proxy<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    use burn::backend::Autodiff;
    use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
    if !tensor.is_require_grad() {
        return tensor;
    }
    let leaf = tensor
        .clone()
        .with_gradient_checkpointing_strategy(Default::default());
    let fresh = leaf.clone().set_require_grad(false).require_grad();
    for_each_backend!(|B| {
        let both = [&leaf, &fresh].map(|it| it.clone().try_into_primitive::<Autodiff<B>>());
        if let [Ok(leaf), Ok(fresh)] = both {
            let step =
                Backward::<B, 1>::prepare::<NoCheckpointing>(FileUnder(leaf.id()), [fresh.node()]);
            let proxy = Tensor::from_primitive::<Autodiff<B>>(
                step.compute_bound().stateless(fresh.into_primitive()),
            );
            return crate::util::tensor::with_context(proxy, &tensor.device());
        }
    });
    tensor
}

#[derive(Debug)]
#[allow(dead_code, reason = "it depends on the features")]
struct FileUnder(NodeId);

impl<B: burn::backend::Backend> Backward<B, 1> for FileUnder {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let grad = grads.consume::<B>(&ops.node);
        grads.register::<B>(self.0, grad);
    }
}
