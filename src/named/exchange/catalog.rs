//! `Catalog`, which lists a module's tensors with the paths and shapes that they have in its record.

use std::collections::HashMap;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Shape, Tensor, TensorData};

use super::NamedTensors;
use crate::compat::free_dead_graphs;
use crate::device::transport::Transport;
use crate::error::Error;
use crate::params::{Layout, Place, Role, Values, places, visited_tensors};
use crate::util::tensor::{AnyTensor, Flat, flatten};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Category {
    Parameter,
    Frozen,
    Buffer,
}

pub(super) struct Listed {
    pub(super) id: ParamId,
    pub(super) place: Place,
    pub(super) kind: Category,
    pub(super) dtype: DType,
    pub(super) form: Box<dyn ErasedParam>,
}

pub(super) struct Catalog {
    /// The module's float parameters and running statistics, in the order in which a module visitor meets them.
    pub(super) items: Vec<Listed>,
    /// The module's int and bool parameters.
    pub(super) others: Vec<(Place, AnyTensor)>,
}

impl Catalog {
    pub(super) fn of<M: Module>(module: &M) -> Self {
        let layout = Layout::of(module);
        let mut forms = ErasedParams(Vec::new());
        module.visit(&mut forms);
        let mut places = places(module);
        let others = places.split_off(layout.entries.len()).into_iter();
        let tensors = visited_tensors(module).into_iter().skip(places.len());
        let found = layout.entries.iter().zip(places).zip(forms.0);
        let items = found.map(|((entry, place), form)| Listed {
            kind: match entry.role {
                Role::Statistic => Category::Buffer,
                Role::Trainable => Category::Parameter,
                _ if entry.dtype.is_float() && form.would_train() => Category::Parameter,
                _ => Category::Frozen,
            },
            id: entry.id,
            dtype: entry.dtype,
            place,
            form,
        });
        let items = items.collect();
        // Checking above whether each tensor is trainable has created an autodiff leaf for it. Only a backward pass
        // would free those leaves, and a process that only does inference never runs one, so they are freed here.
        if let Some(home) = module.devices().first() {
            free_dead_graphs(home);
        }
        Self {
            items,
            others: others.zip(tensors.map(|found| found.tensor)).collect(),
        }
    }

    /// Returns the path of every tensor: first the float `items`, then the int and bool `others`.
    pub(super) fn paths(&self) -> impl Iterator<Item = &str> {
        let items = self.items.iter().map(|item| &item.place);
        let others = self.others.iter().map(|(place, _)| place);
        items.chain(others).map(|place| place.path.as_str())
    }

    /// Maps each tensor's path, such as `layers.0.weight`, to its index in the order of `paths()`.
    pub(super) fn positions(&self) -> HashMap<&str, usize> {
        self.paths().zip(0..).collect()
    }

    /// The trainable parameters.
    pub(super) fn parameters(&self) -> impl Iterator<Item = &Listed> {
        (self.items.iter()).filter(|item| item.kind == Category::Parameter)
    }

    pub(super) fn export(&self, values: Values) -> Result<NamedTensors, Error> {
        let given = self.items.iter().zip(values);
        let given = given.filter_map(|(item, value)| Some((item, value?)));
        given
            .map(|(item, value)| Ok((item.place.path.clone(), item.form.save(value)?)))
            .collect()
    }
}

/// A float parameter with its number of dimensions erased, which converts values to and from the memory layout in which
/// burn saves them. That layout may differ from the one in memory, as for the weight of a `Linear` with
/// `LinearLayout::Col`.
pub(super) trait ErasedParam {
    /// Whether the parameter would be trainable after `train()`. In validation mode, every parameter looks frozen.
    fn would_train(&self) -> bool;
    fn saved_shape(&self) -> Shape;
    /// Whether the parameter is a matrix that is transposed when it is saved.
    fn saves_transposed(&self) -> bool;
    fn save(&self, value: Flat) -> Result<TensorData, Error>;
    fn load(&self, data: TensorData) -> Flat;
    fn gradient(&self, grads: &GradientsParams) -> Option<Flat>;
}

impl<const D: usize> ErasedParam for Param<Tensor<D>> {
    fn would_train(&self) -> bool {
        self.valid().train().is_require_grad()
    }

    fn saved_shape(&self) -> Shape {
        self.valid().transform_for_save().shape()
    }

    fn saves_transposed(&self) -> bool {
        let wide: [usize; D] = std::array::from_fn(|dim| dim + 1);
        let probe = self.valid().map(|old| Tensor::zeros(wide, &old.device()));
        probe.transform_for_save().dims() != wide
    }

    fn save(&self, value: Flat) -> Result<TensorData, Error> {
        let (_, _, mapper) = self.clone().consume();
        Transport::default().read(mapper.on_save(value.reshape(self.shape())))
    }

    fn load(&self, data: TensorData) -> Flat {
        let (_, _, mapper) = self.clone().consume();
        let device = self.device().without_autodiff();
        flatten(mapper.on_load(Tensor::from_data(data, (&device, self.dtype()))))
    }

    fn gradient(&self, grads: &GradientsParams) -> Option<Flat> {
        grads.get::<D>(self.id).map(flatten)
    }
}

struct ErasedParams(Vec<Box<dyn ErasedParam>>);

impl ModuleVisitor for ErasedParams {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.push(Box::new(param.clone()));
    }
}
