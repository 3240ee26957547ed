//! Running a test's code in the middle of a backward pass.

use std::sync::Arc;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind, unary};
use burn::backend::{Autodiff, Flex};
use burn::tensor::Tensor;

pub(super) type Pause = Arc<dyn Fn() + Send + Sync>;

/// `x`, whose gradient goes on only after `pause` has run.
pub(super) fn pause_in_backward(x: Tensor<2>, pause: Pause) -> Tensor<2> {
    let x = x.try_into_primitive::<Autodiff<Flex>>().unwrap();
    let step = Step(pause).prepare::<NoCheckpointing>([x.node()]);
    let OpsKind::Tracked(step) = step.compute_bound().stateful() else {
        panic!("`x` has no gradient")
    };
    Tensor::from_primitive::<Autodiff<Flex>>(step.finish((), x.into_primitive()))
}

struct Step(Pause);

impl std::fmt::Debug for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Step")
    }
}

impl Backward<Flex, 1> for Step {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        self.0();
        unary::<Flex, _>(ops.parents, ops.node, grads, |grad| grad);
    }
}
