//! A backward pass through a loss that counts for nothing.
//!
//! A parameter that only such a loss reaches must get a gradient of zero, as it does on one device. Multiplying the
//! loss by zero is not enough, since a mean over no elements is NaN, and so are its gradients. So each gradient is
//! replaced by zeros as it arrives.

use burn::module::Module;

use super::graph::{Container, Leaf};
use super::outside_gradients::Watermark;
use crate::util::tensor::AnyTensor;

/// During a backward pass, zeroes the gradient of every autodiff node that was created after `since`. It serves a loss
/// that must count for nothing, whose gradients may be NaN.
pub(crate) struct Mute {
    since: Watermark,
    /// Any trainable parameter of the module. It only lends its `peek` and `put` functions, which read and replace any
    /// node's gradient on the module's back end.
    access: Leaf,
}

impl Mute {
    pub(crate) fn new<M: Module>(module: &M, since: Watermark) -> Option<Self> {
        let access = Leaf::all(module).into_values().next()?;
        Some(Self { since, access })
    }

    pub(super) fn on_register(&self, node: u64, container: &mut Container) {
        let grad = (self.since.is_before(node)).then(|| (self.access.peek)(container, node));
        if let Some(Some(grad)) = grad {
            let shape = grad.shape();
            let zeros = AnyTensor::from(grad.into_flat().zeros_like()).reshape(shape);
            (self.access.put)(container, node, Some(zeros.into_typed()));
        }
    }
}
