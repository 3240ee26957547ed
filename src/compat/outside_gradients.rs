//! Noticing a gradient for a tensor from outside the call.
//!
//! A replica's backward pass is asked only for the gradients of the replica's own parameters. If the
//! loss also depends on another tracked tensor, say through a captured model, that gradient would be
//! lost without a word, and burn has no way to list the gradients that a pass has left.
//!
//! But burn numbers its graph's nodes in the order in which they are made, and its distributed
//! backward pass has a hook that sees each gradient's node. So one more step is put at the root of the
//! graph, which installs a hook that looks for nodes older than the call.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::grads::{self, DistributedRegistration, GradID};
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::tensor::container::TensorContainer;
use burn::tensor::{Gradients, Tensor};

use super::Listener;
use crate::error::{Error, panic_message};

/// A moment. Tensors that were made before it are from outside.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Watermark(NodeId);

impl Watermark {
    pub(crate) fn now() -> Self {
        Self(NodeId::new())
    }

    /// The backward pass of `root`, which is tracked. It fails if that reaches outside.
    pub(crate) fn backward(
        self,
        root: Tensor<1>,
        listener: Option<Listener>,
    ) -> Result<Gradients, Error> {
        let reached = Arc::new(AtomicBool::new(false));
        let hook = Hook {
            since: self.0,
            reached: reached.clone(),
            listener,
        };
        let root = hook.install(root.with_gradient_checkpointing_strategy(Default::default()));
        match catch_unwind(AssertUnwindSafe(|| root.backward())) {
            Ok(grads) if !reached.load(Relaxed) => Ok(grads),
            // Otherwise another replica's pass has been through the outside tensor's graph.
            Err(panic) if !panic_message(&*panic).contains("tape has already been consumed") => {
                resume_unwind(panic)
            }
            _ => Err(Error::loss(
                "it depends on a tracked tensor from outside the closure, whose gradient would be \
                 lost; take parameters from the closure's own model (its first argument) and not \
                 from a captured one, make a tensor that should train a `Param` of that model, and \
                 pass a constant through `Shared` or call `without_autodiff()` on it",
            )),
        }
    }
}

struct Hook {
    since: NodeId,
    reached: Arc<AtomicBool>,
    listener: Option<Listener>,
}

impl std::fmt::Debug for Hook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Hook")
    }
}

impl DistributedRegistration for Hook {
    fn on_register(&mut self, node: &NodeId, grads: &mut TensorContainer<GradID>) {
        self.reached.fetch_or(*node < self.since, Relaxed);
        if let Some(listener) = &mut self.listener {
            listener.on_register(node, grads);
        }
    }
}

impl<B: burn::backend::Backend> Backward<B, 1> for Hook {
    type State = ();

    fn backward(mut self, ops: Ops<(), 1>, grads: &mut grads::Gradients, graph: &mut Checkpointer) {
        self.listener
            .iter_mut()
            .for_each(|listener| listener.survey(graph));
        let seed = grads.consume::<B>(&ops.node);
        if let [Some(root)] = ops.parents {
            *grads = grads::Gradients::new_distributed::<B>(root, seed, Box::new(self));
        }
    }
}

impl Hook {
    /// A custom step has to name its back end. One that is enabled on burn alone goes by way of
    /// the CPU, and is left unchecked where there is no `flex` feature.
    #[allow(unused, reason = "it depends on the features")]
    fn install(self, root: Tensor<1>) -> Tensor<1> {
        use burn::backend::Autodiff;
        use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
        macro_rules! try_on {
            ($B:ty, $root:expr) => {
                if let Ok(root) = $root.try_into_primitive::<Autodiff<$B>>() {
                    let step = Backward::<$B, 1>::prepare::<NoCheckpointing>(self, [root.node()]);
                    let hooked = step.compute_bound().stateless(root.into_primitive());
                    return Tensor::from_primitive::<Autodiff<$B>>(hooked);
                }
            };
        }
        #[cfg(any(feature = "cuda", feature = "rocm", feature = "wgpu"))]
        try_on!(burn::backend::Cube, root.clone());
        #[cfg(feature = "remote")]
        try_on!(burn::backend::Remote, root.clone());
        #[cfg(feature = "tch")]
        #[allow(deprecated, reason = "burn deprecates its whole LibTorch back end")]
        {
            try_on!(burn::backend::LibTorch, root.clone());
        }
        #[cfg(feature = "flex")]
        try_on!(
            burn::backend::Flex,
            root.clone().to_device(&burn::tensor::Device::flex())
        );
        root
    }
}
