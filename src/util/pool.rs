//! A pool of host buffers, which are reused once the tensors in them are dropped. New memory would take a page fault
//! for each page.

use std::collections::HashMap;
use std::io::Write;
use std::sync::{Arc, Weak};

use burn::tensor::{AllocationProperty, Bytes, TensorData};
use parking_lot::Mutex;

use super::bytes::concat;

/// A pool of reusable host buffers. It holds the free buffers, by their length.
#[derive(Debug, Default)]
pub(crate) struct BufferPool(Mutex<HashMap<usize, Vec<Bytes>>>);

struct Borrowed {
    buffer: Option<Bytes>,
    pool: Weak<BufferPool>,
}

impl BufferPool {
    /// Concatenates the elements of `parts` into flat data, whose buffer returns to the pool when it is dropped.
    pub(crate) fn concatenate(self: &Arc<Self>, parts: &[TensorData]) -> TensorData {
        let bytes = Vec::from_iter(parts.iter().map(TensorData::as_bytes));
        let (len, dtype) = (bytes.iter().map(|it| it.len()).sum(), parts[0].dtype());
        let free = self.0.lock().get_mut(&len).and_then(Vec::pop);
        let fill = |mut buffer: Bytes| {
            let mut rest = &mut buffer[..];
            for part in &bytes {
                rest.write_all(part).expect("it is as long as all parts");
            }
            buffer
        };
        let owner = bytes::Bytes::from_owner(Borrowed {
            buffer: Some(free.map_or_else(|| concat(&bytes), fill)),
            pool: Arc::downgrade(self),
        });
        let bytes = Bytes::from_shared(owner, AllocationProperty::Native);
        TensorData::from_bytes(bytes, [len / dtype.size()], dtype)
    }

    /// Frees the buffers that are not in use.
    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if let Some((pool, buffer)) = self.pool.upgrade().zip(self.buffer.take()) {
            pool.0.lock().entry(buffer.len()).or_default().push(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_only_when_its_last_handle_has_gone() {
        let pool = Arc::new(BufferPool::default());
        let join = |a: &[u8], b: &[u8]| pool.concatenate(&[a.into(), b.into()]).into_bytes();
        let first = join(&[1, 2], &[3]);
        let (place, clone) = (first.as_ptr(), first.clone());
        drop(first);
        let second = join(&[4], &[5, 6]);
        assert_eq!([&clone[..], &second[..]], [[1, 2, 3], [4, 5, 6]]);
        drop(clone);
        let _in_its_place_if_it_was_freed = [(); 4].map(|()| concat(&[&[0; 3]]));
        let third = join(&[7], &[8, 9]);
        assert_eq!((third.as_ptr(), &third[..]), (place, &[7, 8, 9][..]));
    }
}
