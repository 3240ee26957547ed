//! A weight that is in memory only while it is used.
//!
//! burn keeps each weight for the backward pass, and each gradient until that ends. Here a weight is the result of an
//! operation which gradient checkpointing makes again when it is needed, and whose backward step hands the gradient on.
//!
//! burn runs the steps by their depth in the graph, so one on a leaf would run last, and the gradients would pile up.
//! The k-th weight of a pass therefore gets a second parent, which is untracked and deeper than all layers before it.
#![allow(unused, reason = "a build without a back end uses little of it")]

use std::fmt;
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

/// Layers take fewer operations than this per weight, on average. If they take more, gradients leave later.
const DEPTH_PER_WEIGHT: usize = 64;

/// Where a weight comes from, and where its gradient goes.
pub(crate) trait Fetch: Send + Sync + 'static {
    /// A plain tensor in the weight's shape.
    fn value(&self) -> AnyTensor;

    /// Takes the weight's gradient, and gives the gradients of the weight's parents, in their order.
    fn take_gradient(&self, grad: AnyTensor) -> Vec<AnyTensor>;
}

/// Untracked nodes at growing depths. It is built once, and serves every pass.
#[derive(Default)]
pub(crate) struct Depths(Vec<Flat>);

impl Depths {
    /// Whether `device` has one of this crate's back ends, without which there are no operations of our own.
    pub(crate) fn work_on(device: &Device) -> bool {
        let probe = Flat::zeros([1], &device.clone().without_autodiff());
        for_each_backend!(|B| {
            if probe.clone().try_into_primitive::<B>().is_ok() {
                return true;
            }
        });
        false
    }

    /// The parent of the `index`-th weight of a pass.
    pub(crate) fn get(&mut self, index: usize, device: &Device) -> Flat {
        while self.0.len() <= index {
            let first = || Flat::zeros([1], &device.clone().without_autodiff().autodiff());
            let mut last = self.0.last().cloned().unwrap_or_else(first);
            let own = last.device();
            // A move to where a tensor already is adds a node to the graph, and gives the device no work.
            for _ in 0..DEPTH_PER_WEIGHT {
                last = last.to_device(&own);
            }
            self.0.push(last);
        }
        self.0[index].clone()
    }
}

/// The weight in the graph, and the number of its node. It has at most three `parents`, which are leaves on its
/// device, and of which the first is tracked.
pub(crate) fn fetched_weight(
    source: Arc<dyn Fetch>,
    parents: Vec<AnyTensor>,
    depth: Flat,
) -> (AnyTensor, u64) {
    let device = parents[0].device();
    let parent = |at: usize| {
        let parent = parents
            .get(at)
            .cloned()
            .map_or(depth.clone(), AnyTensor::into_unshaped);
        parent.with_gradient_checkpointing_strategy(Default::default())
    };
    for_each_backend!(|B| {
        let primitives = [0, 1, 2, 3].map(|at| parent(at).try_into_primitive::<Autodiff<B>>());
        if let [Ok(first), Ok(second), Ok(third), Ok(depth)] = primitives {
            let op = Op::<B> {
                source,
                to_primitive: |value| value.into_unshaped().try_into_primitive::<B>().ok(),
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

/// The operation that gives a weight, in the forward pass and again in the backward pass.
#[derive(Clone)]
struct Op<B: Backend> {
    source: Arc<dyn Fetch>,
    /// burn converts tensors only for a back end that is named, so generic code is given these two.
    to_primitive: fn(AnyTensor) -> Option<B::FloatTensorPrimitive>,
    from_primitive: fn(B::FloatTensorPrimitive) -> Flat,
}

impl<B: Backend> Op<B> {
    fn value(&self) -> B::FloatTensorPrimitive {
        let value = (self.to_primitive)(self.source.value());
        value.expect("a weight is on its leaf's device")
    }
}

impl<B: Backend> fmt::Debug for Op<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FetchedWeight")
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
        for (parent, grad) in ops
            .parents
            .into_iter()
            .zip(self.source.take_gradient(grad.into()))
        {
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
            AnyTensor::new(Tensor::<2>::ones([2, 2], &Device::flex()))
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
