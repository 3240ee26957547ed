//! The one protocol by which a tensor goes from worker to worker.
//!
//! A session that fetches from another worker is blocked until the tensor comes, and closes if that worker has died. So
//! fetching is left to an *inbox*: a session on the same device that holds nothing else. The session that wants the
//! tensor, the *taker*, thus never depends on a peer. It fails only if its own worker does, so a failure is never
//! blamed on the wrong worker. This process issues all the commands:
//!
//! 1. `fetch`: the source offers the tensor, and the inbox fetches it.
//! 2. `ask`: the inbox is asked for a corner of it. An answer proves that it came.
//! 3. `pass_on`: after that answer, the inbox passes it to the taker, without a copy.
//! 4. `release`: once the taker has answered a probe, the inbox is free for another round. If it fetched any
//!    sooner, it might close with the tensor still in it, and the taker would wait for ever.
//!
//! burn's WebSocket server misses a request that comes at the very moment of the offer, about one in ten
//! thousand, and looks again only at the next offer. So while step 2 gets no answer, the source is made to
//! offer one more number now and then.

use std::time::Instant;

use super::sessions::{InboxSession, MOMENT, Sessions};
use crate::device::transport::Transport;
use crate::device::transport::path::Hop;
use crate::device::transport::read::Read;
use crate::device::transport::work::sum_of_corners;
use crate::device::{Endpoint, distinct};
use crate::error::Error;
use crate::util::tensor::{AnyTensor, Flat};

/// A worker's extra connection for fetching tensors from other workers, borrowed for one batch of transfers. If it is
/// dropped without `release`, a fetch may be unfinished, so the connection is tested before its next use.
pub(crate) struct Inbox<'a> {
    sessions: &'a Sessions,
    transport: &'a Transport,
    pub(crate) taker: Endpoint,
    session: InboxSession,
    /// The tensors that this connection has been told to fetch from other workers, each with its index in the current
    /// list of transfers.
    expected: Vec<(usize, AnyTensor)>,
    since: Instant,
}

impl<'a> Inbox<'a> {
    /// Borrows an extra connection to the remote device `taker`, through which it will fetch tensors from other
    /// workers. Returns `None` if that worker cannot fetch from others.
    pub(crate) fn new(transport: &'a Transport, taker: &Endpoint) -> Result<Option<Self>, Error> {
        let Some(sessions) = transport.network_of(taker) else {
            return Ok(None);
        };
        let session = sessions.take_inbox(transport, taker)?;
        Ok(session.map(|session| Self {
            sessions,
            transport,
            taker: taker.clone(),
            session,
            expected: Vec::new(),
            since: Instant::now(),
        }))
    }

    pub(super) fn fetch(&mut self, at: usize, hop: &Hop) -> Result<(), Error> {
        self.session.silences = Some(0);
        let (tensor, inbox) = (hop.tensor.clone(), &self.session.endpoint);
        let fetched = self.transport.copy(tensor, &hop.source, inbox)?;
        self.expected.push((at, fetched));
        Ok(())
    }

    pub(crate) fn ask(&self) -> Result<Read<'a>, Error> {
        let inbox = &self.session.endpoint;
        match sum_of_corners(self.expected.iter().map(|(_, tensor)| tensor.clone())) {
            None => self.transport.start_probe(inbox),
            Some(sum) => self.transport.start_read(sum, inbox),
        }
    }

    /// Waits for `proof`, a small read that completes once the tensors from other workers have reached the fetching
    /// connection. Then hands each tensor to the connection that runs the replica, and records its arrival in `hops`.
    pub(crate) fn pass_on(&mut self, mut proof: Read<'a>, hops: &mut [Hop]) -> Result<(), Error> {
        let (transport, inbox) = (self.transport, &self.session.endpoint.clone());
        let start = Instant::now();
        let left = || transport.timeout.saturating_sub(start.elapsed());
        let mut patience = self.session.last_wait.saturating_mul(4).max(3 * MOMENT);
        while let outcome @ (Ok(None) | Err(_)) = proof.wait_for(patience.min(left())) {
            // The fetching connection is silent or has failed, which may be any worker's fault. A tiny read from each
            // sender and from the receiver finds the one at fault, if any is.
            let sources = distinct(self.expected.iter().map(|(at, _)| &hops[*at].source));
            let involved = sources.iter().copied().chain([&self.taker]);
            transport.sync_within(involved, left().max(3 * MOMENT))?;
            if outcome.is_err() || left().is_zero() {
                self.sessions.stop_fetching(&self.taker);
                return Err(cannot_reach(&self.taker, &sources));
            }
            for source in sources {
                transport.copy(Flat::zeros([1], &source.device).into(), source, inbox)?;
            }
            (proof, patience) = (self.ask()?, patience.saturating_mul(2));
        }
        self.session.last_wait = self.since.elapsed();
        for (at, tensor) in self.expected.drain(..) {
            hops[at].arrived = Some(transport.copy(tensor, inbox, &self.taker)?);
        }
        Ok(())
    }

    pub(crate) fn release(mut self) {
        self.session.silences = None;
    }
}

impl Drop for Inbox<'_> {
    fn drop(&mut self) {
        self.expected.clear();
        self.sessions.idle.lock().push(self.session.clone());
    }
}

fn cannot_reach(target: &Endpoint, sources: &[&Endpoint]) -> Error {
    let sources = Vec::from_iter(sources.iter().map(|source| &*source.name));
    let reason = format!(
        "{} cannot fetch a tensor from {}, though they all answer; the workers must be able to reach \
         each other at the addresses in the device list. From now on its tensors \
         will go by way of this process",
        target.name,
        sources.join(" or "),
    );
    Error::NoRoute { reason }
}
