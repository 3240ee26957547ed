//! Looking into a backward pass: its graph, and the gradients that it holds.
//!
//! burn shows the graph only in the `Debug` text of the checkpointer that each step is given. And a gradient can be
//! taken from the pass's container only under the name of its back end.

use std::collections::HashMap;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::grads::GradID;
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::container::TensorContainer;
use burn::tensor::{Shape, Tensor};
use itertools::Itertools;

use super::unknown_text::unknown_text;
use crate::util::tensor::{AnyTensor, Flat};

pub(super) type Container = TensorContainer<GradID>;

/// Runs `$body` with the type `$B` set to each back end that is one of this crate's features.
macro_rules! for_each_backend {
    (|$B:ident| $body:block) => {
        #[cfg(any(feature = "cuda", feature = "rocm", feature = "wgpu"))]
        {
            type $B = burn::backend::Cube;
            $body
        }
        #[cfg(feature = "remote")]
        {
            type $B = burn::backend::Remote;
            $body
        }
        #[cfg(feature = "tch")]
        #[allow(deprecated, reason = "burn deprecates its whole LibTorch back end")]
        {
            type $B = burn::backend::LibTorch;
            $body
        }
        #[cfg(feature = "flex")]
        {
            type $B = burn::backend::Flex;
            $body
        }
    };
}

pub(super) use for_each_backend;

/// The autodiff graph of a backward pass: the id of each node that the pass will reach, with its tracked parents.
pub(super) struct Graph(pub(super) Vec<(u64, Vec<u64>)>);

impl Graph {
    /// Parses the checkpointer's `Debug` text into the autodiff graph of the backward pass from the node `root`.
    pub(super) fn of(checkpointer: &Checkpointer, root: u64) -> Self {
        Self::read(&format!("{checkpointer:?}"), root)
    }

    fn read(text: &str, root: u64) -> Self {
        let tree = text.rsplit_once("node_tree").map_or("", |(_, tree)| tree);
        let node = |text: &str| {
            let mut ids = text.split(' ').filter_map(|word| word.parse().ok());
            Some((ids.next()?, ids.collect()))
        };
        let nodes: Vec<(u64, Vec<u64>)> = tree.split(']').filter_map(node).collect();
        // Checks that the text was parsed correctly: the root must have one parent, and every node must be newer than
        // its parents.
        let has_root = (nodes.iter()).any(|(node, parents)| *node == root && parents.len() == 1);
        let is_ordered = |(node, parents): &(u64, Vec<u64>)| parents.iter().all(|id| id < node);
        if !has_root || !nodes.iter().all(is_ordered) {
            unknown_text("the graph of a backward pass", text);
        }
        Self(nodes)
    }

    /// Maps each autodiff node to the nodes that take it as an input, once for each use. The flag says whether that
    /// consumer has no other tracked input.
    pub(super) fn users(&self) -> HashMap<u64, Vec<(u64, bool)>> {
        let uses = self.0.iter().flat_map(|(node, parents)| {
            let user = (*node, parents.len() == 1);
            parents.iter().map(move |parent| (*parent, user))
        });
        uses.into_group_map()
    }
}

/// A trainable parameter, with functions that read and replace any gradient of its back end during a backward pass.
#[derive(Clone)]
pub(super) struct Leaf {
    pub(super) entry: usize,
    pub(super) shape: Shape,
    pub(super) peek: fn(&Container, u64) -> Option<AnyTensor>,
    /// Replaces the gradient of a node, or removes it when given `None`.
    pub(super) put: fn(&mut Container, u64, Option<Flat>),
}

impl Leaf {
    /// Returns the trainable parameters of `module` by node id, except those whose back end is not enabled on this
    /// crate.
    pub(super) fn all<M: Module>(module: &M) -> HashMap<u64, Self> {
        let mut finder = Finder::default();
        module.visit(&mut finder);
        finder.found
    }

    /// Whether `shape` is this parameter's shape with one or more leading dimensions of 1 added.
    pub(super) fn is_viewed_as(&self, shape: &Shape) -> bool {
        let leading = shape.as_slice().strip_suffix(self.shape.as_slice());
        leading.is_some_and(|leading| !leading.is_empty() && leading.iter().all(|&len| len == 1))
    }
}

#[derive(Default)]
struct Finder {
    found: HashMap<u64, Leaf>,
    entries: usize,
}

impl ModuleVisitor for Finder {
    #[allow(unused, reason = "it depends on the features")]
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        use burn::backend::{Autodiff, TensorPrimitive};
        let entry = self.entries;
        self.entries += 1;
        if !param.is_require_grad() {
            return;
        }
        let value = param
            .val()
            .with_gradient_checkpointing_strategy(Default::default());
        for_each_backend!(|B| {
            if let Ok(value) = value.clone().try_into_primitive::<Autodiff<B>>() {
                let peek = |container: &Container, node| {
                    let grad = container.get::<TensorPrimitive<B>>(&node)?.tensor();
                    Some(Flat::from_primitive::<B>(grad).into())
                };
                let put = |container: &mut Container, node, grad: Option<Flat>| {
                    container.remove::<TensorPrimitive<B>>(&node);
                    if let Some(Ok(grad)) = grad.map(Flat::try_into_primitive::<B>) {
                        container.register(node, TensorPrimitive::<B>::Float(grad));
                    }
                };
                let leaf = Leaf {
                    entry,
                    shape: param.shape(),
                    peek,
                    put,
                };
                self.found.insert(value.id().value, leaf);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::Graph;
    use crate::compat::unknown_text::assert_stops;

    /// Each pass with overlap reads burn's real text, and would stop if that had changed.
    #[test]
    fn an_unknown_graph_is_not_taken_for_an_empty_one() {
        assert_stops(|| Graph::read("Checkpointer { .. }", 7));
        assert_stops(|| Graph::read("node_tree: {Id(7): [Id(6)]}", 7));
    }
}
