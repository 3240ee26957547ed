//! Transfers between two servers.
//!
//! The source is told to offer the tensor, and the target to fetch it. A fetch blocks everything
//! that is queued behind it on the target. If it fails, the target only logs that, and its next use
//! of the tensor ends its session; and a server that was to fetch the result then waits for ever.
//! So one dead server could take a whole ring with it. Two rules prevent that:
//!
//! - A fetch is issued only from a server that has just answered.
//! - What was fetched is used only once the target has answered, and after that the source too.

use super::round::Hop;
use super::{Endpoint, Path, Read, Rounds, Transport, distinct};
use crate::compat::{Fetch, await_fetches, first_patience};
use crate::error::Error;

/// How many of `hops` can be issued together. In a full ring of servers, one must offer its tensor
/// after it has been told to fetch; if both were under way at once, all could wait for each other.
pub(super) fn first_wave(hops: &[&mut Hop<'_>]) -> usize {
    let is_blocked = |at: &usize| {
        let fetches =
            |hop: &&mut Hop<'_>| hop.path == Path::Fetch && hop.target == hops[*at].source;
        hops[*at].path == Path::Fetch && hops[..*at].iter().any(fetches)
    };
    (0..hops.len()).find(is_blocked).unwrap_or(hops.len())
}

impl<'a> Rounds<'a> {
    pub(super) fn check_fetch_sources(&mut self, hops: &[&mut Hop<'a>]) -> Result<(), Error> {
        let answered = std::mem::take(&mut self.answered);
        let fetches = hops.iter().filter(|hop| hop.path == Path::Fetch);
        let sources = fetches.map(|hop| hop.source);
        (self.transport).sync(sources.filter(|source| !answered.contains(source)))
    }

    pub(super) fn issue_fetches(&self, hops: &mut [&mut Hop<'a>]) -> Result<Vec<Fetch<'a>>, Error> {
        let issue = |hop: &mut &mut Hop<'a>| {
            let (source, target) = (hop.source, hop.target);
            hop.arrived = Some(self.transport.copy(hop.tensor.clone(), source, target)?);
            Ok(Fetch { source, target })
        };
        let fetches = hops.iter_mut().filter(|hop| hop.path == Path::Fetch);
        fetches.map(issue).collect()
    }

    /// Checks that the sources outlived their transfers. A dead source can end its target's session
    /// too, so it is blamed first.
    pub(super) fn check_fetched(
        &mut self,
        fetches: &[Fetch<'a>],
        fetched: Result<(), Error>,
        acknowledgements: Vec<Read<'_>>,
    ) -> Result<(), Error> {
        let transport = self.transport;
        if let Err(error) = &fetched {
            let failed = |fetch: &&Fetch<'_>| error.device() == Some(&fetch.target.device);
            for fetch in fetches.iter().filter(failed) {
                transport.fail_if_gone(fetch.source)?;
            }
            return fetched;
        }
        transport.finish_reads(acknowledgements)?;
        let sources = distinct(fetches.iter().map(|fetch| fetch.source));
        transport.sync(sources.iter().copied())?;
        self.answered.extend(sources);
        self.answered
            .extend(fetches.iter().map(|fetch| fetch.target));
        Ok(())
    }
}

impl Transport {
    /// Waits for a transfer between servers that burn has issued by itself.
    pub(super) fn await_fetch(&self, source: &Endpoint, target: &Endpoint) -> Result<(), Error> {
        let probe = (Fetch { source, target }, self.start_probe(target)?);
        await_fetches(self, vec![probe], first_patience(Default::default()))?;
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
