//! Back ends store bools in different types, and `to_device` does not convert them. A bool tensor that arrives in the
//! wrong type panics in its next operation, so the transport reads it to the host and uploads it.

use burn::tensor::{DType, Device};

pub(crate) fn needs_bool_conversion(dtype: DType, target: &Device) -> bool {
    dtype.is_bool() && dtype != target.settings().bool_dtype.into()
}
