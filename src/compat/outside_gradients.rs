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

use super::graph::{Graph, for_each_backend};
use super::{CopiedWeights, Listener, Mute, WideLookups};
use crate::error::Error;
use crate::util::panics::panic_message;

/// A moment. Tensors that were made before it are from outside.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Watermark(NodeId);

impl Watermark {
    pub(crate) fn now() -> Self {
        Self(NodeId::new())
    }

    pub(super) fn is_before(self, node: u64) -> bool {
        self.0.value < node
    }

    /// The backward pass of `root`, which is tracked. It fails if that reaches outside.
    pub(crate) fn backward(self, root: Tensor<1>, probes: Probes) -> Result<Gradients, Error> {
        let reached = Arc::new(AtomicBool::new(false));
        let hook = Hook {
            since: self.0,
            reached: reached.clone(),
            probes,
        };
        let root = hook.install(root.with_gradient_checkpointing_strategy(Default::default()));
        match catch_unwind(AssertUnwindSafe(|| root.backward())) {
            Ok(grads) if !reached.load(Relaxed) => Ok(grads),
            // Otherwise another replica's pass has been through the outside tensor's graph.
            Err(panic)
                if !reached.load(Relaxed)
                    && !panic_message(&*panic).contains("tape has already been consumed") =>
            {
                resume_unwind(panic)
            }
            _ => Err(Error::loss(
                "it depends on a tracked tensor from outside the closure, whose gradient would be \
                 lost; take parameters from the closure's own model (its first argument) and not \
                 from a captured one, make a tensor that should train a `Param` of that model, and \
                 call `without_autodiff()` on a constant",
            )),
        }
    }
}

struct Hook {
    since: NodeId,
    reached: Arc<AtomicBool>,
    probes: Probes,
}

/// What else is done during a pass.
#[derive(Default)]
pub(crate) struct Probes {
    pub(crate) listener: Option<Listener>,
    pub(crate) lookups: Option<WideLookups>,
    pub(crate) mute: Option<Mute>,
    pub(crate) copies: Option<CopiedWeights>,
    /// Whether to look for tensors from outside before it begins. Passes that wait for each other would never
    /// get as far as those, since they share that graph's lock.
    pub(crate) looks_ahead: bool,
}

impl std::fmt::Debug for Hook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Hook")
    }
}

impl DistributedRegistration for Hook {
    fn on_register(&mut self, node: &NodeId, grads: &mut TensorContainer<GradID>) {
        self.reached.fetch_or(*node < self.since, Relaxed);
        if let Some(mute) = &self.probes.mute {
            mute.on_register(node.value, grads);
        }
        if let Some(copies) = &self.probes.copies {
            copies.on_register(node.value, grads);
        }
        let aside = self
            .probes
            .lookups
            .as_mut()
            .and_then(|lookups| lookups.on_register(node.value, grads));
        if let Some(listener) = &mut self.probes.listener {
            listener.on_register(node.value, grads, aside);
        }
    }
}

impl<B: burn::backend::Backend> Backward<B, 1> for Hook {
    type State = ();

    fn backward(mut self, ops: Ops<(), 1>, grads: &mut grads::Gradients, steps: &mut Checkpointer) {
        let Probes {
            listener,
            lookups,
            looks_ahead,
            copies,
            ..
        } = &mut self.probes;
        if listener.is_some() || lookups.is_some() || copies.is_some() || *looks_ahead {
            let graph = Graph::of(steps, ops.node.id.value);
            if graph
                .0
                .iter()
                .flat_map(|(_, parents)| parents)
                .any(|&node| node < self.since.value)
            {
                self.reached.store(true, Relaxed);
                resume_unwind(Box::new(()));
            }
            listener
                .iter_mut()
                .for_each(|listener| listener.survey(&graph));
            lookups
                .iter_mut()
                .for_each(|lookups| lookups.survey(&graph));
            copies.iter_mut().for_each(|copies| copies.survey(&graph));
        }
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
        for_each_backend!(|B| {
            try_on!(B, root.clone());
        });
        #[cfg(feature = "flex")]
        try_on!(
            burn::backend::Flex,
            root.clone().to_device(&burn::tensor::Device::flex())
        );
        root
    }
}
