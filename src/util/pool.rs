//! A pool of host buffers, which are reused once the tensors in them are dropped. New memory would take a page fault
//! for each page.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use burn::tensor::{AllocationProperty, Bytes};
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
    /// Concatenates `parts` into a buffer that returns to the pool when it is dropped.
    pub(crate) fn concat(self: &Arc<Self>, parts: &[&[u8]]) -> Bytes {
        let len = parts.iter().map(|part| part.len()).sum();
        let free = self.0.lock().get_mut(&len).and_then(Vec::pop);
        let fill = |mut buffer: Bytes| {
            let mut rest = &mut buffer[..];
            for part in parts {
                let own = rest.split_off_mut(..part.len());
                own.expect("it is as long as all parts")
                    .copy_from_slice(part);
            }
            buffer
        };
        let borrowed = Borrowed {
            buffer: Some(free.map_or_else(|| concat(parts), fill)),
            pool: Arc::downgrade(self),
        };
        Bytes::from_shared(
            bytes::Bytes::from_owner(borrowed),
            AllocationProperty::Native,
        )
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
        let first = pool.concat(&[&[1, 2], &[3]]);
        let (place, clone) = (first.as_ptr(), first.clone());
        drop(first);
        let second = pool.concat(&[&[4], &[5, 6]]);
        assert_eq!([&clone[..], &second[..]], [[1, 2, 3], [4, 5, 6]]);
        drop(clone);
        let _in_its_place_if_it_was_freed = concat(&[&[0; 3]]);
        let third = pool.concat(&[&[7], &[8, 9]]);
        assert_eq!((third.as_ptr(), &third[..]), (place, &[7, 8, 9][..]));
    }
}
