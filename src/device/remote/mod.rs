//! The real connections to workers, and the workarounds for burn that they need.
//!
//! `worker` connects over WebSocket, with the token from `token` and under a fresh name from `alias`. For each worker,
//! a `watchdog` thread asks through `pulse` whether the process still runs, and uses `hang_up` to end the waits for
//! which burn has no deadline. `idle_thread` keeps burn's idle sessions from using up the cores.

mod alias;
mod hang_up;
mod idle_thread;
mod pulse;
mod token;
mod watchdog;
mod worker;

use std::sync::{Arc, LazyLock};

pub(crate) use worker::Worker;

use self::worker::WebSocket;
use crate::device::transport::Sessions;

/// The extra connections through which workers fetch tensors from each other. burn never closes a connection, so all
/// models in this process share them.
pub(super) static SESSIONS: LazyLock<Arc<Sessions>> =
    LazyLock::new(|| Sessions::new(Arc::new(WebSocket)));
