//! Reading a tensor of the CPU back end without a copy.
//!
//! burn's `into_data` copies a slice once, and a tensor that has a second handle twice. But memory that two handles
//! share is never written, so the returned data can be one more handle to that memory.

use std::ops::Range;
use std::sync::Arc;

use burn::backend::Flex;
use burn::tensor::{AllocationProperty, Bytes, TensorData};

use crate::util::tensor::Flat;

struct View {
    memory: Arc<Bytes>,
    range: Range<usize>,
}

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        &self.memory[self.range.clone()]
    }
}

/// Returns the data of `tensor` without copying it. Returns `None` unless it is a contiguous Flex tensor without
/// autodiff.
pub(crate) fn view_data(tensor: &Flat) -> Option<TensorData> {
    let primitive = tensor.clone().try_into_primitive::<Flex>().ok()?;
    let (start, end) = primitive.layout().contiguous_offsets()?;
    let dtype = primitive.dtype();
    let view = View {
        memory: primitive.data_arc(),
        range: start * dtype.size()..end * dtype.size(),
    };
    let bytes = Bytes::from_shared(bytes::Bytes::from_owner(view), AllocationProperty::Native);
    Some(TensorData::from_bytes(bytes, tensor.shape(), dtype))
}

#[cfg(test)]
mod tests {
    use burn::tensor::{Device, Tensor};

    use super::*;

    #[test]
    fn a_view_is_no_copy_and_outlasts_a_change_in_place() {
        let whole = Tensor::<1>::from_floats([1.0, 2.0, 3.0], &Device::flex());
        let slice = whole.clone().slice(1..);
        let [view, again] = [(); 2].map(|()| view_data(&slice).unwrap());
        assert!(std::ptr::eq(view.as_bytes(), again.as_bytes()));
        let burns = slice.into_data();
        assert!(!std::ptr::eq(view.as_bytes(), burns.as_bytes()));

        drop(whole * 0.0);
        assert_eq!(view, TensorData::from([2.0_f32, 3.0]));
    }
}
