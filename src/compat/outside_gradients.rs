//! Noticing a gradient for a tensor from outside the call.
//!
//! A replica's backward pass is asked only for the gradients of the replica's own parameters. If the
//! loss also depends on another tracked tensor, say through a captured model, that gradient would be
//! lost without a word, and burn has no way to list the gradients that a pass has left.
//!
//! But burn numbers its graph's nodes in the order in which they are made, and its distributed
//! backward pass has a hook that sees each gradient's node. So `RootHook` can look for nodes that
//! are older than the call.

use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use burn::backend::autodiff::NodeId;
use burn::tensor::{Gradients, Tensor};
use parking_lot::Mutex;

use super::probes::Probes;
use super::root_hook::RootHook;
use crate::error::Error;
use crate::util::panics::panic_message;

/// A point in the order in which autodiff nodes are created. One that is taken before the user's closure runs tells
/// which tensors come from outside that closure: their nodes are older.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Watermark(NodeId);

impl Watermark {
    pub(crate) fn now() -> Self {
        Self(NodeId::new())
    }

    pub(super) fn is_before(self, node: u64) -> bool {
        self.0.value < node
    }

    /// Runs the backward pass from `root`. The hooks in `probes` see each gradient, and keep what they find. Returns an
    /// error if the pass reaches a tracked tensor that was made before `self`, outside the user's closure.
    pub(crate) fn backward(self, root: Tensor<1>, probes: &mut Probes) -> Result<Gradients, Error> {
        let shared = Arc::new(Mutex::new(take(probes)));
        let hook = RootHook {
            since: self.0,
            probes: shared.clone(),
        };
        let root = hook.install(root.with_gradient_checkpointing_strategy(Default::default()));
        let outcome = catch_unwind(AssertUnwindSafe(|| root.backward()));
        *probes = take(&mut shared.lock());
        match outcome {
            Ok(grads) if !probes.has_reached_outside => Ok(grads),
            // A panic is passed on unless a tensor from outside the user's closure caused it. burn's "consumed tape" is
            // such a case: another replica's backward pass has already been through that tensor's graph.
            Err(panic)
                if !probes.has_reached_outside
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
