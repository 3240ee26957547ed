//! Sharing one hook among the workarounds that watch a backward pass.
//!
//! burn allows a backward pass only one hook. So the workarounds that need it are gathered here, and are called in a
//! fixed order: those that change a gradient come before the listener that reads it.

use super::graph::{Container, Graph};
use super::{CopiedWeights, Listener, Mute, WideLookups};

/// The optional observers of one backward pass, which inspect or change gradients as they are computed.
#[derive(Default)]
pub(crate) struct Probes {
    pub(crate) listener: Option<Listener>,
    pub(crate) lookups: Option<WideLookups>,
    pub(crate) mute: Option<Mute>,
    pub(crate) copies: Option<CopiedWeights>,
    /// Whether to search the autodiff graph, before the backward pass runs, for tracked tensors from outside the user's
    /// closure. Replicas whose backward passes wait for each other would deadlock on the lock of such a tensor's graph
    /// before they could report it.
    pub(crate) looks_ahead: bool,
    /// Set once the backward pass reaches a tensor from outside the user's closure, whose gradient would be lost.
    pub(crate) has_reached_outside: bool,
}

impl Probes {
    /// Whether any gradient hook needs the autodiff graph, which must then be parsed before the backward pass runs.
    pub(super) fn needs_graph(&self) -> bool {
        let surveys = self.listener.is_some() || self.lookups.is_some() || self.copies.is_some();
        surveys || self.looks_ahead
    }

    /// Lets each gradient hook find the autodiff nodes that it will watch, before the backward pass runs.
    pub(super) fn survey(&mut self, graph: &Graph) {
        self.listener.iter_mut().for_each(|it| it.survey(graph));
        self.lookups.iter_mut().for_each(|it| it.survey(graph));
        self.copies.iter_mut().for_each(|it| it.survey(graph));
    }

    /// Tells each gradient hook that the backward pass has added a contribution to the gradient of `node`.
    pub(super) fn on_register(&mut self, node: u64, grads: &mut Container) {
        self.mute.iter().for_each(|it| it.on_register(node, grads));
        (self.copies.iter_mut()).for_each(|it| it.on_register(node, grads));
        let aside = (self.lookups.as_mut()).and_then(|it| it.on_register(node, grads));
        if let Some(listener) = &mut self.listener {
            listener.on_register(node, grads, aside);
        }
    }
}
