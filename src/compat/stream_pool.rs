//! Using the same few device streams again and again.
//!
//! CubeCL gives each thread a stream, and each stream memory pools of its own. It keeps those for ever, and a stream
//! that runs out of memory does not reclaim another's. So each thread of this crate that allocates on a GPU borrows a
//! stream, and with it the memory that the thread before has left.

use std::collections::BTreeSet;

use burn::tensor::StreamId;
use parking_lot::Mutex;

/// The number of real streams that CubeCL has. A stream id maps to a real stream modulo this number.
const STREAMS: u64 = 128;

/// The idle GPU streams for one kind of work, reused because CubeCL keeps each stream's memory for ever. Each kind has
/// its own pool, or every stream's memory would grow to fit the largest kind.
pub(crate) struct StreamPool(Mutex<BTreeSet<StreamId>>);

/// A stream that goes back to its pool when this is dropped.
pub(crate) struct BorrowedStream {
    pub(crate) id: StreamId,
    pool: &'static StreamPool,
}

impl StreamPool {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(BTreeSet::new()))
    }

    /// Borrows the oldest idle stream, or else a new one. It is never the calling thread's stream, so the two can
    /// overlap.
    pub(crate) fn borrow(&'static self) -> BorrowedStream {
        let caller = StreamId::current();
        let is_apart = |stream: &StreamId| stream.value % STREAMS != caller.value % STREAMS;
        let idle = self.0.lock().extract_if(.., is_apart).next();
        let new = || std::iter::repeat_with(StreamId::allocate).find(is_apart);
        BorrowedStream {
            id: idle.or_else(new).expect("the ids never end"),
            pool: self,
        }
    }
}

impl Drop for BorrowedStream {
    fn drop(&mut self) {
        self.pool.0.lock().insert(self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_is_used_again_but_never_beside_a_caller_that_shares_it() {
        static POOL: StreamPool = StreamPool::new();
        let first = POOL.borrow().id;
        let again = POOL.borrow();
        assert_eq!(again.id, first);
        assert_ne!(POOL.borrow().id, first);
        drop(again);
        let value = first.value + STREAMS;
        assert_ne!(StreamId { value }.executes(|| POOL.borrow().id), first);
    }
}
