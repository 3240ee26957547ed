//! Noticing a gradient for a tensor from outside the call.
//!
//! A replica's backward pass is asked only for the gradients of the replica's own parameters. If the
//! loss also depends on another tracked tensor, say through a captured model, that gradient would be
//! lost without a word, and burn has no way to list the gradients that a pass has left.
//!
//! But burn numbers its graph's nodes in the order in which they are made, and its distributed
//! backward pass has a hook that sees each gradient's node. So `RootHook` can look for nodes that
//! are older than the call.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use burn::backend::autodiff::NodeId;
use burn::tensor::{Gradients, Tensor};

use super::probes::Probes;
use super::root_hook::RootHook;
use crate::error::Error;
use crate::util::panics::panic_message;

/// A point in the order in which autodiff nodes are created. Tensors that are older come from outside the call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Watermark(NodeId);

impl Watermark {
    pub(crate) fn now() -> Self {
        Self(NodeId::new())
    }

    pub(super) fn is_before(self, node: u64) -> bool {
        self.0.value < node
    }

    /// Runs the backward pass of the tracked `root` with `probes` attached. Returns an error if the pass reaches a
    /// tensor that is older than this watermark.
    pub(crate) fn backward(self, root: Tensor<1>, probes: Probes) -> Result<Gradients, Error> {
        let reached = Arc::new(AtomicBool::new(false));
        let hook = RootHook {
            since: self.0,
            reached: reached.clone(),
            probes,
        };
        let root = hook.install(root.with_gradient_checkpointing_strategy(Default::default()));
        match catch_unwind(AssertUnwindSafe(|| root.backward())) {
            Ok(grads) if !reached.load(Relaxed) => Ok(grads),
            // A panic is passed on unless an outside tensor caused it. A consumed tape is such a case: another
            // replica's pass has been through the outside tensor's graph.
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
