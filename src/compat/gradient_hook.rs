//! Seeing each parameter's gradient while the backward pass still runs.
//!
//! burn has no hook on a parameter. But its distributed backward pass has one that is called whenever a
//! gradient is added to any node of the graph, with the container that holds them all. A node's gradient
//! can be taken from there only under the name of its back end.

use std::collections::HashMap;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::grads::GradID;
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::Tensor;
use burn::tensor::container::TensorContainer;

use crate::tensor::Flat;

type Container = TensorContainer<GradID>;
type Peek = fn(&Container, &NodeId) -> Option<Flat>;

/// It is told the index of an entry whose gradient has grown, and can ask for that gradient so far.
type Callback = Box<dyn FnMut(usize, &dyn Fn() -> Option<Flat>) + Send + Sync>;

pub(crate) struct Listener {
    leaves: HashMap<NodeId, (usize, Peek)>,
    entries: usize,
    callback: Callback,
}

impl Listener {
    /// It listens to the leaves of `module`, if their back end is one of this crate's features.
    pub(crate) fn new<M: Module>(module: &M, callback: Callback) -> Self {
        let mut listener = Self {
            leaves: HashMap::new(),
            entries: 0,
            callback,
        };
        module.visit(&mut listener);
        listener
    }

    pub(super) fn on_register(&mut self, node: &NodeId, container: &Container) {
        if let Some((entry, peek)) = self.leaves.get(node) {
            (self.callback)(*entry, &|| peek(container, node));
        }
    }
}

impl ModuleVisitor for Listener {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let value = Some(param.val()).filter(Tensor::is_require_grad);
        if let Some((node, peek)) = value.and_then(node_of) {
            self.leaves.insert(node, (self.entries, peek));
        }
        self.entries += 1;
    }
}

#[allow(unused, reason = "it depends on the features")]
fn node_of<const D: usize>(leaf: Tensor<D>) -> Option<(NodeId, Peek)> {
    use burn::backend::{Autodiff, TensorPrimitive};
    let leaf = leaf.with_gradient_checkpointing_strategy(Default::default());
    macro_rules! try_on {
        ($B:ty) => {
            if let Ok(leaf) = leaf.clone().try_into_primitive::<Autodiff<$B>>() {
                let peek: Peek = |container, node| {
                    let grad = container.get::<TensorPrimitive<$B>>(&node.value)?.tensor();
                    Some(crate::tensor::flatten(Tensor::<D>::from_primitive::<$B>(
                        grad,
                    )))
                };
                return Some((leaf.id(), peek));
            }
        };
    }
    #[cfg(any(feature = "cuda", feature = "rocm", feature = "wgpu"))]
    try_on!(burn::backend::Cube);
    #[cfg(feature = "remote")]
    try_on!(burn::backend::Remote);
    #[cfg(feature = "tch")]
    #[allow(deprecated, reason = "burn deprecates its whole LibTorch back end")]
    {
        try_on!(burn::backend::LibTorch);
    }
    #[cfg(feature = "flex")]
    try_on!(burn::backend::Flex);
    None
}
