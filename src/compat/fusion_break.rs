//! Keeping the optimizer's steps on many tensors fused.
//!
//! burn fuses queued operations in several blocks at once. If operations on tensors of different sizes alternate, burn
//! can fail to order the blocks, and then runs all of them unfused: 14 kernels for each step of AdamW.

use burn::backend::Cube;

use super::Kind;
use crate::util::tensor::Flat;

/// On a CUDA card, makes burn launch the operations that the current stream has queued up to `result`, without waiting
/// for the card.
pub(crate) fn end_fusion(result: &Flat, kind: Kind) {
    if kind == Kind::Cuda
        && let Ok(fused) = result.clone().try_into_primitive::<Cube>()
    {
        fused.client.sync(|| ());
    }
}
