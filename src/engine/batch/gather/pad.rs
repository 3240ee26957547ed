//! Padding the shards' tensors to one shape.

use burn::tensor::Tensor;
use burn::tensor::kind::Autodiff;

/// The value that tensors are padded with.
#[derive(Clone, Copy, Debug)]
pub enum Fill {
    /// A whole number, or a bool as 0 or 1.
    Int(i64),
    /// A floating-point number.
    Float(f64),
}

/// A type that the value in `#[gather(pad = value)]` may have: a number or a bool.
#[diagnostic::on_unimplemented(
    message = "tensors cannot be padded with `{Self}`",
    note = "give a number or a bool"
)]
pub trait PadValue {
    /// Converts the number or bool to a padding value.
    fn into_fill(self) -> Fill;
}

macro_rules! value {
    ($Variant:ident as $Wide:ty: $($T:ty)*) => {$(
        impl PadValue for $T {
            fn into_fill(self) -> Fill {
                Fill::$Variant(self as $Wide)
            }
        }
    )*};
}

value!(Int as i64: bool u8 u16 u32 u64 usize i8 i16 i32 i64 isize);
value!(Float as f64: f32 f64);

/// Pads the shards' tensors `parts` at their ends with `fill`, until they agree in every dimension but `batch_dim`.
pub(super) fn pad<const D: usize, K: Autodiff>(
    parts: &mut [Tensor<D, K>],
    batch_dim: usize,
    fill: Fill,
) {
    for dim in (0..D).filter(|&dim| dim != batch_dim) {
        let longest = parts.iter().map(|part| part.dims()[dim]).max().unwrap_or(0);
        for part in parts.iter_mut().filter(|part| part.dims()[dim] < longest) {
            let (mut shape, options) = (part.dims(), (&part.device(), part.dtype()));
            shape[dim] = longest - shape[dim];
            let padding = match fill {
                Fill::Int(value) => Tensor::full(shape, value, options),
                Fill::Float(value) => Tensor::full(shape, value, options),
            };
            *part = Tensor::cat(vec![part.clone(), padding], dim);
        }
    }
}
