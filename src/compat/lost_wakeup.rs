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

/// Waits until each target has answered the probe that was queued behind its fetch.
///
/// A target is blocked while it fetches, so it is silent also when its source has stopped. It is
/// blamed only if its source answers.
pub(crate) fn await_fetches<'a>(
    transport: &Transport,
    mut waiting: Vec<(Fetch<'a>, Read<'a>)>,
    mut patience: Duration,
) -> Result<(), Error> {
    let start = Instant::now();
    loop {
        let left = transport.timeout.saturating_sub(start.elapsed());
        let (since, mut silent) = (Instant::now(), Vec::new());
        for (fetch, mut probe) in waiting {
            let patience = patience.min(left).saturating_sub(since.elapsed());
            if probe.wait_for(patience)?.is_none() {
                silent.push(fetch);
            }
        }

        // Only the first of a line of silent servers can be the one that is stuck.
        let is_first = |fetch: &&Fetch<'_>| silent.iter().all(|other| other.target != fetch.source);
        for fetch in silent.iter().filter(is_first) {
            transport.sync([fetch.source])?;
            if left <= patience {
                return Err(transport.silence(fetch.target));
            }
            transport.nudge(fetch.source, fetch.target)?;
        }
        if silent.is_empty() {
            return Ok(());
        }
        let probe = |fetch: Fetch<'a>| Ok((fetch, transport.start_probe(fetch.target)?));
        waiting = silent
            .into_iter()
            .map(probe)
            .collect::<Result<_, Error>>()?;
        patience = patience.saturating_mul(2);
    }
}
