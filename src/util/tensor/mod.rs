//! Tensors of any kind and any number of dimensions, and small operations that burn lacks.
//!
//! burn puts a tensor's kind and number of dimensions in its type. `AnyTensor` erases both, and `Flat` is a flattened
//! float tensor, so that the tensors of a module fit in one list and the code for them is compiled once.

mod any_tensor;
mod ops;
mod tensors;

pub(crate) use any_tensor::{AnyTensor, with_ndim};
pub(crate) use ops::{
    Flat, cast, flatten, is_checkpointing, is_half, rename_kind, tracked, wide, widen, with_context,
};
pub(crate) use tensors::Tensors;
