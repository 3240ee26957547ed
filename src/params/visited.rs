//! Every tensor that a visitor sees, of whatever kind: the floats in the order of the module's
//! layout, and then the ints and bools. A tensor's place in that list is its *position*.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::kind::Autodiff;
use burn::tensor::{Bool, Float, Int, Tensor};

use super::layout::{Layout, Role};
use crate::util::tensor::{AnyTensor, with_context};

/// A parameter or a running statistic, as it is in its module.
#[derive(Clone)]
pub(crate) struct Visited {
    pub(crate) id: ParamId,
    pub(crate) tensor: AnyTensor,
}

pub(crate) fn visited_tensors<M: Module>(module: &M) -> Vec<Visited> {
    Lister::default().list(module)
}

/// Returns the running statistics of `module`, after applying their pending updates. Each comes with its index among
/// the module's float tensors.
pub(crate) fn read_state<M: Module>(module: &M, layout: &Layout) -> Vec<(usize, AnyTensor)> {
    let tensors = visited_tensors(&module.valid()).into_iter().enumerate();
    let is_state =
        |index: usize| (layout.entries.get(index)).is_some_and(|e| e.role == Role::Statistic);
    let state = tensors.filter(|(index, _)| is_state(*index));
    state.map(|(index, found)| (index, found.tensor)).collect()
}

/// Replaces each tensor of `module` for which `new(position)` returns one. Positions count the module's `floats` float
/// tensors first, and then its ints and bools. A new tensor keeps its own shape. Unless it is already in an autodiff
/// graph, it takes the autodiff settings of the old tensor.
pub(crate) fn replace_tensors<M: Module>(
    module: M,
    floats: usize,
    mut new: impl FnMut(usize) -> Option<AnyTensor>,
) -> M {
    module.map(&mut Replacer {
        next_float: 0,
        next_other: floats,
        new: &mut new,
    })
}

#[derive(Default)]
pub(super) struct Lister {
    /// Whether each tensor is listed as it is saved, after its parameter's save mapper.
    pub(super) as_saved: bool,
    floats: Vec<Visited>,
    others: Vec<Visited>,
}

impl Lister {
    pub(super) fn list<M: Module>(mut self, module: &M) -> Vec<Visited> {
        module.visit(&mut self);
        self.floats.append(&mut self.others);
        self.floats
    }
}

macro_rules! list {
    ($visit:ident, $Kind:ty, $list:ident) => {
        fn $visit<const D: usize>(&mut self, param: &Param<Tensor<D, $Kind>>) {
            let saved = self.as_saved.then(|| param.transform_for_save());
            let (id, tensor) = (param.id, saved.as_ref().unwrap_or(param).val().into());
            self.$list.push(Visited { id, tensor });
        }
    };
}

impl ModuleVisitor for Lister {
    list!(visit_float, Float, floats);
    list!(visit_int, Int, others);
    list!(visit_bool, Bool, others);
}

struct Replacer<'a> {
    next_float: usize,
    next_other: usize,
    new: &'a mut dyn FnMut(usize) -> Option<AnyTensor>,
}

fn in_place_of<const D: usize, K: Autodiff>(old: &Tensor<D, K>, new: AnyTensor) -> Tensor<D, K> {
    match new.is_tracked() {
        true => new.into_typed(),
        false => with_context(new.into_typed(), &old.device()),
    }
}

macro_rules! replace {
    ($map:ident, $Kind:ty, $next:ident) => {
        fn $map<const D: usize>(
            &mut self,
            param: Param<Tensor<D, $Kind>>,
        ) -> Param<Tensor<D, $Kind>> {
            self.$next += 1;
            match (self.new)(self.$next - 1) {
                Some(new) => param.map(|old| in_place_of(&old, new)),
                None => param,
            }
        }
    };
}

impl ModuleMapper for Replacer<'_> {
    replace!(map_float, Float, next_float);
    replace!(map_int, Int, next_other);
    replace!(map_bool, Bool, next_other);
}
