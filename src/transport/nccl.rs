//! Transfers between two CUDA cards.
//!
//! In CubeCL 0.11 such a transfer is an NCCL send and receive, on a transfer stream that each card
//! has besides its compute streams. Four things can go wrong, and none gives an error:
//!
//! 1. If the source tensor failed, say for lack of memory, no send is posted, and the receiver waits
//!    for ever. So a corner of the very tensor that is sent is read first.
//! 2. The receive writes into recycled memory, which queued kernels may still be using. So the
//!    target is synchronised before.
//! 3. The source's memory can be reused before it has left. So the source is held until the target
//!    has been synchronised again.
//! 4. Sends and receives have no tags, and match in the order in which each card got them. So they
//!    are issued under one lock, which is held for the issuing alone.
//!
//! A card has one transfer stream, on which a send waits for its receive. Transfers therefore run in
//! *waves* in which no card is twice: every other link of a ring, and then the rest.

use parking_lot::Mutex;

use super::Transport;
use super::path::{Hop, Path};
use crate::devices::Endpoint;
use crate::error::{Error, FaultKind};

static ISSUE_ORDER: Mutex<()> = Mutex::new(());

/// Carries out the hops that go through NCCL.
pub(super) fn exchange(transport: &Transport, hops: &mut [Hop]) -> Result<(), Error> {
    let mut waiting: Vec<_> = hops
        .iter_mut()
        .filter(|hop| hop.path == Path::Nccl)
        .collect();
    let sent = waiting.chunk_by(|a, b| a.transfer == b.transfer);
    transport.confirm(sent.map(|hops| (&hops[0].source, hops[0].tensor.clone())))?;
    // A card that sends has just been read, and nothing has been queued since.
    let is_source = |card: &Endpoint| waiting.iter().any(|hop| hop.source == *card);
    transport.sync(
        waiting
            .iter()
            .map(|hop| &hop.target)
            .filter(|card| !is_source(card)),
    )?;

    while !waiting.is_empty() {
        let mut busy = Vec::new();
        let is_free = |hop: &mut &mut Hop| {
            let cards = [hop.source.clone(), hop.target.clone()];
            let is_free = !cards.iter().any(|card| busy.contains(card));
            busy.extend(cards.into_iter().filter(|_| is_free));
            is_free
        };
        let mut wave: Vec<_> = waiting.extract_if(.., is_free).collect();

        let order = ISSUE_ORDER.lock();
        for hop in &mut wave {
            // The hop keeps its own handle on the source until the round ends.
            hop.arrived = Some(transport.copy(hop.tensor.clone(), hop.ends())?);
        }
        drop(order);
        let arrived = wave
            .iter()
            .filter_map(|hop| Some((&hop.target, hop.arrived.clone()?)));
        transport.confirm(arrived).inspect_err(|error| {
            // The cards go on, so no receive may land later in memory that has been recycled.
            if matches!(
                error,
                Error::Device {
                    kind: FaultKind::OutOfMemory,
                    ..
                }
            ) {
                let _ = transport.sync(wave.iter().map(|hop| &hop.target));
            }
        })?;
    }
    Ok(())
}

/// Says, once in the process and in every report, that transfers are slower than they could be.
pub(super) fn warn_of_missing_library(transport: &Transport) {
    const WARNING: &str = "NCCL cannot be loaded, so transfers between CUDA cards pass through the \
        host; install it with a library named `libnccl.so` on the library path (if you have only \
        `libnccl.so.2`, link that name to it)";
    transport.meter.alert(WARNING);
}
