//! Waiting for a future, but not for ever.

use std::time::Duration;

use async_io::Timer;
use futures_lite::future::{block_on, or};

/// Blocks on `future`, and returns `None` if `timeout` passes first.
pub(crate) fn wait<T>(future: impl Future<Output = T>, timeout: Duration) -> Option<T> {
    let give_up = async {
        Timer::after(timeout).await;
        None
    };
    block_on(or(async { Some(future.await) }, give_up))
}
