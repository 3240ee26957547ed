//! The calls that a wrapper has under way, for the watchdogs of its workers.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Transport;

#[derive(Debug)]
pub(crate) struct Calls {
    #[cfg_attr(not(feature = "remote"), allow(dead_code))]
    pub(crate) timeout: Duration,
    /// The start time of each of a model's calls in progress, the oldest first, by which a hang on a remote worker is
    /// detected. A `Weak` is dead once its call has ended.
    pub(crate) starts: Mutex<Vec<Weak<Instant>>>,
}

impl Transport {
    /// Records that a call on the model is in progress until the result is dropped, so that watchdog threads can
    /// disconnect a remote worker that blocks it past the timeout. Returns `None` if all devices are local.
    pub(crate) fn begin_call(&self) -> Option<Arc<Instant>> {
        let mut starts = self.calls.as_ref()?.starts.lock();
        let start = Arc::new(Instant::now());
        starts.retain(|start| start.strong_count() > 0);
        starts.push(Arc::downgrade(&start));
        Some(start)
    }
}
