//! The types that the function in `#[scatter(weight = path)]` may return.

use burn::tensor::Tensor;
use burn::tensor::kind::Numeric;

/// A value that can be a shard's weight when the shards' results are averaged: a number, or a tensor whose elements are
/// summed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a shard's weight",
    note = "return a number, or a float or int tensor of one element"
)]
pub trait ShardWeight {
    /// Converts the value to the number by which the shard is weighted in means.
    fn into_weight(self) -> f64;
}

impl<K: Numeric> ShardWeight for Tensor<1, K> {
    fn into_weight(self) -> f64 {
        self.into_data().iter::<f64>().sum()
    }
}

macro_rules! number {
    ($($T:ty)*) => {$(
        impl ShardWeight for $T {
            fn into_weight(self) -> f64 {
                self as f64
            }
        }
    )*};
}

number!(usize u32 u64 i32 i64 f32 f64);
