//! Taking a lost worker back: the replicas that a run should have, and which of them are missing.

use std::sync::{Arc, Weak};

use burn::module::Module;

use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::engine::Engine;
use crate::error::Error;
use crate::wrapper::{DataParallel, ReplicaSpec};

/// The replicas that a run should have, and which of them have lost their device.
#[derive(Default)]
pub(crate) struct Recovery {
    /// Each replica, with the running attempt to reconnect to its device while that device is lost.
    specs: Vec<(ReplicaSpec, Option<Search>)>,
    /// The model's `Engine` when `specs` last matched the model. Setting devices makes a new `Engine`, so another one
    /// means that the user has set new devices.
    engine: Weak<Engine>,
    has_changed: bool,
}

/// A running attempt to reconnect to a lost device. The `Transport` that lost the connection keeps retrying for as long
/// as this handle keeps it alive.
struct Search {
    transport: Arc<Transport>,
    /// The index, in `transport`, of a replica that was on the lost device.
    replica: usize,
}

impl Recovery {
    /// Takes back the replicas whose devices have been found again. If the user has set other devices on `model`, those
    /// devices replace the list of replicas.
    pub(super) fn take_in<M: Module>(&mut self, model: &DataParallel<M>) {
        if !self.engine.ptr_eq(&Arc::downgrade(&model.engine)) {
            self.specs = model.specs().into_iter().map(|spec| (spec, None)).collect();
            (self.engine, self.has_changed) = (Arc::downgrade(&model.engine), false);
        }
        for (spec, search) in &mut self.specs {
            let look = |search: &Search| search.transport.health.present(search.replica);
            if let Some(found) = search.as_ref().and_then(look) {
                (spec.device, spec.endpoint, *search) = (found.device.clone(), found, None);
                self.has_changed = true;
            }
        }
    }

    /// Marks the replicas of `model` that are on the device `lost` as missing, and starts trying to reconnect to it.
    pub(super) fn give_up<M: Module>(&mut self, lost: &Endpoint, model: &DataParallel<M>) {
        let (endpoints, transport) = (model.mesh().endpoints(), &model.mesh().transport);
        let replica = endpoints.iter().position(|endpoint| endpoint == lost);
        let on_lost = self.specs.iter_mut().filter(|(it, _)| it.endpoint == *lost);
        for (_, search) in on_lost {
            *search = replica.map(|replica| Search {
                transport: transport.clone(),
                replica,
            });
        }
        self.has_changed = true;
        transport.health.mark_lost(lost);
        transport.look_for_lost();
    }

    /// Whether any replica that takes rows of a batch still has its device.
    pub(super) fn can_train(&self) -> bool {
        self.present().any(ReplicaSpec::takes_rows)
    }

    /// Moves `model` to the devices that are present, if it can train on them.
    pub(super) fn apply_to<M: Module>(&mut self, model: &mut DataParallel<M>) -> Result<(), Error> {
        if self.has_changed && self.can_train() {
            model.regroup(&Vec::from_iter(self.present().cloned()))?;
            (self.engine, self.has_changed) = (Arc::downgrade(&model.engine), false);
        }
        Ok(())
    }

    fn present(&self) -> impl Iterator<Item = &ReplicaSpec> {
        let specs = self.specs.iter();
        specs.filter_map(|(spec, search)| search.is_none().then_some(spec))
    }
}
