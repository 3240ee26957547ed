//! Leaving the group when `main` ends, whoever still has a handle.
//!
//! A launcher takes a process that ends without leaving for one that has crashed, and kills the others. But a handle
//! in a `static` is never dropped, and one that another thread has, as in a service's closure, may be dropped too late.

use std::cell::Cell;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::wire::Post;

/// How long an exchange that runs in the background has to end.
const PATIENCE: Duration = Duration::from_secs(2);

thread_local! {
    /// Without `unsafe`, only a thread-local's destructor runs at exit.
    static FAREWELL: Cell<Option<Farewell>> = const { Cell::new(None) };
}

struct Farewell(Arc<Post>);

impl Drop for Farewell {
    fn drop(&mut self) {
        // `process::exit` comes here too, and a call that it interrupts never ends. That is a crash.
        if self.0.mailbox.is_idle_within(PATIENCE) {
            self.0.leave();
        }
    }
}

/// It does nothing on any thread but the main one, since those may hand the group on and end.
pub(super) fn leave_when_main_ends(post: &Arc<Post>) {
    if thread::current().name() == Some("main") {
        FAREWELL.set(Some(Farewell(post.clone())));
    }
}
