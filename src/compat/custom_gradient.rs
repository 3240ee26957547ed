//! An autodiff operation whose backward step is a closure.
//!
//! burn's custom operations, and its conversions between tensors and primitives, need the back end as a type. So each
//! enabled back end is tried in turn.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, unary};
use burn::backend::{Autodiff, Backend};
use burn::tensor::Tensor;

use super::graph::for_each_backend;
use crate::util::tensor::with_context;

/// Attaches the untracked `value` to the autodiff graph as a function of `parent`. `backward` maps the gradient of the
/// result to the gradient of `parent`. Both tensors must be on one device, whose back end is enabled on this crate.
pub(crate) fn with_custom_gradient(
    value: Tensor<2>,
    parent: Tensor<2>,
    backward: impl Fn(Tensor<2>) -> Tensor<2> + Send + 'static,
) -> Tensor<2> {
    const ONE_DEVICE: &str = "the tensors are on one device";
    let device = parent.device();
    let parent = parent.with_gradient_checkpointing_strategy(Default::default());
    for_each_backend!(|B| {
        if let Ok(parent) = parent.clone().try_into_primitive::<Autodiff<B>>() {
            let step = ClosureStep::<B>(Box::new(move |grad| {
                let grad = backward(Tensor::from_primitive::<B>(grad));
                grad.try_into_primitive::<B>().expect(ONE_DEVICE)
            }));
            let step = step.prepare::<NoCheckpointing>([parent.node()]);
            let value = value.try_into_primitive::<B>().expect(ONE_DEVICE);
            let result = step.compute_bound().stateless(value);
            return with_context(Tensor::from_primitive::<Autodiff<B>>(result), &device);
        }
    });
    unreachable!("the tensors are on the CPU or on a CUDA card")
}

#[derive(derive_more::Debug)]
#[debug("CustomGradient")]
struct ClosureStep<B: Backend>(
    Box<dyn Fn(B::FloatTensorPrimitive) -> B::FloatTensorPrimitive + Send>,
);

impl<B: Backend> Backward<B, 1> for ClosureStep<B> {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        unary::<B, _>(ops.parents, ops.node, grads, self.0);
    }
}
