//! A second session for each server, which does its fetching.
//!
//! A session that fetches from another server waits for it, and closes if that one has died. So where a
//! server allows it, the fetching is left to an *inbox*: another session on the same device, which holds
//! nothing that matters. Once the inbox has shown that a tensor came, it hands it over without a copy.
//! The server's own session thus never depends on a peer. It fails only if its server does, so the blame
//! cannot go astray, and it is free to work while its inbox waits.
//!
//! An inbox that closes takes with it what has not been taken over yet, and the taker would wait for
//! ever. So after a hand-over it fetches nothing until the server has answered.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use burn::tensor::Tensor;
use parking_lot::Mutex;

use super::flight::Hop;
use super::parcel::Parcel;
use super::side::SideSession;
use super::{Endpoint, Read, Transport, distinct};
use crate::compat::first_patience;
use crate::devices::Label;
use crate::error::Error;
use crate::params::AnyTensor;

/// How long a session that has nothing to do is given to answer, before another is opened.
pub(super) const MOMENT: Duration = Duration::from_millis(100);

/// An inbox that has been found silent this often waits for something that will never come.
const SILENCES_ALLOWED: u32 = 3;

/// The servers' further sessions. burn never closes one, so they serve every wrapper.
#[derive(Debug, Default)]
pub(crate) struct Sessions {
    /// The inboxes that are not in use.
    idle: Mutex<Vec<Session>>,
    pub(super) sides: Mutex<Vec<SideSession>>,
    /// The servers that allow no second session.
    refusing: Mutex<Vec<Endpoint>>,
}

#[derive(Clone, Debug)]
struct Session {
    server: Endpoint,
    inbox: Endpoint,
    /// If it was given back with work under way, how often it has been found silent since.
    silences: Option<u32>,
    /// How long its last fetches took.
    last_wait: Duration,
}

impl Sessions {
    pub(crate) const fn new() -> Self {
        Self {
            idle: Mutex::new(Vec::new()),
            sides: Mutex::new(Vec::new()),
            refusing: Mutex::new(Vec::new()),
        }
    }
}

/// An inbox in use.
pub(super) struct Inbox<'a> {
    transport: &'a Transport,
    /// The session that takes its tensors over.
    pub(super) server: &'a Endpoint,
    session: Session,
    /// What it has been told to fetch and has not shown yet, by the number of its hop.
    expected: Vec<(usize, AnyTensor)>,
    sources: Vec<&'a Endpoint>,
    since: Instant,
    /// All of that, ready to be handed over, and the read that shows it.
    proof: Option<(Parcel, Read<'a>)>,
    /// What has been handed over, and not asked for yet.
    delivered: HashMap<usize, AnyTensor>,
    /// Whether the server has yet to answer after a hand-over, and the probe for that if there is one.
    handed_over: Option<Option<Read<'a>>>,
}

impl Transport {
    /// Whether `server` fetches through an inbox.
    pub(crate) fn has_inbox(&self, server: &Endpoint) -> Result<bool, Error> {
        let server = server.server();
        let is_sound = |session: &Session| session.server == *server && session.silences.is_none();
        let is_known = self.driver.sessions().idle.lock().iter().any(is_sound);
        Ok(is_known || self.take_inbox(server)?.is_some())
    }

    /// An inbox for `taker` that has nothing to do, unless the server allows none.
    pub(super) fn take_inbox<'a>(
        &'a self,
        taker: &'a Endpoint,
    ) -> Result<Option<Inbox<'a>>, Error> {
        let (pool, server) = (self.driver.sessions(), taker.server());
        if pool.refusing.lock().contains(server) {
            self.meter.warn(NO_INBOX);
            return Ok(None);
        }
        let is_sound =
            |session: &mut Session| session.server == *server && session.silences.is_none();
        let idle = pool.idle.lock().extract_if(.., is_sound).next();
        let session = match idle.or_else(|| self.recover_inbox(server)) {
            Some(session) => session,
            None => {
                let Some(inbox) = self.open_session(server)? else {
                    pool.refusing.lock().push(server.clone());
                    return self.take_inbox(server);
                };
                Session {
                    server: server.clone(),
                    inbox,
                    silences: None,
                    last_wait: Duration::ZERO,
                }
            }
        };
        Ok(Some(Inbox {
            transport: self,
            server: taker,
            session,
            expected: Vec::new(),
            sources: Vec::new(),
            delivered: HashMap::new(),
            since: Instant::now(),
            proof: None,
            handed_over: None,
        }))
    }

    /// Looks at the inboxes that a fault has left behind, and gives one that has got over it. Those of
    /// the same device under an earlier name are looked at too, since nobody else will.
    fn recover_inbox(&self, server: &Endpoint) -> Option<Session> {
        let idle = &self.driver.sessions().idle;
        let is_suspect = |session: &mut Session| match session.server == *server {
            true => session.silences.is_some(),
            false => session.server.has_the_label_of(server),
        };
        let suspects = Vec::from_iter(idle.lock().extract_if(.., is_suspect));
        let mut found = None;
        for mut session in suspects {
            // It may have handed something over that its server has not taken yet.
            let answers = |end| {
                self.start_probe(end)?
                    .wait_for(MOMENT)
                    .map(|data| data.is_some())
            };
            session.silences = match answers(&session.inbox)
                .and_then(|yes| Ok(yes && answers(&session.server)?))
            {
                Ok(true) => None,
                Ok(false) => Some(session.silences.unwrap_or(0) + 1),
                Err(_) => Some(SILENCES_ALLOWED),
            };
            match session.silences {
                Some(SILENCES_ALLOWED..) => self.driver.retire(&session.inbox),
                None if found.is_none() && session.server == *server => found = Some(session),
                _ => idle.lock().push(session),
            }
        }
        found
    }

    pub(super) fn open_session(&self, server: &Endpoint) -> Result<Option<Endpoint>, Error> {
        self.sync([server])?;
        let (mut opening, start) = (self.driver.open_session(server), Instant::now());
        loop {
            let outcome = opening(MOMENT);
            if let Ok(Some(inbox)) = outcome {
                return Ok(inbox);
            }
            // burn keeps trying to reach a server that has died.
            self.sync_within([server], self.timeout.saturating_sub(start.elapsed()))?;
            if outcome.is_err() || start.elapsed() > self.timeout {
                let reason = outcome.err().unwrap_or_else(|| "no answer".to_owned());
                return Err(self.blame(server, format!("it takes no new connection ({reason})")));
            }
        }
    }
}

