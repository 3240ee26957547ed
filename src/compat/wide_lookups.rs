//! Adding up an embedding's gradient in f32.
//!
//! burn adds the rows of an embedding lookup's gradient in that gradient's type, and in bf16 a sum stops growing after
//! 256 equal terms. So the gradient is widened just before the lookup's own backward step. A lookup is recognised as a
//! node with three dimensions whose only tracked input is a matrix. Any other such node only reshapes.
//!
//! burn cannot add gradients of two types. So a gradient is widened only after its last term has been added. A table
//! that is used several times, such as a tied embedding, has its gradient summed outside burn's gradient container.

use std::collections::{HashMap, HashSet};

use burn::module::Module;
use burn::tensor::Shape;

use super::graph::{Container, Graph, Leaf};
use crate::util::tensor::{AnyTensor, Flat, widen};

pub(crate) struct WideLookups {
    leaves: HashMap<u64, Leaf>,
    /// The autodiff nodes that may be embedding lookups, each with the node of its embedding table, and the number of
    /// contributions to its gradient that are still to come.
    lookups: HashMap<u64, (u64, usize)>,
    /// The nodes of the embedding tables that the graph uses several times.
    tied: HashSet<u64>,
    /// The gradients of embedding tables with several uses, summed here in f32 since burn would sum them in half
    /// precision. The key is the table's index among the module's float tensors.
    pub(crate) aside: HashMap<usize, Flat>,
    /// The autodiff node and the shape of each sharded weight that the forward pass has gathered.
    fetched: Vec<(u64, Shape)>,
}

impl WideLookups {
    pub(crate) fn new<M: Module>(module: &M, fetched: Vec<(u64, Shape)>) -> Self {
        let mut leaves = Leaf::all(module);
        leaves.retain(|_, leaf| leaf.shape.num_dims() == 2);
        Self {
            leaves,
            lookups: HashMap::new(),
            tied: HashSet::new(),
            aside: HashMap::new(),
            fetched,
        }
    }

    /// Before the backward pass runs, finds the nodes that may be embedding lookups, and the tables with several uses.
    pub(super) fn survey(&mut self, graph: &Graph) {
        let users = graph.users();
        // Each use of a sharded weight is an autodiff node of its own, which may be an embedding table too. It borrows
        // any other parameter's functions for reading and replacing gradients, since they depend only on the back end.
        if let Some(other) = self.leaves.values().next().cloned() {
            for (node, shape) in self.fetched.drain(..) {
                if shape.num_dims() == 2 && users.get(&node).is_some_and(|users| users.len() == 1) {
                    self.leaves.insert(node, Leaf { shape, ..other });
                }
            }
        }
        for (table, own) in users.iter().filter(|(id, _)| self.leaves.contains_key(id)) {
            for &(node, _) in own.iter().filter(|(_, is_only_input)| *is_only_input) {
                let terms = users.get(&node).map_or(0, Vec::len);
                self.lookups.insert(node, (*table, terms));
                self.tied.extend((own.len() > 1).then_some(*table));
            }
        }
    }

    /// Casts an embedding lookup's gradient to f32 once it is complete. If `node` is an embedding table with several
    /// uses, takes the new contribution out of burn's `container`, adds it to an f32 sum, and returns that sum.
    pub(super) fn on_register(&mut self, node: u64, container: &mut Container) -> Option<Flat> {
        if let Some((table, left)) = self.lookups.get_mut(&node) {
            *left = left.checked_sub(1)?;
            let table = Some(&self.leaves[table]).filter(|_| *left == 0)?;
            let grad = (table.peek)(container, node)?;
            let shape = grad.shape();
            if shape.num_dims() == 3 && shape[2] == table.shape[1] && !table.is_viewed_as(&shape) {
                let wide = AnyTensor::from(widen(grad.into_flat())).reshape(shape);
                (table.put)(container, node, Some(wide.into_typed()));
            }
            return None;
        }
        self.tied.get(&node)?;
        let table = &self.leaves[&node];
        let term = widen((table.peek)(container, node)?.into_flat());
        (table.put)(container, node, None);
        let sum = match self.aside.remove(&table.entry) {
            Some(sum) => sum + term,
            None => term,
        };
        self.aside.insert(table.entry, sum.clone());
        Some(sum)
    }
}
