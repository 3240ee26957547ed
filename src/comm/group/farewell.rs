//! Leaving the group when the process ends, whoever still has a handle.
//!
//! A launcher treats a process that ends without leaving its group as crashed, and kills the others. But a handle in a
//! `static` is never dropped, and a handle on another thread, as in a service's closure, may be dropped too late.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::wire::Post;

/// How long an exiting process waits for its collective calls that still run in the background.
const PATIENCE: Duration = Duration::from_secs(2);

/// The connection to the process group, which an exit hook closes. One is enough, since a process joins only once.
static JOINED: OnceLock<Arc<Post>> = OnceLock::new();

pub(super) fn leave_at_exit(post: &Arc<Post>) {
    extern "C" fn leave() {
        // This hook also runs on `process::exit`, which may interrupt a collective call that then never ends. Such a
        // process does not leave the group, so that the launcher treats it as crashed.
        if let Some(post) = JOINED.get()
            && post.mailbox.is_idle_within(PATIENCE)
        {
            post.leave();
        }
    }
    if JOINED.set(post.clone()).is_ok() {
        shutdown_hooks::add_shutdown_hook(leave);
    }
}
