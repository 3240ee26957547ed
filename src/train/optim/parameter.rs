//! The description of a trainable parameter that the optimizer needs: its id, path, shape and type.

use std::ops::Range;

use burn::module::{Module, ParamId};
use burn::tensor::{DType, Shape};
use itertools::izip;

use crate::compat::ParamName;
use crate::error::Error;
use crate::params::{Layout, Role, places};

/// A trainable parameter.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Parameter {
    /// The parameter's index among the module's float tensors.
    pub(crate) entry: usize,
    pub(crate) id: ParamId,
    pub(crate) path: String,
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
}

impl Parameter {
    /// The trainable parameters of `module`, in the order of `layout`, which lists the module's float tensors.
    pub(super) fn all<M: Module>(module: &M, layout: &Layout) -> Vec<Self> {
        izip!(0.., places(module), &layout.entries)
            .filter(|(_, _, of)| of.role == Role::Trainable)
            .map(|(entry, place, of)| Self {
                entry,
                id: of.id,
                path: place.path,
                shape: place.shape,
                dtype: of.dtype,
            })
            .collect()
    }

    pub(super) fn name(&self) -> ParamName<'_> {
        let (id, path) = (self.id, &*self.path);
        ParamName { id, path }
    }

    /// The shape in which the optimizer sees the elements `range`: the parameter's own shape if `range` covers all of
    /// it, and a flat shape otherwise.
    pub(super) fn shape_of(&self, range: &Range<usize>) -> Shape {
        match range.len() == self.shape.num_elements() {
            true => self.shape.clone(),
            false => Shape::new([range.len()]),
        }
    }

    pub(super) fn resized(&self) -> Error {
        Error::config(format!(
            "the optimizer has state of another shape for `{}`, which is now {:?}; give a \
             parameter a new `ParamId` when you resize it",
            self.path,
            self.shape.as_slice()
        ))
    }
}
