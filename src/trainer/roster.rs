//! The replicas that a run should have, and looking for those that are missing.

use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use burn::module::Module;

use crate::compat::Kind;
use crate::engine::Engine;
use crate::error::{Error, catch};
use crate::runtime::{Driver, Endpoint};
use crate::wrapper::{DataParallel, Seat};

const BETWEEN_LOOKS: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Roster {
    /// Each seat, with the search for its device if that is lost.
    seats: Vec<(Seat, Option<Search>)>,
    /// What the model ran on when the seats were last in line with it.
    engine: Weak<Engine>,
    has_changed: bool,
}

/// Where a thread leaves the device that it has found. It gives up when this is dropped.
type Search = Arc<OnceLock<Endpoint>>;

fn search(lost: &Endpoint, driver: &Arc<dyn Driver>) -> Search {
    let search = Search::default();
    let (wanted, lost, driver) = (Arc::downgrade(&search), lost.clone(), driver.clone());
    // A local card does not come back without a new process.
    if lost.kind == Kind::Remote {
        thread::spawn(move || {
            while wanted.strong_count() > 0 {
                if let Ok(Some(found)) = catch(|| driver.reconnect(&lost)) {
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
    /// Gives back the seats whose devices have been found. If the user has set other devices, those
    /// are the roster from now on.
    pub(super) fn take_in<M: Module>(&mut self, model: &DataParallel<M>) {
        if !self.engine.ptr_eq(&Arc::downgrade(model.engine())) {
            self.seats = model.seats().into_iter().map(|seat| (seat, None)).collect();
            (self.engine, self.has_changed) = (Arc::downgrade(model.engine()), false);
        }
        for (seat, search) in &mut self.seats {
            if let Some(found) = search.as_ref().and_then(|search| search.get().cloned()) {
                (seat.device, seat.endpoint, *search) = (found.device.clone(), found, None);
                self.has_changed = true;
            }
        }
    }

    /// Empties the seats on `lost`, and says whether there were any.
    pub(super) fn give_up(&mut self, lost: &Endpoint, driver: &Arc<dyn Driver>) -> bool {
        let mut shared = None;
        for (seat, slot) in &mut self.seats {
            if seat.endpoint == *lost && slot.is_none() {
                *slot = Some(shared.get_or_insert_with(|| search(lost, driver)).clone());
                self.has_changed = true;
            }
        }
        shared.is_some()
    }

    /// Whether any replica is left that takes rows.
    pub(super) fn can_train(&self) -> bool {
        self.present().any(Seat::takes_rows)
    }

    /// Moves `model` to the devices that are present, if it can train on them.
    pub(super) fn seat<M: Module>(&mut self, model: &mut DataParallel<M>) -> Result<(), Error> {
        if self.has_changed && self.can_train() {
            model.regroup(&Vec::from_iter(self.present().cloned()))?;
            (self.engine, self.has_changed) = (Arc::downgrade(model.engine()), false);
        }
        Ok(())
    }

    fn present(&self) -> impl Iterator<Item = &Seat> {
        let seats = self.seats.iter();
        seats.filter_map(|(seat, search)| search.is_none().then_some(seat))
    }
}
