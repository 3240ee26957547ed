//! Seeing each parameter's gradient while the backward pass still runs.
//!
//! burn has no hook on a parameter. But its distributed backward pass has a hook that is called whenever a gradient is
//! added to any node of the graph, with the container that holds all gradients.
//!
//! A backward pass runs by depth, so the step of an operation on a leaf runs last of all. And `Linear` begins by
//! giving its weight leading dimensions of 1 wherever the input has more than two, so a transformer's gradients
//! would all come at the very end. They are there much earlier, as those of the *views*. The graph says which node
//! alone uses a leaf, but not by which operation. So a view's gradient is a guess, for the listener to check.

use std::collections::{HashMap, HashSet};

use burn::module::Module;

use super::graph::{Container, Graph, Leaf};
use crate::util::tensor::{AnyTensor, Flat};

/// What has just happened to a parameter's gradient during a backward pass.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Event {
    /// The backward pass has added a contribution to the parameter's own gradient.
    Grown,
    /// A contribution was added to the gradient of a node that seems to be a reshaped view of the parameter. That gives
    /// the parameter's likely gradient early, but it must be checked against the real one.
    Guessed,
    /// A contribution was added to the parameter's own gradient, which until now was only inferred from the gradient of
    /// a reshaped view.
    Known,
}

/// Called whenever a parameter's gradient grows during the backward pass. It receives the parameter's index among the
/// module's float tensors, what has happened, and a function that returns the gradient accumulated so far.
type Callback = Box<dyn FnMut(usize, Event, &dyn Fn() -> Option<Flat>) + Send + Sync>;

pub(crate) struct Listener {
    leaves: HashMap<u64, Leaf>,
    /// The autodiff nodes that may be reshaped views of a parameter, each mapped to that parameter's node. Such a node
    /// is the only consumer of a parameter with two or more dimensions, and has no other tracked input.
    only_users: HashMap<u64, u64>,
    guessed: HashSet<usize>,
    callback: Callback,
}

impl Listener {
    pub(crate) fn new<M: Module>(module: &M, callback: Callback) -> Self {
        Self {
            leaves: Leaf::all(module),
            only_users: HashMap::new(),
            guessed: HashSet::new(),
            callback,
        }
    }

    /// Before the backward pass runs, finds the nodes that may be reshaped views of parameters.
    pub(super) fn survey(&mut self, graph: &Graph) {
        let users = graph.users();
        for (id, leaf) in &self.leaves {
            if leaf.shape.num_dims() >= 2
                && let Some(&[(user, true)]) = users.get(id).map(Vec::as_slice)
            {
                self.only_users.insert(user, *id);
            }
        }
    }

    /// Tells the callback that `node` has received a gradient, if it is a parameter or a parameter's view. `aside` is
    /// the node's gradient so far, if that is accumulated outside `container`.
    pub(super) fn on_register(&mut self, node: u64, container: &Container, aside: Option<Flat>) {
        let viewed = self.only_users.get(&node);
        let Some(leaf) = self.leaves.get(viewed.unwrap_or(&node)) else {
            return;
        };
        let peek = || (leaf.peek)(container, node);
        let event = match viewed {
            None if self.guessed.contains(&leaf.entry) => Event::Known,
            None => Event::Grown,
            Some(_) if peek().is_some_and(|grad| leaf.is_viewed_as(&grad.shape())) => {
                Event::Guessed
            }
            Some(_) => return,
        };
        self.guessed
            .extend((event == Event::Guessed).then_some(leaf.entry));
        (self.callback)(leaf.entry, event, &|| {
            aside.clone().or_else(|| peek().map(AnyTensor::into_flat))
        });
    }
}
