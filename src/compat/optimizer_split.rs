//! An optimizer for each parameter.
//!
//! burn's `ModuleOptimizer` keeps the state of all parameters to itself. Its records could divide
//! it, but `load_record` puts all state on the default device, in that device's float type. So the
//! state is divided where it lies: `with_group` drops that of the parameters which the new group
//! matches. And an optimizer steps on a whole module, so a parameter is stepped in a module of its
//! own, under the path that groups and learning rates know it by.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamGroup, ParamId};
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::tensor::{Device, Shape, Tensor};

use crate::tensor::{Flat, flatten, with_ndim};

/// `optimizer` without the state of `group`. It must not step on those parameters again.
fn without(optimizer: ModuleOptimizer, group: ParamGroup) -> ModuleOptimizer {
    optimizer.with_group(group, SgdConfig::new().build(), None)
}

/// Takes one optimizer for each of `ids` out of `rest`, with that parameter's state alone.
pub(crate) fn split_off(rest: &mut ModuleOptimizer, ids: &[ParamId]) -> Vec<ModuleOptimizer> {
    // By halves, since each clone copies all the state that is left.
    fn divide(optimizer: ModuleOptimizer, ids: &[ParamId]) -> Vec<ModuleOptimizer> {
        if ids.len() <= 1 {
            return vec![optimizer; ids.len()];
        }
        let (left, right) = ids.split_at(ids.len() / 2);
        let half = |keep, drop: &[ParamId]| {
            divide(
                without(optimizer.clone(), ParamGroup::from_ids(drop.to_vec())),
                keep,
            )
        };
        [half(left, right), half(right, left)]
            .into_iter()
            .flatten()
            .collect()
    }
    if ids.is_empty() {
        return Vec::new();
    }
    let group = ParamGroup::from_ids(ids.to_vec());
    let taken = without(rest.clone(), ParamGroup::all().exclude(group.clone()));
    *rest = without(rest.clone(), group);
    divide(taken, ids)
}

/// The new value of the parameter `id`, which has this `shape` and stands at `path` in its module.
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

/// An optimizer calls only `map`.
impl<const D: usize> Module for AtPath<D> {
    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        mapper.enter_module(&self.path, "");
        self.param = mapper.map_float(self.param);
        mapper.exit_module(&self.path, "");
        self
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.param.visit(visitor);
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.param.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self {
            param: self.param.fork(device),
            ..self
        }
    }

    fn to_device(self, device: &Device) -> Self {
        Self {
            param: self.param.to_device(device),
            ..self
        }
    }

    fn train(self) -> Self {
        Self {
            param: self.param.train(),
            ..self
        }
    }

    fn valid(&self) -> Self {
        Self {
            param: self.param.valid(),
            path: self.path.clone(),
        }
    }

    fn materialize(self) -> Self {
        self
    }
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::optim::AdamConfig;
    use burn::tensor::DType;

    use super::*;

    #[test]
    fn a_record_still_loses_the_type_of_the_state_and_a_split_does_not() {
        let ones = || Tensor::<1>::ones([1], (&Device::flex(), DType::F64));
        let ids = [(); 3].map(|()| ParamId::new());
        let step = |optimizer: &mut _, id| {
            step_parameter(
                optimizer,
                &0.1.into(),
                (id, "w"),
                &[1].into(),
                [ones(), ones()],
            )
        };
        let mut all = AdamConfig::new().init();
        ids.iter().for_each(|&id| drop(step(&mut all, id)));

        let mut loaded = AdamConfig::new().init().load_record(all.to_record());
        assert!(crate::error::catch(|| step(&mut loaded, ids[0])).is_err());

        let mut parts = split_off(&mut all, &ids[..2]);
        assert_eq!(step(&mut parts[0], ids[0]).dtype(), DType::F64);
        assert!(
            parts
                .iter()
                .chain([&all])
                .all(|part| part.to_record().len() == 2)
        );
    }
}
