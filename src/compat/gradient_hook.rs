//! Seeing each parameter's gradient while the backward pass still runs.
//!
//! burn has no hook on a parameter. But its distributed backward pass has one that is called whenever a
//! gradient is added to any node of the graph, with the container that holds them all. A node's gradient
//! can be taken from there only under the name of its back end.
//!
//! A backward pass runs by depth, so the step of an operation on a leaf runs last of all. And `Linear` begins by
//! giving its weight leading dimensions of 1 wherever the input has more than two, so a transformer's gradients
//! would all come at the very end. They are there much earlier, as those of the *views*. The graph, which shows in
//! the checkpointer's `Debug` text, says which node alone uses a leaf, but not by which operation. So a view's
//! gradient is a guess, for the listener to check.

use std::collections::HashMap;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::grads::GradID;
use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::container::TensorContainer;
use burn::tensor::{Shape, Tensor};

use crate::tensor::{AnyTensor, Flat};

type Container = TensorContainer<GradID>;
type Peek = fn(&Container, &NodeId) -> Option<AnyTensor>;

/// What has happened to the gradient of an entry.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Event {
    Grown,
    /// That of what looks like its view has grown.
    Guessed,
    /// It has come, after guesses.
    Known,
}

/// It is told the index of an entry and an event, and can ask for that gradient so far.
type Callback = Box<dyn FnMut(usize, Event, &dyn Fn() -> Option<Flat>) + Send + Sync>;

struct Leaf {
    entry: usize,
    shape: Shape,
    peek: Peek,
    is_guessed: bool,
}

pub(crate) struct Listener {
    leaves: HashMap<u64, Leaf>,
    /// The nodes that alone use a matrix, and use nothing else, each with that leaf.
    only_users: HashMap<u64, u64>,
    entries: usize,
    callback: Callback,
}

impl Listener {
    /// It listens to the leaves of `module`, if their back end is one of this crate's features.
    pub(crate) fn new<M: Module>(module: &M, callback: Callback) -> Self {
        let mut listener = Self {
            leaves: HashMap::new(),
            only_users: HashMap::new(),
            entries: 0,
            callback,
        };
        module.visit(&mut listener);
        listener
    }

    /// Looks at the graph, before the pass begins.
    pub(super) fn survey(&mut self, checkpointer: &Checkpointer) {
        let text = format!("{checkpointer:?}");
        let tree = text.rsplit_once("node_tree").map_or("", |(_, tree)| tree);
        let mut users = HashMap::<_, Vec<_>>::new();
        // Each node is followed by the list of its parents.
        for node in tree.split(']') {
            let ids = Vec::from_iter(node.split(' ').filter_map(|word| word.parse::<u64>().ok()));
            let is_matrix = |id: &&u64| {
                self.leaves
                    .get(id)
                    .is_some_and(|leaf| leaf.shape.num_dims() > 1)
            };
            for leaf in ids.iter().skip(1).filter(is_matrix) {
                users
                    .entry(*leaf)
                    .or_default()
                    .push((ids[0], ids.len() - 1));
            }
        }
        let only = |(leaf, users): (u64, Vec<_>)| {
            matches!(users[..], [(_, 1)]).then(|| (users[0].0, leaf))
        };
        self.only_users = users.into_iter().filter_map(only).collect();
    }

    pub(super) fn on_register(&mut self, node: &NodeId, container: &Container) {
        let viewed = self.only_users.get(&node.value);
        let Some(leaf) = self.leaves.get_mut(viewed.unwrap_or(&node.value)) else {
            return;
        };
        let peek = leaf.peek;
        let event = match viewed {
            None if leaf.is_guessed => Event::Known,
            None => Event::Grown,
            Some(_)
                if peek(container, node)
                    .is_some_and(|grad| is_view(&grad.shape(), &leaf.shape)) =>
            {
                Event::Guessed
            }
            Some(_) => return,
        };
        leaf.is_guessed |= event == Event::Guessed;
        (self.callback)(leaf.entry, event, &|| {
            peek(container, node).map(AnyTensor::into_flat)
        });
    }
}

fn is_view(shape: &Shape, of: &Shape) -> bool {
    let leading = shape
        .as_slice()
        .strip_suffix(of.as_slice())
        .unwrap_or_default();
    !leading.is_empty() && leading.iter().all(|&len| len == 1)
}

impl ModuleVisitor for Listener {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let value = Some(param.val()).filter(Tensor::is_require_grad);
        if let Some((node, peek)) = value.and_then(node_of) {
            let leaf = Leaf {
                entry: self.entries,
                shape: param.shape(),
                peek,
                is_guessed: false,
            };
            self.leaves.insert(node.value, leaf);
        }
        self.entries += 1;
    }
}

#[allow(unused, reason = "it depends on the features")]
fn node_of<const D: usize>(leaf: Tensor<D>) -> Option<(NodeId, Peek)> {
    use burn::backend::{Autodiff, TensorPrimitive};
    let leaf = leaf.with_gradient_checkpointing_strategy(Default::default());
    macro_rules! try_on {
        ($B:ty) => {
            if let Ok(leaf) = leaf.clone().try_into_primitive::<Autodiff<$B>>() {
                let peek: Peek = |container, node| {
                    let grad = container.get::<TensorPrimitive<$B>>(&node.value)?.tensor();
                    Some(Flat::from_primitive::<$B>(grad).into())
                };
                return Some((leaf.id(), peek));
            }
        };
    }
    #[cfg(any(feature = "cuda", feature = "rocm", feature = "wgpu"))]
    try_on!(burn::backend::Cube);
    #[cfg(feature = "remote")]
    try_on!(burn::backend::Remote);
    #[cfg(feature = "tch")]
    #[allow(deprecated, reason = "burn deprecates its whole LibTorch back end")]
    {
        try_on!(burn::backend::LibTorch);
    }
    #[cfg(feature = "flex")]
    try_on!(burn::backend::Flex);
    None
}