const NO_INBOX: &str = "a server allows no second session, so transfers to it are slower, and a \
    peer's death can end its session; serve with `burn-data-parallel-worker` over WebSocket, and \
    give the token in BURN_REMOTE_TOKEN";

impl<'a> Inbox<'a> {
    /// Has it fetch the tensor of `hop`.
    pub(super) fn fetch(&mut self, hop: &Hop<'a>) -> Result<(), Error> {
        self.await_server()?;
        if self.expected.is_empty() {
            self.since = Instant::now();
        }
        self.proof = None;
        // Noted first, since it is unsound from here on.
        self.session.silences = Some(0);
        let fetched = (self.transport).copy(hop.tensor.clone(), hop.source, &self.session.inbox)?;
        self.expected.push((hop.number, fetched));
        self.sources.push(hop.source);
        Ok(())
    }

    /// Asks for a corner of all that is expected, or whether what was handed over has been taken.
    pub(super) fn ask(&mut self) -> Result<(), Error> {
        if self.proof.is_none() && !self.expected.is_empty() {
            let parcel = Parcel::new(
                self.expected
                    .iter()
                    .map(|(_, tensor)| tensor.clone())
                    .collect(),
            );
            let corners = parcel
                .tensors()
                .filter_map(|tensor| tensor.clone().corner());
            let (corners, inbox) = (Vec::from_iter(corners), &self.session.inbox);
            let read = match corners.is_empty() {
                true => self.transport.start_probe(inbox)?,
                false => self
                    .transport
                    .start_read(Tensor::cat(corners, 0).into(), inbox)?,
            };
            self.proof = Some((parcel, read));
        }
        if let Some(probe @ None) = &mut self.handed_over {
            *probe = Some(self.transport.start_probe(self.server)?);
        }
        Ok(())
    }

    /// Waits for the tensor of the hop with this `number`, and gives it on the taker's session.
    pub(super) fn take(&mut self, number: usize) -> Result<Option<AnyTensor>, Error> {
        if !self.delivered.contains_key(&number) {
            let parcel = self.await_fetches()?;
            self.handed_over = Some(None);
            let tensors = parcel.pass(self.transport, [&self.session.inbox, self.server])?;
            self.delivered.extend(
                self.expected
                    .drain(..)
                    .map(|(number, _)| number)
                    .zip(tensors),
            );
            self.sources.clear();
        }
        Ok(self.delivered.remove(&number))
    }

    /// Waits until the server has taken what was handed over.
    pub(super) fn await_server(&mut self) -> Result<(), Error> {
        if self.handed_over.is_some() {
            self.ask()?;
            self.transport
                .finish_reads(Vec::from_iter(self.handed_over.take().flatten()))?;
            self.session.silences = None;
        }
        Ok(())
    }

    fn await_fetches(&mut self) -> Result<Parcel, Error> {
        let (transport, start) = (self.transport, Instant::now());
        let mut patience = first_patience(self.session.last_wait).max(3 * MOMENT);
        loop {
            self.ask()?;
            let left = || transport.timeout.saturating_sub(start.elapsed());
            let (parcel, mut read) = self.proof.take().expect("something is expected");
            let proof = read.wait_for(patience.min(left()));
            if let Ok(Some(_)) = proof {
                self.session.last_wait = self.since.elapsed();
                return Ok(parcel);
            }
            let sources = distinct(self.sources.iter().copied());
            let involved = sources.iter().copied().chain([self.server]);
            transport.sync_within(involved, left().max(3 * MOMENT))?;
            if proof.is_err() || left().is_zero() {
                return Err(cannot_reach(self.server, &sources));
            }
            for source in sources {
                transport.nudge(source, &self.session.inbox)?;
            }
            patience = patience.saturating_mul(2);
        }
    }
}

fn cannot_reach(target: &Endpoint, sources: &[&Endpoint]) -> Error {
    let sources = Vec::from_iter(
        sources
            .iter()
            .map(|source| Label(&source.device).to_string()),
    );
    Error::config(format!(
        "{} cannot fetch a tensor from {}, though they all answer; the workers must be able to reach \
         each other at the addresses in the device list",
        Label(&target.device),
        sources.join(" or "),
    ))
}

impl Drop for Inbox<'_> {
    fn drop(&mut self) {
        (self.expected, self.proof) = (Vec::new(), None);
        self.transport
            .driver
            .sessions()
            .idle
            .lock()
            .push(self.session.clone());
    }
}
