//! Aligned byte buffers, which burn uses without a copy. burn would copy a `Vec<u8>` to align it.

use burn::tensor::Bytes;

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
