//! A weight that is in memory only while it is used.
//!
//! burn keeps each weight for the backward pass, and each gradient until that pass ends. Here a weight is the result of
//! an operation that gradient checkpointing recomputes when it is needed, and whose backward step passes the gradient
//! on at once.
//!
//! burn runs backward steps by their depth in the graph, so a step on a leaf would run last, and the gradients would
//! pile up. The k-th weight of a pass therefore gets one more parent, which is untracked and deeper than all layers
//! before the weight.
#![allow(unused, reason = "a build without a back end uses little of it")]

use std::sync::Arc;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::retro_forward::RetroForward;
use burn::backend::autodiff::checkpoint::state::BackwardStates;
use burn::backend::autodiff::checkpoint::strategy::BalancedCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::{Autodiff, Backend};
use burn::tensor::Device;

use super::graph::for_each_backend;
use crate::util::tensor::{AnyTensor, Flat, with_context};

/// How much deeper in the autodiff graph each gathered sharded weight is placed than the one before, since burn runs
/// backward steps by depth. If layers average more operations per weight than this, gradients are freed later.
const DEPTH_PER_WEIGHT: usize = 64;

/// Supplies a sharded weight in full whenever autodiff needs it, and takes its gradient as soon as that is computed.
pub(crate) trait Fetch: Send + Sync + 'static {
    /// Returns the weight as an untracked tensor in its full shape.
    fn value(&self) -> AnyTensor;

    /// Consumes the weight's gradient, and returns the gradients of the weight's parents in the graph, in their order.
    fn take_gradient(&self, grad: AnyTensor) -> Vec<AnyTensor>;
}

/// A chain of untracked autodiff nodes at growing depths. burn runs backward steps by depth, so making one a parent of
/// a gathered sharded weight sets when that weight's gradient is handed on. The chain serves every forward pass.
#[derive(Default)]
pub(crate) struct Depths(Vec<Flat>);

impl Depths {
    /// Whether the back end of `device` is enabled on this crate, as custom autodiff operations require.
    pub(crate) fn work_on(device: &Device) -> bool {
        let probe = Flat::zeros([1], &device.clone().without_autodiff());
        for_each_backend!(|B| {
            if probe.clone().try_into_primitive::<B>().is_ok() {
                return true;
            }
        });
        false
    }

    /// Returns an untracked tensor deep enough in the autodiff graph to be the parent of the `index`-th sharded weight
    /// that a forward pass gathers. That depth sets when the weight's backward step runs.
    pub(crate) fn get(&mut self, index: usize, device: &Device) -> Flat {
        while self.0.len() <= index {
            let first = || Flat::zeros([1], &device.clone().without_autodiff().autodiff());
            let mut last = self.0.last().cloned().unwrap_or_else(first);
            let own = last.device();
            // Moving a tensor to its own device adds a node to the graph, and costs the device no work.
            for _ in 0..DEPTH_PER_WEIGHT {
                last = last.to_device(&own);
            }
            self.0.push(last);
        }
        self.0[index].clone()
    }
}

/// Gathers a sharded weight from `source` into the autodiff graph, and returns the weight and the id of its node.
/// `parents` are at most three leaves on the weight's device, and the first must be tracked. `depth` is an untracked
/// tensor deep in the graph. It becomes one more parent, so that the weight's backward step runs early and not last.
pub(crate) fn fetched_weight(
    source: Arc<dyn Fetch>,
    parents: Vec<AnyTensor>,
    depth: Flat,
) -> (AnyTensor, u64) {
    let device = parents[0].device();
    let parent = |at: usize| {
        let given = parents.get(at).cloned();
        let parent = given.map_or(depth.clone(), AnyTensor::into_typed);
        parent.with_gradient_checkpointing_strategy(Default::default())
    };
    for_each_backend!(|B| {
        let primitives = [0, 1, 2, 3].map(|at| parent(at).try_into_primitive::<Autodiff<B>>());
        if let [Ok(first), Ok(second), Ok(third), Ok(depth)] = primitives {
            let op = Op::<B> {
                source,
                to_primitive: |value| Flat::try_into_primitive::<B>(value.into_typed()).ok(),
                from_primitive: Flat::from_primitive::<B>,
            };
            let (value, all) = (op.value(), [&first, &second, &third, &depth]);
            let nodes = all.map(|parent| parent.node());
            let step = Backward::<B, 4>::prepare::<BalancedCheckpointing>(op.clone(), nodes);
            let weight = step
                .memory_bound()
                .retro_forward(op)
                .parents(all[..parents.len()].iter().copied())
                .stateless(value);
            let node = weight.id().value;
            let weight = with_context(Flat::from_primitive::<Autodiff<B>>(weight), &device);
            return (weight.into(), node);
        }
    });
    unreachable!("`Depths::work_on` has checked the back end")
}

