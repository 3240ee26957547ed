//! Aligned byte buffers, which burn uses without a copy. burn would copy a `Vec<u8>` to align it. Tensor data
//! in host memory is therefore joined and cut here too.

use burn::tensor::{Bytes, Shape, TensorData};

/// An empty buffer with room for `len` bytes, which is aligned for any type of element.
pub(crate) fn with_capacity(len: usize) -> Bytes {
    Bytes::from_elems(Vec::<u128>::with_capacity(len.div_ceil(size_of::<u128>())))
}

/// A buffer of `len` zeros, which is aligned for any type of element.
#[cfg(feature = "mpi")]
pub(crate) fn zeros(len: usize) -> Bytes {
    const WORD: usize = size_of::<u128>();
    let mut words = Vec::with_capacity(len.div_ceil(WORD));
    words.resize(len / WORD, 0_u128);
    let mut bytes = Bytes::from_elems(words);
    bytes.extend_from_byte_slice(&[0; WORD][..len % WORD]);
    bytes
}

/// Concatenates `parts` into a new buffer, which is aligned for any type of element.
pub(crate) fn concat(parts: &[&[u8]]) -> Bytes {
    let mut all = with_capacity(parts.iter().map(|part| part.len()).sum());
    for part in parts {
        all.extend_from_byte_slice(part);
    }
    all
}

/// Concatenates the elements of `all`, which must have one type, into data of the given `shape`.
pub(crate) fn concatenate(all: &[TensorData], shape: impl Into<Shape>) -> TensorData {
    let bytes = Vec::from_iter(all.iter().map(TensorData::as_bytes));
    TensorData::from_bytes(concat(&bytes), shape, all[0].dtype())
}

/// Copies as many elements of `data` as `shape` has, from the element `start` on. A view would keep all of `data`
/// alive.
pub(crate) fn copy_out(data: &TensorData, start: usize, shape: impl Into<Shape>) -> TensorData {
    let (shape, width) = (shape.into(), data.dtype().size());
    let bytes = &data.as_bytes()[start * width..][..shape.num_elements() * width];
    TensorData::from_bytes(concat(&[bytes]), shape, data.dtype())
}
