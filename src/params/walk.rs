//! Reading and replacing a module's float tensors by their index in its layout.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Gradients, Tensor};

use super::layout::{Entry, Layout, Role};
use crate::compat::{Late, proxy};
use crate::util::tensor::{Flat, flatten, with_context};

/// An optional flattened tensor, such as a weight or a gradient, for each float tensor of a module, in visiting order.
pub(crate) type Values = Vec<Option<Flat>>;

/// How `edit` changes one float tensor of a module.
#[derive(Clone)]
pub(crate) enum Edit {
    Keep,
    /// Keeps the value, as a new leaf in an autodiff graph of its own.
    Leaf,
    /// Keeps the value, but stops tracking its gradient.
    Detach,
    /// Replaces the value with this tensor, which takes the old autodiff settings but requires no gradient.
    Set(Flat),
    /// Replaces the value with this tensor, which requires a gradient if the old value did.
    Update(Flat),
    /// Replaces the value of a trainable parameter with a tensor that is still being transferred. The wait for it is
    /// put off until the parameter is used.
    Late(Late),
}

/// Applies the edit `choose(index)` to each float tensor of `module`, in visiting order. Clones of a module share its
/// running statistics, so an edit of those changes every clone.
pub(crate) fn edit<M: Module>(module: M, choose: impl FnMut(usize) -> Edit) -> M {
    module.map(&mut Editor(&mut (0..).map(choose)))
}

/// Replaces each float tensor of `module` for which `values` holds a tensor, and keeps the others.
pub(crate) fn overwrite<M: Module>(module: M, mut values: Values) -> M {
    edit(module, |index| {
        values[index].take().map_or(Edit::Keep, Edit::Update)
    })
}

/// Returns the float tensors of `module` whose index is `wanted`, flattened and without autodiff.
pub(crate) fn read<M: Module>(module: &M, wanted: impl Fn(usize) -> bool) -> Values {
    visit(module, Action::Read(&wanted))
}

/// Returns the float tensors of `module` whose index is `wanted`, flattened and with autodiff. Each autodiff leaf among
/// them is replaced by a proxy, which has the leaf's value in a separate autodiff graph.
pub(crate) fn proxies<M: Module>(module: &M, wanted: impl Fn(usize) -> bool) -> Values {
    visit(module, Action::Proxy(&wanted))
}

/// Returns the weights of `module` whose type changes under the compute type `dtype`, cast to that type. Running
/// statistics and quantized tensors are left out.
pub(crate) fn cast_weights<M: Module>(module: &M, layout: &Layout, dtype: DType) -> Values {
    let is_cast = |entry: &Entry| {
        let is_weight = entry.role != Role::Statistic && entry.dtype.is_float();
        is_weight && entry.dtype != entry.type_under(Some(dtype))
    };
    let values = read(module, |index| is_cast(&layout.entries[index]));
    Vec::from_iter(values.into_iter().map(|value| Some(value?.cast(dtype))))
}

/// The gradients that a backward pass left for the leaves of `module`.
pub(crate) fn collect_gradients<M: Module>(module: &M, grads: Gradients) -> Values {
    take_gradients(module, GradientsParams::from_grads(grads, module))
}

/// Returns the gradient in `grads` of each float tensor of `module`, flattened, in visiting order.
pub(crate) fn take_gradients<M: Module>(module: &M, mut grads: GradientsParams) -> Values {
    visit(module, Action::Take(&mut grads))
}

/// Turns flat gradients, one for each float tensor of `module` in visiting order, into the `GradientsParams` that an
/// optimizer takes.
pub(crate) fn register_gradients<M: Module>(module: &M, mut values: Values) -> GradientsParams {
    let mut grads = GradientsParams::new();
    visit(module, Action::Register(&mut values, &mut grads));
    grads
}

/// A module mapper that applies the iterator's next `Edit` to each float tensor that it meets.
struct Editor<'a>(&'a mut dyn Iterator<Item = Edit>);

impl ModuleMapper for Editor<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let set =
            |old: &Tensor<D>, new: Flat| with_context(new.reshape(old.shape()), &old.device());
        match self.0.next().unwrap_or(Edit::Keep) {
            Edit::Keep => param,
            // Turning gradients off and on makes a new autodiff node. `require_grad` alone would keep the node's id,
            // which every clone has too. Unlike `map`, `init_mapper` does not wait for a value that is still being
            // transferred.
            Edit::Leaf => param.init_mapper(|old| old.set_require_grad(false).require_grad()),
            Edit::Late(new) => new.replace(param),
            Edit::Detach => param.map(|old| old.set_require_grad(false)),
            Edit::Set(new) => param.map(|old| set(&old, new)),
            Edit::Update(new) => {
                param.map(|old| set(&old, new).set_require_grad(old.is_require_grad()))
            }
        }
    }
}

enum Action<'a> {
    Read(&'a dyn Fn(usize) -> bool),
    Proxy(&'a dyn Fn(usize) -> bool),
    Take(&'a mut GradientsParams),
    Register(&'a mut Values, &'a mut GradientsParams),
}

struct Reader<'a> {
    action: Action<'a>,
    found: Values,
}

fn visit<M: Module>(module: &M, action: Action<'_>) -> Values {
    let mut reader = Reader {
        action,
        found: Vec::new(),
    };
    module.visit(&mut reader);
    reader.found
}

impl ModuleVisitor for Reader<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let index = self.found.len();
        let found = match &mut self.action {
            Action::Read(wanted) => wanted(index).then(|| param.val().without_autodiff()),
            Action::Proxy(wanted) => wanted(index).then(|| proxy(param.val())),
            // A frozen clone shares its id with the parameter that trains, and must not take that parameter's gradient.
            Action::Take(_) if !param.is_require_grad() => None,
            Action::Take(grads) => grads.remove::<D>(param.id),
            Action::Register(values, grads) => {
                if let Some(grad) = values[index].take() {
                    grads.register::<D>(param.id, grad.reshape(param.shape()));
                }
                None
            }
        };
        self.found.push(found.map(flatten));
    }
}
