//! An optimizer's step on one parameter.
//!
//! burn's optimizers step on a whole module. So a parameter is stepped in a module of its own, under the path that
//! groups and learning rates know it by.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::{Device, Shape, Tensor};

use crate::util::tensor::{Flat, flatten, with_ndim};

/// Runs one optimizer step on the parameter `id`, which has this `shape` and `path` in its module, and returns its new
/// value. `operands` are the flattened value and gradient.
pub(crate) fn step_parameter(
    optimizer: &mut ModuleOptimizer,
    lr: &ModuleLearningRate,
    (id, path): (ParamId, &str),
    shape: &Shape,
    operands: [Flat; 2],
) -> Flat {
    with_ndim!(shape.num_dims(), |D| {
        let [value, grad] = operands.map(|flat| flat.reshape::<D, _>(shape.clone()));
        let mut grads = GradientsParams::new();
        grads.register(id, grad);
        let (path, param) = (path.to_owned(), Param::initialized(id, value.autodiff()));
        let stepped = optimizer.step(lr.clone(), AtPath { path, param }, grads);
        flatten(stepped.param.into_value().without_autodiff())
    })
}

#[derive(Clone, Debug)]
struct AtPath<const D: usize> {
    path: String,
    param: Param<Tensor<D>>,
}

/// An optimizer calls only `map`, so the other methods do nothing.
impl<const D: usize> Module for AtPath<D> {
    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        mapper.enter_module(&self.path, "");
        self.param = mapper.map_float(self.param);
        mapper.exit_module(&self.path, "");
        self
    }

    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn fork(self, _: &Device) -> Self {
        self
    }

    fn to_device(self, _: &Device) -> Self {
        self
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn materialize(self) -> Self {
        self
    }
}
