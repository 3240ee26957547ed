//! Back ends differ in their default int type, `to_device` keeps a tensor's type, and an operation on
//! two types panics. So token ids from the home could not meet the result of an `argmax` on a replica
//! of another back end. Ints of one device's default type are therefore given the other's.

use burn::tensor::{DType, Device, Int, Tensor};

use super::Transport;
use crate::error::Error;
use crate::util::tensor::AnyTensor;

pub(crate) fn default_int(device: &Device) -> DType {
    device.settings().int_dtype.into()
}

/// Casts `tensor`, which has been moved from `from` to `to`, to the default int type of `to`, if it has the default int
/// type of `from` and all its values fit. The cast follows the move because the source may lack the new type, as
/// LibTorch lacks I32.
pub(crate) fn convert_ints(
    tensor: AnyTensor,
    from: &Device,
    to: &Device,
    transport: &Transport,
) -> Result<AnyTensor, Error> {
    let AnyTensor::Int(ints) = &tensor else {
        return Ok(tensor);
    };
    let (from, to) = (default_int(from), default_int(to));
    if ints.dtype() != from || from == to {
        return Ok(tensor);
    }
    if to.size() < from.size() && tensor.len() > 0 {
        let flat = tensor.clone().into_flat_of::<Int>();
        let ends = transport.read(Tensor::cat(vec![flat.clone().min(), flat.max()], 0))?;
        let limit = 1_i64 << (8 * to.size() - 1);
        if !ends.iter::<i64>().all(|end| (-limit..limit).contains(&end)) {
            return Ok(tensor);
        }
    }
    Ok(AnyTensor::Int(ints.clone().cast(to)))
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use super::*;

    #[test]
    #[allow(deprecated, reason = "it is the one other device that needs no driver")]
    fn burn_still_moves_ints_without_converting_them() {
        let moved = Tensor::<1, Int>::arange(0..2, &Device::flex()).to_device(&Device::ndarray());
        assert_ne!(moved.dtype(), default_int(&Device::ndarray()));
    }
}
