//! Copying a module so that the copy shares no running statistics with the original.
//!
//! A plain clone shares its running statistics with the original, and `map`, `fork` and `to_device`
//! write through to both. Only `valid` and `train` make new ones, but they also lose checkpointing
//! and wake layers that were left in validation mode. So each parameter and flag is put back.

use std::any::Any;
use std::collections::VecDeque;

use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param, ParameterValue};
use burn::tensor::{Bool, Int, Tensor};

use crate::util::tensor::is_checkpointing;

/// A clone of `module` that shares no running statistics with it.
pub(crate) fn isolate<M: Module>(module: &M) -> M {
    // `Module::valid` makes new running statistics. It comes first because it also applies their pending updates, which
    // the visitor then reads.
    let fresh = module.valid();
    let mut originals = Originals::default();
    module.visit(&mut originals);
    // `train` is called for hand-written modules that keep a mode of their own. It is skipped under checkpointing,
    // since it would give constant tensors the default strategy, and an operation cannot mix two strategies. Tensors
    // without autodiff mix with any strategy.
    let wake = originals.autodiff && !originals.checkpointing;
    let fresh = if wake { fresh.train() } else { fresh };
    fresh.map(&mut originals)
}

#[derive(Default)]
struct Originals {
    params: VecDeque<Box<dyn Any>>,
    autodiff: bool,
    checkpointing: bool,
}

impl Originals {
    fn keep<T: ParameterValue + 'static>(&mut self, param: &Param<T>) {
        self.params.push_back(Box::new(param.clone()));
    }

    fn restore<T: ParameterValue + 'static>(&mut self) -> Param<T> {
        let original = self.params.pop_front().and_then(|any| any.downcast().ok());
        *original.expect("a module's `map` and `visit` meet the same fields in the same order")
    }
}

impl ModuleVisitor for Originals {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let device = param.device();
        self.autodiff |= device.is_autodiff();
        self.checkpointing |= is_checkpointing(&device);
        self.keep(param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.keep(param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.keep(param);
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.keep(flag);
    }
}

impl ModuleMapper for Originals {
    fn map_float<const D: usize>(&mut self, _: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.restore()
    }

    fn map_int<const D: usize>(&mut self, _: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.restore()
    }

    fn map_bool<const D: usize>(&mut self, _: Param<Tensor<D, Bool>>) -> Param<Tensor<D, Bool>> {
        self.restore()
    }

    fn map_flag(&mut self, _: Param<Flag>) -> Param<Flag> {
        self.restore()
    }
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::module::RunningState;
    use burn::tensor::{Device, Tensor};

    use crate::params::overwrite;

    #[test]
    fn a_plain_clone_still_shares_its_running_statistics() {
        let original = RunningState::new(Tensor::<1>::zeros([1], &Device::flex()));
        let one = || vec![Some(Tensor::ones([1], &Device::flex()))];
        overwrite(super::isolate(&original), one());
        assert_eq!(original.value().into_scalar::<f32>(), 0.0);
        overwrite(original.clone(), one());
        assert_eq!(original.value().into_scalar::<f32>(), 1.0);
    }
}
