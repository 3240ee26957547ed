//! Padding the shards' tensors to one shape.

use burn::backend::Scalar;
use burn::tensor::Tensor;
use burn::tensor::kind::Autodiff;

/// A type that the value in `#[gather(pad = value)]` may have: a number or a bool.
#[diagnostic::on_unimplemented(
    message = "tensors cannot be padded with `{Self}`",
    note = "give a number or a bool"
)]
pub trait PadValue {
    /// Converts the number or bool to a padding value.
    fn into_fill(self) -> Scalar;
}

#[diagnostic::do_not_recommend]
impl<T: Into<Scalar>> PadValue for T {
    fn into_fill(self) -> Scalar {
        self.into()
    }
}

/// Pads the shards' tensors `parts` at their ends with `fill`, until they agree in every dimension but `batch_dim`.
pub(super) fn pad<const D: usize, K: Autodiff>(
    parts: &mut [Tensor<D, K>],
    batch_dim: usize,
    fill: Scalar,
) {
    for dim in (0..D).filter(|&dim| dim != batch_dim) {
        let longest = parts.iter().map(|part| part.dims()[dim]).max().unwrap_or(0);
        for part in parts.iter_mut().filter(|part| part.dims()[dim] < longest) {
            let (mut shape, options) = (part.dims(), (&part.device(), part.dtype()));
            shape[dim] = longest - shape[dim];
            let padding = match fill {
                Scalar::Float(value) => Tensor::full(shape, value, options),
                Scalar::UInt(value) => Tensor::full(shape, value, options),
                int_or_bool => Tensor::full(shape, int_or_bool.elem::<i64>(), options),
            };
            *part = Tensor::cat(vec![part.clone(), padding], dim);
        }
    }
}
