//! An optimizer's step on one parameter.
//!
//! burn's optimizers step on a whole module. So a parameter is stepped in a module of its own, under the path that
//! groups and learning rates know it by.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::tensor::{Shape, Tensor};

use crate::util::tensor::{Flat, flatten, with_ndim};

/// The id and the path by which an optimizer's groups and learning rates know a parameter.
#[derive(Clone, Copy)]
pub(crate) struct ParamName<'a> {
    pub(crate) id: ParamId,
    pub(crate) path: &'a str,
}

/// Runs one optimizer step on a parameter of this `shape`, and returns its new value. `value`, `grad` and the result
/// are flat.
pub(crate) fn step_parameter(
    optimizer: &mut ModuleOptimizer,
    lr: f64,
    name: ParamName<'_>,
    shape: &Shape,
    value: Flat,
    grad: Flat,
) -> Flat {
    with_ndim!(shape.num_dims(), |D| {
        let [value, grad] = [value, grad].map(|flat| flat.reshape::<D, _>(shape.clone()));
        let mut grads = GradientsParams::new();
        grads.register(name.id, grad);
        let path = name.path.to_owned();
        let param = Param::initialized(name.id, value.autodiff());
        let stepped = optimizer.step(lr, AtPath { path, param }, grads);
        flatten(stepped.param.into_value().without_autodiff())
    })
}

#[derive(Clone, Debug)]
struct AtPath<const D: usize> {
    path: String,
    param: Param<Tensor<D>>,
}

/// Implements the methods of `Module` that move, wake or merge tensors, for a module whose tensors they must not reach.
macro_rules! leave_unchanged {
    () => {
        fn collect_devices(&self, devices: burn::module::Devices) -> burn::module::Devices {
            devices
        }

        fn fork(self, _: &burn::tensor::Device) -> Self {
            self
        }

        fn to_device(self, _: &burn::tensor::Device) -> Self {
            self
        }

        fn train(self) -> Self {
            self
        }

        fn materialize(self) -> Self {
            self
        }
    };
}
pub(crate) use leave_unchanged;

/// An optimizer calls only `map`, so the other methods do nothing.
impl<const D: usize> Module for AtPath<D> {
    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        mapper.enter_module(&self.path, "");
        self.param = mapper.map_float(self.param);
        mapper.exit_module(&self.path, "");
        self
    }

    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    fn valid(&self) -> Self {
        self.clone()
    }

    leave_unchanged!();
}
