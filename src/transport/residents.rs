//! State that lies on a worker alone, and has to be fetched before that worker is let go.
//!
//! `set_devices` is a method of the wrapper, which knows nothing of the optimizers that have used it. So they list such state here.

use std::fmt;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::Transport;
use crate::compat::Kind;
use crate::devices::{Endpoint, distinct};
use crate::error::Error;
use crate::panics::catch;

/// A worker that is let go has nothing to do, so one that takes longer is gone.
const PATIENCE: Duration = Duration::from_secs(5);

/// Its clones are one list, which passes from each transport of a wrapper to the next.
#[derive(Clone, Default)]
pub(crate) struct Residents(Arc<Mutex<Vec<Weak<dyn Leaving>>>>);

trait Leaving: Send + Sync {
    fn on(&self) -> &Endpoint;

    fn fetch(&self, transport: &Transport);
}

/// Something on a worker, and its copy in host memory once that has been fetched.
pub(crate) struct Resident<T> {
    on: Endpoint,
    read: Box<Read<T>>,
    copy: OnceLock<T>,
}

type Read<T> = dyn Fn(&Transport) -> Result<T, Error> + Send + Sync;

impl<T> Resident<T> {
    pub(crate) fn fetched(&self) -> Option<&T> {
        self.copy.get()
    }
}

impl<T: Send + Sync> Leaving for Resident<T> {
    fn on(&self) -> &Endpoint {
        &self.on
    }

    fn fetch(&self, transport: &Transport) {
        if self.copy.get().is_none()
            && let Ok(Ok(copy)) = catch(|| (self.read)(transport))
        {
            let _ = self.copy.set(copy);
        }
    }
}

impl Transport {
    /// If `on` is a worker, lists something that is there for as long as the result lives. `read` makes the way to fetch it.
    pub(crate) fn resident<T: Send + Sync + 'static, R>(
        &self,
        on: &Endpoint,
        read: impl FnOnce() -> R,
    ) -> Option<Arc<Resident<T>>>
    where
        R: Fn(&Self) -> Result<T, Error> + Send + Sync + 'static,
    {
        (on.kind == Kind::Remote).then(|| {
            let resident = Arc::new(Resident {
                on: on.clone(),
                read: Box::new(read()),
                copy: OnceLock::new(),
            });
            let mut all = self.drivers.residents.0.lock();
            if all.len() == all.capacity() {
                all.retain(|other| other.strong_count() > 0);
                let len = all.len();
                all.reserve(len);
            }
            all.push(Arc::downgrade(&resident) as _);
            resident
        })
    }

    /// Fetches what is on workers that are not among `staying`. What cannot be fetched is missed where it is next needed.
    pub(crate) fn fetch_from_leaving(&self, staying: &[Endpoint]) {
        let _call = self.begin_call();
        let mut all = Vec::from_iter(
            self.drivers
                .residents
                .0
                .lock()
                .iter()
                .filter_map(Weak::upgrade),
        );
        all.retain(|resident| !staying.contains(resident.on().main()));
        for session in distinct(all.iter().map(|resident| resident.on())) {
            if self
                .sync_within([session], PATIENCE.min(self.timeout))
                .is_ok()
            {
                all.iter()
                    .filter(|resident| resident.on() == session)
                    .for_each(|resident| resident.fetch(self));
            }
        }
    }
}

impl fmt::Debug for Residents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Residents")
    }
}
