//! Waiting for servers that fetch tensors from each other.
//!
//! In a transfer between servers, the source offers the tensor and the target asks for it. burn's
//! WebSocket server misses a request that comes at the very moment of the offer, about one in ten
//! thousand, and looks again only at the next offer. So the source of a target that stays silent
//! is made to offer one more number.

use std::time::{Duration, Instant};

use crate::error::Error;
use crate::runtime::{Endpoint, Read, Transport};

/// A transfer between two servers, which has been issued.
#[derive(Clone, Copy)]
pub(crate) struct Fetch<'a> {
    pub(crate) source: &'a Endpoint,
    pub(crate) target: &'a Endpoint,
}

/// How long a target may be silent before it is nudged, if the fetches before took `last`.
pub(crate) fn first_patience(last: Duration) -> Duration {
    last.saturating_mul(4).max(Duration::from_millis(100))
}

/// Waits until the target has answered `probe`, which was queued behind its fetch.
///
/// A target is blocked while it fetches, so it is silent also when its source has stopped. It is
/// blamed only if `hear_from_source` succeeds.
pub(crate) fn await_fetch<'a>(
    transport: &'a Transport,
    fetch: Fetch<'a>,
    mut probe: Read<'a>,
    mut patience: Duration,
    mut hear_from_source: impl FnMut() -> Result<(), Error>,
) -> Result<(), Error> {
    let start = Instant::now();
    loop {
        let left = transport.timeout.saturating_sub(start.elapsed());
        if probe.wait_for(patience.min(left))?.is_some() {
            return Ok(());
        }
        hear_from_source()?;
        if left <= patience {
            return Err(transport.silence(fetch.target));
        }
        transport.nudge(fetch.source, fetch.target)?;
        probe = transport.start_probe(fetch.target)?;
        patience = patience.saturating_mul(2);
    }
}
