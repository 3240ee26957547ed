//! Small tensor helpers that burn lacks.

use burn::tensor::kind::{Autodiff, Basic, Kind};
use burn::tensor::{DType, Device, GradientCheckpointingStrategy, Tensor};

/// A float tensor with any number of dimensions, flattened so that all tensors of a module fit in one list.
pub(crate) type Flat = Tensor<1>;

pub(crate) fn flatten<const D: usize>(tensor: Tensor<D>) -> Flat {
    let len = tensor.shape().num_elements();
    tensor.reshape([len])
}

/// Changes the kind parameter of `tensor` to `To`, for generic code that has checked that the two kinds are the same.
pub(crate) fn rename_kind<const D: usize, From: Basic, To: Basic>(
    tensor: Tensor<D, From>,
) -> Tensor<D, To> {
    Tensor::from_bridge(tensor.into_bridge())
}

/// Returns `tensor` as a float tensor if autodiff tracks it, and `None` otherwise.
pub(crate) fn tracked<const D: usize, K: Basic>(tensor: &Tensor<D, K>) -> Option<Tensor<D>> {
    matches!(K::KIND, Kind::Float)
        .then(|| rename_kind(tensor.clone()))
        .filter(Tensor::is_tracked)
}

pub(crate) fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// Returns the dtype in which to accumulate sums of `dtype`: f32 for the half types, and otherwise `dtype` itself.
pub(crate) fn wide(dtype: DType) -> DType {
    if is_half(dtype) { DType::F32 } else { dtype }
}

/// Casts a half-precision `tensor` to f32, so that sums keep their precision. Other tensors are unchanged.
pub(crate) fn widen<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    let dtype = wide(tensor.dtype());
    cast(tensor, dtype)
}

pub(crate) fn cast<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    if tensor.dtype() == dtype {
        tensor
    } else {
        tensor.cast(dtype)
    }
}

/// Gives `tensor`, which has no autodiff, the autodiff and checkpointing settings of `device`, without moving it there.
pub(crate) fn with_context<const D: usize, K: Autodiff>(
    tensor: Tensor<D, K>,
    device: &Device,
) -> Tensor<D, K> {
    match device.gradient_checkpointing_strategy() {
        Some(strategy) => tensor
            .autodiff()
            .with_gradient_checkpointing_strategy(strategy),
        None => tensor,
    }
}

pub(crate) fn is_checkpointing(device: &Device) -> bool {
    device.gradient_checkpointing_strategy() == Some(GradientCheckpointingStrategy::Balanced)
}
