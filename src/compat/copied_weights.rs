//! Noticing that a closure trains a copy of a sharded weight, and not the weight.
//!
//! `Module::materialize` fetches each sharded weight and makes a new autodiff leaf of its value, and nobody collects
//! that leaf's gradient. burn has no hook for this. But it shows in the backward pass, which never reaches the fetched
//! weight and does reach a newer leaf of the same shape.

use std::collections::HashSet;

use burn::module::Module;
use burn::tensor::Shape;

use super::graph::{Container, Graph, Leaf};

pub(crate) struct CopiedWeights {
    /// The autodiff node and the shape of each sharded weight that the forward pass has gathered. `survey` keeps only
    /// those that the loss does not depend on, since the user may be training a copy instead.
    fetched: Vec<(u64, Shape)>,
    /// The autodiff nodes of the backward pass that have no parents.
    leaves: HashSet<u64>,
    /// Any trainable parameter of the module. It only lends its `peek` function, which reads any node's gradient on the
    /// module's back end.
    access: Leaf,
    /// Set once the backward pass has reached a copy of a sharded weight, whose gradient would be lost.
    pub(crate) found: bool,
}

impl CopiedWeights {
    /// Creates a detector of gradients that go to a copy of one of the gathered sharded weights in `fetched`. Returns
    /// `None` if none has been gathered, or if `module` has no trainable parameter.
    pub(crate) fn new<M: Module>(module: &M, fetched: Vec<(u64, Shape)>) -> Option<Self> {
        fetched.first()?;
        Some(Self {
            fetched,
            leaves: HashSet::new(),
            access: Leaf::all(module).into_values().next()?,
            found: false,
        })
    }

    /// Before the backward pass runs, finds the autodiff graph's leaves, and the gathered sharded weights that the
    /// graph does not use.
    pub(super) fn survey(&mut self, graph: &Graph) {
        self.leaves = graph.users().into_keys().collect();
        self.fetched.retain(|(node, _)| !self.leaves.contains(node));
        for (node, _) in graph.0.iter().filter(|(_, parents)| !parents.is_empty()) {
            self.leaves.remove(node);
        }
    }

    /// Sets `found` if `node`, which has just received a gradient, seems to be a copy of a sharded weight: a leaf that
    /// is newer than a gathered but unused weight, and has that weight's shape.
    pub(super) fn on_register(&mut self, node: u64, container: &Container) {
        if self.fetched.is_empty() || !self.leaves.contains(&node) {
            return;
        }
        let shape = (self.access.peek)(container, node).map(|grad| grad.shape());
        let is_copied =
            |(weight, own): &(u64, Shape)| *weight < node && Some(own) == shape.as_ref();
        self.found |= self.fetched.iter().any(is_copied);
    }
}
