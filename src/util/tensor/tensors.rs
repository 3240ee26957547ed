//! Finding the tensors in a result.

use super::any_tensor::AnyTensor;
use super::ops::Flat;

/// A result that holds tensors, which a device may still be computing.
pub(crate) trait Tensors {
    fn tensors(&self) -> Vec<AnyTensor>;
}

impl Tensors for AnyTensor {
    fn tensors(&self) -> Vec<AnyTensor> {
        vec![self.clone()]
    }
}

impl Tensors for Flat {
    fn tensors(&self) -> Vec<AnyTensor> {
        vec![self.clone().into()]
    }
}

impl<T: Tensors> Tensors for Option<T> {
    fn tensors(&self) -> Vec<AnyTensor> {
        self.iter().flat_map(T::tensors).collect()
    }
}

impl<T: Tensors> Tensors for Vec<T> {
    fn tensors(&self) -> Vec<AnyTensor> {
        self.iter().flat_map(T::tensors).collect()
    }
}

/// Only the first value of a pair counts as tensors that a device may still be computing. The second is ignored.
impl<T: Tensors, U> Tensors for (T, U) {
    fn tensors(&self) -> Vec<AnyTensor> {
        self.0.tensors()
    }
}
