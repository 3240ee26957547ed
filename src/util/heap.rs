//! Keeping a step's memory for the next step.
//!
//! glibc returns free memory to the system, and the next step would then take a page fault for each page. A fault costs
//! more than sending the page to another process. `mallopt` could turn this off, but needs `unsafe`. This file does not
//! affect other allocators, or limits that the user has set.

use std::collections::BTreeMap;
use std::hint::black_box;

use parking_lot::Mutex;

const IS_GLIBC: bool = cfg!(all(target_os = "linux", target_env = "gnu"));

/// The largest block that glibc can serve from a heap. It always maps blocks of 32 MiB or more separately.
const LARGEST_BLOCK: usize = (32 << 20) - (8 << 10);

/// The size and alignment of a glibc heap. Each thread's memory is a stack of these heaps.
const HEAP: usize = 64 << 20;

/// The size of the block that stays allocated in a glibc heap to keep that heap from being freed. It is also the size
/// from which freeing a block makes glibc look for memory to return to the system.
const PIN: usize = 64 << 10;

/// How many blocks are allocated just to find the thread's newest glibc heap by their addresses. Their pages are never
/// touched.
const PROBES: usize = 4;
const LARGEST_PROBE: usize = 4 << 20;

/// A small block that stays allocated in each glibc heap, so that glibc cannot return that heap to the system. The key
/// is the heap's address divided by `HEAP`.
type Pins = Mutex<BTreeMap<usize, Vec<u8>>>;

static PINS: Pins = Mutex::new(BTreeMap::new());

/// A guard that each wrapped model holds while glibc is to keep freed memory for the next step, which saves page
/// faults. Dropping it lets glibc free all heaps of the process, and other models protect theirs again in their next
/// steps.
pub(crate) struct KeptHeaps(());

impl KeptHeaps {
    /// Allocates and frees one large block, because glibc then keeps up to twice that much free memory within a heap.
    pub(crate) fn new() -> Self {
        if IS_GLIBC {
            drop(black_box(Vec::<u8>::with_capacity(LARGEST_BLOCK)));
        }
        Self(())
    }
}

impl Drop for KeptHeaps {
    fn drop(&mut self) {
        PINS.lock().clear();
    }
}

/// Stops glibc from freeing the heaps that this thread's next few blocks of `len` bytes would come from. Several blocks
/// are tried, since the first may only fill gaps in lower heaps.
///
/// glibc frees a heap only when it is empty and the topmost. So one small block keeps its heap and all heaps below.
pub(crate) fn keep_heap(len: usize) {
    if IS_GLIBC && len >= PIN {
        pin(len.min(LARGEST_PROBE), &PINS);
    }
}

fn pin(len: usize, pins: &Pins) {
    let probes = [(); PROBES].map(|()| black_box(Vec::<u8>::with_capacity(len)));
    let mut pins = pins.lock();
    for mut probe in probes {
        pins.entry(probe.as_ptr().addr() / HEAP).or_insert_with(|| {
            probe.shrink_to(PIN);
            probe
        });
    }
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use super::*;

    fn page_faults() -> usize {
        let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
        let fields = stat.rsplit_once(") ").unwrap().1;
        fields.split(' ').nth(7).unwrap().parse().unwrap()
    }

    #[test]
    fn steps_that_free_several_heaps_find_them_again() {
        let (_heaps, pins) = (KeptHeaps::new(), Pins::default());
        let (blocks, len) = (80, 4 << 20);
        let step = || {
            let before = page_faults();
            let _all = black_box(vec![vec![1_u8; len]; blocks]);
            pin(len, &pins);
            page_faults() - before
        };
        let fewest = std::iter::repeat_with(step).take(4).min().unwrap();
        assert!(fewest < blocks * len / 4096 / 3, "{fewest}");
    }
}
