//! Every tensor that a visitor sees, of whatever kind: the floats in the order of the module's
//! layout, and then the ints and bools. A tensor's place in that list is its *position*.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::kind::Autodiff;
use burn::tensor::{Bool, Int, Tensor};

use super::layout::{Layout, Role};
use crate::util::tensor::{AnyTensor, with_context};

/// A parameter or a running statistic, as it is in its module.
#[derive(Clone)]
pub(crate) struct Visited {
    pub(crate) id: ParamId,
    pub(crate) tensor: AnyTensor,
}

pub(crate) fn visited_tensors<M: Module>(module: &M) -> Vec<Visited> {
    let mut lister = Lister::default();
    module.visit(&mut lister);
    lister.floats.append(&mut lister.others);
    lister.floats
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
struct Lister {
    floats: Vec<Visited>,
    others: Vec<Visited>,
}

impl ModuleVisitor for Lister {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (id, tensor) = (param.id, AnyTensor::from(param.val()));
        self.floats.push(Visited { id, tensor });
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        let (id, tensor) = (param.id, AnyTensor::from(param.val()));
        self.others.push(Visited { id, tensor });
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        let (id, tensor) = (param.id, AnyTensor::from(param.val()));
        self.others.push(Visited { id, tensor });
    }
}

struct Replacer<'a> {
    next_float: usize,
    next_other: usize,
    new: &'a mut dyn FnMut(usize) -> Option<AnyTensor>,
}

fn in_place_of<const D: usize, K: Autodiff>(old: &Tensor<D, K>, new: AnyTensor) -> Tensor<D, K> {
    let shape = new.shape();
    match new.is_tracked() {
        true => new.into_tensor(shape),
        false => with_context(new.into_tensor(shape), &old.device()),
    }
}

macro_rules! replace {
    ($replacer:ident.$next:ident, $param:ident) => {{
        $replacer.$next += 1;
        match ($replacer.new)($replacer.$next - 1) {
            Some(new) => $param.map(|old| in_place_of(&old, new)),
            None => $param,
        }
    }};
}

impl ModuleMapper for Replacer<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        replace!(self.next_float, param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        replace!(self.next_other, param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        replace!(self.next_other, param)
    }
}
