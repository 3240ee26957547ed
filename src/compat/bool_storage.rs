//! Back ends store bools in different types, and `to_device` does not convert them. A bool tensor
//! that arrives in the wrong type panics in its next operation, so it is read and made anew.

use burn::tensor::{DType, Device};

pub(crate) fn needs_bool_conversion(dtype: DType, target: &Device) -> bool {
    dtype.is_bool() && dtype != target.settings().bool_dtype.into()
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::tensor::{Bool, BoolStore, DType, Device, Tensor};

    #[test]
    #[allow(deprecated, reason = "it is the one other device that needs no driver")]
    fn burn_still_moves_bools_without_converting_them() {
        let (stored, target) = (DType::Bool(BoolStore::U8), Device::ndarray());
        assert!(super::needs_bool_conversion(stored, &target));
        let mask = Tensor::<1, Bool>::from_data([true], (&Device::flex(), stored));
        let moved = crate::error::catch(|| mask.to_device(&target).dtype());
        assert_ne!(moved, Ok(target.settings().bool_dtype.into()));
    }
}
