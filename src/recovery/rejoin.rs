//! Taking a lost worker back: the replicas that a run should have, and the search for those that are missing.

use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use burn::module::Module;

use crate::devices::Endpoint;
use crate::engine::Engine;
use crate::error::Error;
use crate::panics::catch;
use crate::transport::Transport;
use crate::wrapper::{DataParallel, ReplicaSpec};

const BETWEEN_LOOKS: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Roster {
    /// Each replica, with the search for its device if that is lost.
    specs: Vec<(ReplicaSpec, Option<Search>)>,
    /// What the model ran on when these were last in line with it.
    engine: Weak<Engine>,
    has_changed: bool,
}

/// Where a thread leaves the device that it has found. It gives up when this is dropped.
type Search = Arc<OnceLock<Endpoint>>;

fn search(lost: &Endpoint, transport: &Arc<Transport>) -> Search {
    let search = Search::default();
    let (wanted, lost, transport) = (Arc::downgrade(&search), lost.clone(), transport.clone());
    // A local card does not come back without a new process.
    if lost.worker().is_some() {
        thread::spawn(move || {
            while wanted.strong_count() > 0 {
                if let Ok(Some(found)) = catch(|| transport.reconnect(&lost)) {
                    wanted.upgrade().inspect(|search| drop(search.set(found)));
                    return;
                }
                thread::sleep(BETWEEN_LOOKS);
            }
        });
    }
    search
}

impl Roster {
    /// Takes back the replicas whose devices have been found. If the user has set other devices, those
    /// are the roster from now on.
    pub(super) fn take_in<M: Module>(&mut self, model: &DataParallel<M>) {
        if !self.engine.ptr_eq(&Arc::downgrade(model.engine())) {
            self.specs = model.specs().into_iter().map(|spec| (spec, None)).collect();
            (self.engine, self.has_changed) = (Arc::downgrade(model.engine()), false);
        }
        for (spec, search) in &mut self.specs {
            if let Some(found) = search.as_ref().and_then(|search| search.get().cloned()) {
                (spec.device, spec.endpoint, *search) = (found.device.clone(), found, None);
                self.has_changed = true;
            }
        }
    }

    /// Marks the replicas on `lost` as missing, and says whether there were any.
    pub(super) fn give_up(&mut self, lost: &Endpoint, transport: &Arc<Transport>) -> bool {
        let mut shared = None;
        for (spec, slot) in &mut self.specs {
            if spec.endpoint == *lost && slot.is_none() {
                *slot = Some(
                    shared
                        .get_or_insert_with(|| search(lost, transport))
                        .clone(),
                );
                self.has_changed = true;
            }
        }
        shared.is_some()
    }

    /// Whether any replica is left that takes rows.
    pub(super) fn can_train(&self) -> bool {
        self.present().any(ReplicaSpec::takes_rows)
    }

    /// Moves `model` to the devices that are present, if it can train on them.
    pub(super) fn apply_to<M: Module>(&mut self, model: &mut DataParallel<M>) -> Result<(), Error> {
        if self.has_changed && self.can_train() {
            model.regroup(&Vec::from_iter(self.present().cloned()))?;
            (self.engine, self.has_changed) = (Arc::downgrade(model.engine()), false);
        }
        Ok(())
    }

    fn present(&self) -> impl Iterator<Item = &ReplicaSpec> {
        let specs = self.specs.iter();
        specs.filter_map(|(spec, search)| search.is_none().then_some(spec))
    }
}
