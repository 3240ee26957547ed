//! Transfers between two servers, where the target has no inbox.
//!
//! The source is told to offer the tensor, and the target to fetch it. A fetch blocks everything
//! that is queued behind it on the target. If it fails, the target only logs that, and its next use
//! of the tensor ends its session; and a server that was to fetch the result then waits for ever.
//! So one dead server could take a whole ring with it. Two rules prevent that:
//!
//! - A fetch is issued only from a server that has just answered.
//! - What was fetched is used only once the target has answered, and after that the source too.
//!
//! A server is asked for one answer at a time. It leaves Nagle's algorithm on, so a second answer can
//! wait 40 ms for the first to be acknowledged.

use super::flight::{Flight, Hop};
use super::{Endpoint, Path, Read, Rounds, Transport};
use crate::compat::{Fetch, Kind, await_fetch, first_patience};
use crate::devices::Label;
use crate::error::Error;

type Issued<'a> = Vec<(Fetch<'a>, Option<Read<'a>>)>;

/// burn's remote back end has no quantized tensors, and only says "not implemented".
pub(super) fn cannot_quantize(hop: &Hop<'_>) -> Error {
    let is_target = hop.target.kind == Kind::Remote;
    let server = if is_target { hop.target } else { hop.source };
    Error::config(format!(
        "{} cannot hold a quantized tensor, since burn has no quantization on remote devices; \
         dequantize the model or the input, or use local devices",
        Label(&server.device)
    ))
}

impl<'a> Rounds<'a> {
    pub(super) fn issue_fetches(&mut self, hops: &mut [Hop<'a>]) -> Result<Issued<'a>, Error> {
        let (transport, mut issued) = (self.transport, Vec::new());
        for hop in hops.iter_mut().filter(|hop| hop.path == Path::Fetch) {
            let (source, target) = (hop.source, hop.target);
            if !self.answered.contains(source) {
                self.hear_from(source)?;
            }
            self.answered.retain(|server| server != target);
            hop.arrived = Some(transport.copy(hop.tensor.clone(), source, target)?);
            let mut reads = self.flights.iter().flat_map(|flight| &flight.reads);
            let is_read = reads.any(|read| read.source == *target);
            let probe = (!is_read).then(|| transport.start_probe(target));
            issued.push((Fetch { source, target }, probe.transpose()?));
        }
        Ok(issued)
    }

    /// Waits for the fetches of `flight`, and checks that their source has outlived them.
    pub(super) fn check_fetches(&mut self, flight: &mut Flight<'a>) -> Result<(), Error> {
        for (fetch, probe) in std::mem::take(&mut flight.fetches) {
            self.await_target(fetch, probe)?;
        }
        match flight.hops.iter().find(|hop| hop.path == Path::Fetch) {
            Some(hop) => self.hear_from(hop.source),
            None => Ok(()),
        }
    }

    /// Waits for a new answer from `server`, which comes only after what it is receiving.
    fn hear_from(&mut self, server: &'a Endpoint) -> Result<(), Error> {
        let fetches = self.flights.iter_mut().flat_map(|flight| {
            flight
                .fetches
                .extract_if(.., |(fetch, _)| fetch.target == server)
        });
        for (fetch, probe) in fetches.collect::<Issued<'a>>() {
            self.await_target(fetch, probe)?;
        }
        let receipts = (self.flights.iter_mut()).flat_map(|flight| {
            flight
                .receipts
                .extract_if(.., |read| read.source == *server)
        });
        self.transport.finish_reads(receipts.collect())?;
        self.transport.sync([server])?;
        self.note_answer(server);
        Ok(())
    }

    fn await_target(&mut self, fetch: Fetch<'a>, probe: Option<Read<'a>>) -> Result<(), Error> {
        let (transport, patience) = (self.transport, first_patience(self.last_duration));
        let probe = probe.map_or_else(|| transport.start_probe(fetch.target), Ok)?;
        let fetched = await_fetch(transport, fetch, probe, patience, || {
            self.hear_from(fetch.source)
        });
        if fetched
            .as_ref()
            .is_err_and(|error| error.device() == Some(&fetch.target.device))
        {
            // A dead source can end its target's session too, so it is blamed first.
            transport.fail_if_gone(fetch.source)?;
        }
        fetched.map(|()| self.note_answer(fetch.target))
    }

    fn note_answer(&mut self, server: &'a Endpoint) {
        if !self.answered.contains(server) {
            self.answered.push(server.clone());
        }
    }
}

impl Transport {
    /// Waits for a transfer between servers that burn has issued by itself.
    pub(super) fn await_fetch(&self, source: &Endpoint, target: &Endpoint) -> Result<(), Error> {
        let (probe, patience) = (
            self.start_probe(target)?,
            first_patience(Default::default()),
        );
        await_fetch(self, Fetch { source, target }, probe, patience, || {
            self.sync([source])
        })?;
        self.sync([source])
    }

    /// Has `source` offer one number to `target`.
    pub(crate) fn nudge(&self, source: &Endpoint, target: &Endpoint) -> Result<(), Error> {
        self.copy(self.zero(source)?, source, target).map(drop)
    }

    /// Fails if the connection to `server` is closed, which shows at once. It does not wait for a
    /// server that is silent.
    fn fail_if_gone(&self, server: &Endpoint) -> Result<(), Error> {
        let patience = first_patience(Default::default());
        self.start_probe(server)?.wait_for(patience).map(drop)
    }
}