/// The autodiff operation that gathers a sharded weight in the forward pass, and again in the backward pass, so that
/// the full weight is not kept in between.
#[derive(Clone, derive_more::Debug)]
#[debug("FetchedWeight")]
struct Op<B: Backend> {
    source: Arc<dyn Fetch>,
    /// burn converts between tensors and primitives only for a concrete back end, so generic code receives the
    /// conversions as function pointers.
    to_primitive: fn(AnyTensor) -> Option<B::FloatTensorPrimitive>,
    from_primitive: fn(B::FloatTensorPrimitive) -> Flat,
}

impl<B: Backend> Op<B> {
    fn value(&self) -> B::FloatTensorPrimitive {
        let value = (self.to_primitive)(self.source.value());
        value.expect("a weight is on its leaf's device")
    }
}

impl<B: Backend> RetroForward for Op<B> {
    fn forward(&self, states: &mut BackwardStates, node: NodeId) {
        states.save(node, self.value());
    }
}

impl<B: Backend> Backward<B, 4> for Op<B> {
    type State = ();

    fn backward(self, ops: Ops<(), 4>, grads: &mut Gradients, _: &mut Checkpointer) {
        let grad = (self.from_primitive)(grads.consume::<B>(&ops.node));
        let of_parents = self.source.take_gradient(grad.into());
        for (parent, grad) in ops.parents.into_iter().zip(of_parents) {
            if let Some((parent, grad)) = parent.zip((self.to_primitive)(grad)) {
                grads.register::<B>(parent.id, grad);
            }
        }
    }
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::tensor::Tensor;
    use parking_lot::Mutex;

    use super::*;

    /// Notes each use, as its number for a value and as minus that for a gradient.
    struct Noting(i32, Arc<Mutex<Vec<i32>>>);

    impl Fetch for Noting {
        fn value(&self) -> AnyTensor {
            self.1.lock().push(self.0);
            AnyTensor::from(Tensor::<2>::ones([2, 2], &Device::flex()))
        }

        fn take_gradient(&self, _: AnyTensor) -> Vec<AnyTensor> {
            self.1.lock().push(-self.0);
            Vec::new()
        }
    }

    #[test]
    fn a_weight_is_made_again_for_its_own_layer_and_its_gradient_leaves_before_the_next() {
        let device = Device::flex().autodiff().gradient_checkpointing();
        let (uses, mut depths) = (Arc::default(), Depths::default());
        let layer = |x: Tensor<3>, at: usize| {
            let (leaf, source) = (
                Flat::zeros([1], &device).require_grad(),
                Noting(at as i32 + 1, Arc::clone(&uses)),
            );
            let (weight, _) =
                fetched_weight(Arc::new(source), vec![leaf.into()], depths.get(at, &device));
            burn::tensor::module::linear(x, weight.into_tensor([2, 2].into()), None).tanh()
        };
        (0..4)
            .fold(Tensor::ones([2, 2, 2], &device), layer)
            .sum()
            .backward();
        assert_eq!(*uses.lock(), [1, 2, 3, 4, 4, -4, 3, -3, 2, -2, -1]);
    }
}
