//! Installing a hook on an ordinary backward pass.
//!
//! Only burn's distributed backward pass has a hook that sees each gradient. So one more step is put at the root of the
//! graph. That step runs first, and swaps the pass's gradient container for a distributed one that calls the hook.

use std::panic::resume_unwind;
use std::sync::Arc;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::grads::{DistributedRegistration, Gradients};
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::tensor::Tensor;
use parking_lot::Mutex;

use super::device_kind::host;
use super::graph::{Container, Graph, for_each_backend};
use super::probes::Probes;

/// A hook that burn calls whenever a backward pass adds to a gradient. It runs the observers in `probes`, and records
/// if the pass reaches an autodiff node older than `since`, which comes from outside the user's closure.
#[derive(derive_more::Debug)]
#[debug("Hook")]
pub(super) struct RootHook {
    pub(super) since: NodeId,
    /// The observers of the gradients. burn keeps the hook, so they are shared with the caller, which reads their
    /// findings after the backward pass.
    pub(super) probes: Arc<Mutex<Probes>>,
}

impl RootHook {
    /// Returns `root` with this hook added as the first step of its backward pass.
    ///
    /// A custom step has to name its back end. If that of `root` is enabled on burn but not on this crate, the step is
    /// added on the CPU. Without the `flex` feature, that is impossible too, and the pass runs without the hook.
    #[allow(unused, reason = "it depends on the features")]
    pub(super) fn install(self, root: Tensor<1>) -> Tensor<1> {
        use burn::backend::Autodiff;
        use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
        for_each_backend!(|B| {
            if let Ok(root) = root.clone().try_into_primitive::<Autodiff<B>>() {
                let step = Backward::<B, 1>::prepare::<NoCheckpointing>(self, [root.node()]);
                let hooked = step.compute_bound().stateless(root.into_primitive());
                return Tensor::from_primitive::<Autodiff<B>>(hooked);
            }
        });
        match host() {
            Some(host) if host != root.device() => self.install(root.to_device(&host)),
            _ => root,
        }
    }
}

impl DistributedRegistration for RootHook {
    fn on_register(&mut self, node: &NodeId, grads: &mut Container) {
        let mut probes = self.probes.lock();
        probes.has_reached_outside |= *node < self.since;
        probes.on_register(node.value, grads);
    }
}

impl<B: burn::backend::Backend> Backward<B, 1> for RootHook {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, grads: &mut Gradients, steps: &mut Checkpointer) {
        if self.probes.lock().needs_graph() {
            let graph = Graph::of(steps, ops.node.id.value);
            let mut parents = graph.0.iter().flat_map(|(_, parents)| parents);
            if parents.any(|&node| node < self.since.value) {
                self.probes.lock().has_reached_outside = true;
                resume_unwind(Box::new(()));
            }
            self.probes.lock().survey(&graph);
        }
        let seed = grads.consume::<B>(&ops.node);
        if let [Some(root)] = ops.parents {
            *grads = Gradients::new_distributed::<B>(root, seed, Box::new(self));
        }
    }
}
