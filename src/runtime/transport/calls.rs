//! The work that a wrapper has under way, for the watchdogs of its servers.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Debug)]
#[cfg_attr(
    not(feature = "remote"),
    allow(dead_code, reason = "only servers are watched")
)]
pub(crate) struct Calls {
    pub(crate) timeout: Duration,
    /// When each began, the oldest first.
    starts: Mutex<Vec<Weak<Instant>>>,
}

impl Calls {
    pub(super) fn new(timeout: Duration) -> Arc<Self> {
        let starts = Mutex::default();
        Arc::new(Self { timeout, starts })
    }

    /// The work counts as under way until the result is dropped.
    pub(super) fn begin(&self) -> Arc<Instant> {
        let (mut starts, start) = (self.starts.lock(), Arc::new(Instant::now()));
        starts.retain(|start| start.strong_count() > 0);
        starts.push(Arc::downgrade(&start));
        start
    }

    #[cfg(feature = "remote")]
    pub(crate) fn longest(&self) -> Option<Duration> {
        self.starts
            .lock()
            .iter()
            .find_map(Weak::upgrade)
            .map(|start| start.elapsed())
    }
}
