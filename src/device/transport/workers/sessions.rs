//! Opening and reusing inboxes: the extra sessions through which a worker fetches tensors from other workers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::device::Endpoint;
use crate::device::transport::connector::Connector;
use crate::device::transport::{Transport, deadline};
use crate::error::{Error, FaultKind};

/// How long an idle connection to a worker is given to answer, before another connection is opened in its place.
pub(super) const MOMENT: Duration = Duration::from_millis(100);

/// A worker's extra connection for fetching tensors from other workers is taken to be stuck for good, and is given up,
/// once it has left this many test reads unanswered.
const SILENCES_ALLOWED: u32 = 3;

const REFUSED: &str = "a worker allows no second session, so tensors from other workers reach it by way \
    of this process; serve with `burn-data-parallel-worker` over WebSocket, and give the token in \
    BURN_REMOTE_TOKEN";

const CUT_OFF: &str = "a worker could not reach another, so tensors from other workers reach it by way of this \
    process; mend the network between them, and restart that worker";

#[derive(Debug)]
pub(crate) struct Sessions {
    pub(crate) connector: Arc<dyn Connector>,
    /// The workers' extra connections for fetching tensors from other workers, while no transfer is using them.
    pub(super) idle: Mutex<Vec<InboxSession>>,
    /// The workers that cannot fetch from other workers, each with the warning that says why.
    refusing: Mutex<Vec<(Endpoint, &'static str)>>,
}

#[derive(Clone, Debug)]
pub(super) struct InboxSession {
    main: Endpoint,
    pub(super) endpoint: Endpoint,
    /// `None` if this connection is known to be idle. Otherwise its fetch of a tensor from another worker may be
    /// unfinished, and this counts the test reads that it has left unanswered since.
    pub(super) silences: Option<u32>,
    /// How long this connection last took to fetch tensors from other workers. The next fetch waits a multiple of this
    /// before it prompts the senders again.
    pub(super) last_wait: Duration,
}

impl InboxSession {
    fn is_ready_for(&self, main: &Endpoint) -> bool {
        self.main == *main && self.silences.is_none()
    }
}

impl Sessions {
    #[cfg(any(feature = "remote", all(test, feature = "flex")))]
    pub(crate) fn new(connector: Arc<dyn Connector>) -> Arc<Self> {
        Arc::new(Self {
            connector,
            idle: Mutex::default(),
            refusing: Mutex::default(),
        })
    }

    /// Returns an idle extra connection through which the remote device `main` can fetch tensors from other workers,
    /// opening one if necessary. Returns `None`, with a warning in the report, if that worker cannot fetch.
    pub(super) fn take_inbox(
        &self,
        transport: &Transport,
        main: &Endpoint,
    ) -> Result<Option<InboxSession>, Error> {
        if self.refusal(main).is_none() {
            let is_ready = |inbox: &mut InboxSession| inbox.is_ready_for(main);
            let idle = self.idle.lock().extract_if(.., is_ready).next();
            if let Some(inbox) = idle.or_else(|| self.recover_inbox(transport, main)) {
                return Ok(Some(inbox));
            }
            if let Some(endpoint) = self.open(transport, main)? {
                return Ok(Some(InboxSession {
                    main: main.clone(),
                    endpoint,
                    silences: None,
                    last_wait: Duration::ZERO,
                }));
            }
            self.refusing.lock().push((main.clone(), REFUSED));
        }
        self.refusal(main).inspect(|why| transport.meter.warn(why));
        Ok(None)
    }

    fn refusal(&self, main: &Endpoint) -> Option<&'static str> {
        let all = self.refusing.lock();
        let (_, why) = all.iter().find(|(worker, _)| worker == main)?;
        Some(why)
    }

    /// Stops the remote device `main` from ever fetching directly from other workers again, so its tensors go through
    /// this process. Fault recovery relies on this, or it could retry a step after `Error::NoRoute` for ever.
    pub(super) fn stop_fetching(&self, main: &Endpoint) {
        self.refusing.lock().push((main.clone(), CUT_OFF));
    }

    /// Tests the worker's extra connections for fetching tensors that a fault has left with unfinished work. Returns
    /// one that answers again, and gives up those that are stuck. Connections from before the worker's restart are
    /// tested too, since nothing else would release them.
    fn recover_inbox(&self, transport: &Transport, main: &Endpoint) -> Option<InboxSession> {
        let is_suspect =
            |inbox: &mut InboxSession| inbox.main.name == main.name && !inbox.is_ready_for(main);
        let suspects = Vec::from_iter(self.idle.lock().extract_if(.., is_suspect));
        let mut found = None;
        for mut inbox in suspects {
            // The connection that runs the replica must answer too, since the fetching connection may have handed it a
            // tensor that it has not taken yet.
            let both_answer = answers(transport, &inbox.endpoint)
                .and_then(|yes| Ok(yes && answers(transport, &inbox.main)?));
            inbox.silences = match both_answer {
                Ok(true) => None,
                Ok(false) => Some(inbox.silences.unwrap_or(0) + 1),
                Err(_) => Some(SILENCES_ALLOWED),
            };
            match inbox.silences {
                Some(SILENCES_ALLOWED..) => self.connector.retire(&inbox.endpoint),
                None if found.is_none() && inbox.main == *main => found = Some(inbox),
                _ => self.idle.lock().push(inbox),
            }
        }
        found
    }

    /// Opens one more connection to the remote device `main`. Returns `None` if its worker refuses.
    fn open(&self, transport: &Transport, main: &Endpoint) -> Result<Option<Endpoint>, Error> {
        transport.sync([main])?;
        let mut opening = self.connector.open_session(main);
        let start = Instant::now();
        loop {
            let outcome = deadline::wait(&mut opening, MOMENT).transpose();
            if let Ok(Some(session)) = outcome {
                return Ok(session);
            }
            // burn keeps dialling a worker that has died, so a tiny read on the old connection checks for that.
            transport.sync_within([main], transport.timeout.saturating_sub(start.elapsed()))?;
            if outcome.is_err() || start.elapsed() > transport.timeout {
                let reason = outcome.err().unwrap_or_else(|| "no answer".to_owned());
                let message = format!("it takes no new connection ({reason})");
                return Err(main.fault(FaultKind::Lost, message));
            }
        }
    }
}

/// Whether the worker connection `session` answers a tiny read within `MOMENT`. Returns an error if it has closed.
fn answers(transport: &Transport, session: &Endpoint) -> Result<bool, Error> {
    Ok(transport.start_probe(session)?.wait_for(MOMENT)?.is_some())
}
