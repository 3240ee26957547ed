//! Noticing that a closure trains a copy of a sharded weight, and not the weight.
//!
//! `Module::materialize` fetches each sharded weight and makes a new leaf of its value, whose gradient nobody collects. burn
//! tells no hook of that. But the pass then never reaches the fetched weight, and does reach a newer leaf of its shape.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use burn::module::Module;
use burn::tensor::Shape;

use super::graph::{Container, Graph, Leaf};
use crate::util::tensor::AnyTensor;

pub(crate) struct CopiedWeights {
    /// The node and the shape of each fetched weight. After the survey, only those that the pass does not reach.
    fetched: Vec<(u64, Shape)>,
    /// The nodes of the pass that have no parents.
    leaves: HashSet<u64>,
    /// Any parameter of the module, for its way to the gradients of its back end.
    access: Leaf,
    /// This is set once the pass has reached such a copy.
    pub(crate) found: Arc<AtomicBool>,
}

impl CopiedWeights {
    /// `None` if no weight has been fetched.
    pub(crate) fn new<M: Module>(module: &M, fetched: Vec<(u64, Shape)>) -> Option<Self> {
        fetched.first()?;
        Some(Self {
            fetched,
            leaves: HashSet::new(),
            access: Leaf::all(module).into_values().next()?,
            found: Arc::default(),
        })
    }

    /// Looks at the graph, before the pass begins.
    pub(super) fn survey(&mut self, graph: &Graph) {
        self.leaves = graph.users().into_keys().collect();
        self.fetched.retain(|(node, _)| !self.leaves.contains(node));
        for (node, _) in graph.0.iter().filter(|(_, parents)| !parents.is_empty()) {
            self.leaves.remove(node);
        }
    }

    /// Looks whether `node`, which has just got a gradient, is such a copy.
    pub(super) fn on_register(&self, node: u64, container: &Container) {
        let may_be = !self.fetched.is_empty() && self.leaves.contains(&node);
        let grad = may_be
            .then(|| (self.access.peek)(container, node))
            .flatten();
        let is_of = |grad: AnyTensor| {
            (self.fetched.iter()).any(|(weight, shape)| *weight < node && *shape == grad.shape())
        };
        self.found.fetch_or(grad.is_some_and(is_of), Relaxed);
    }
}
