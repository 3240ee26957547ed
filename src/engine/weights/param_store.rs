//! What each device holds of each tensor, and whether that is current.
//!
//! A module can change in many ways, and most of them leave most tensors alone: an optimizer step
//! on a LoRA model, a write to a plain field, a switch to validation mode. burn gives no notice of
//! which tensors changed. So beside the copies of a tensor the store keeps a clone of the tensor at
//! home that they were made from. That clone costs no memory while the tensor is unchanged. When
//! the module may have changed, each tensor is compared with its clone, on the home device, and only
//! those that differ are sent. However a change was made, it is found.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::ParamId;
use burn::tensor::Device;
use parking_lot::Mutex;

use crate::comm::collective::{Collective, Owned};
use crate::compat::{cat, share_memory};
use crate::device::report::Content;
use crate::device::{Endpoint, HOME};
use crate::error::Error;
use crate::params::Visited;
use crate::util::tensor::{AnyTensor, Flat};

/// One device's copies of a module's tensors, in the order in which a visitor meets them.
pub(super) type Held = Vec<Option<AnyTensor>>;

/// A tensor on the home device that is to be copied to the other devices.
pub(crate) struct Wanted {
    pub(crate) id: ParamId,
    pub(crate) tensor: AnyTensor,
    pub(crate) is_frozen: bool,
}

/// The copies of one tensor on the devices other than the home.
#[derive(Clone, Debug)]
struct CopySlot {
    id: ParamId,
    /// The tensor at home, as it was when the copies were made.
    source: AnyTensor,
    copies: Arc<[(Endpoint, AnyTensor)]>,
    /// Whether the tensor has had a gradient, so that the next optimizer step will change it.
    has_gradient: bool,
}

impl CopySlot {
    fn new(id: ParamId, source: AnyTensor, devices: &[Endpoint], copies: Vec<AnyTensor>) -> Self {
        let shape = source.shape();
        let copies = copies.into_iter().map(|copy| copy.reshape(shape.clone()));
        let away = devices.iter().cloned().zip(copies).skip(HOME + 1);
        Self {
            id,
            source,
            copies: away.collect(),
            has_gradient: false,
        }
    }

    fn tensors(&self) -> Vec<AnyTensor> {
        self.copies.iter().map(|(_, copy)| copy.clone()).collect()
    }

    fn on(&self, endpoint: &Endpoint) -> Option<&AnyTensor> {
        let found = self.copies.iter().find(|(at, _)| at == endpoint);
        found.map(|(_, copy)| copy)
    }

    fn retain(&mut self, keep: impl Fn(&Endpoint) -> bool) {
        if !self.copies.iter().all(|(at, _)| keep(at)) {
            self.copies = self
                .copies
                .iter()
                .filter(|(at, _)| keep(at))
                .cloned()
                .collect();
        }
    }
}

/// The device copies of a module's tensors, with one slot per tensor. Any slot may be stale, so each is checked before
/// use.
#[derive(Debug, Default)]
pub(crate) struct ParamStore(Mutex<Vec<Option<CopySlot>>>);

impl ParamStore {
    /// Returns a new store for a module that is about to change, while the module's clones keep using this store.
    ///
    /// If `is_step`, the new store omits the tensors that the optimizer step will change. Otherwise their old values
    /// would stay in memory, only to be compared.
    pub(crate) fn fork(&self, is_step: bool) -> Self {
        let keep =
            |slot: &Option<CopySlot>| slot.clone().filter(|slot| !(is_step && slot.has_gradient));
        Self(Mutex::new(self.0.lock().iter().map(keep).collect()))
    }

    pub(crate) fn note_gradients(&self, grads: &[Option<Flat>]) {
        for (slot, grad) in self.0.lock().iter_mut().zip(grads) {
            if let Some(slot) = slot {
                slot.has_gradient |= grad.is_some();
            }
        }
    }

    /// Drops all copies on `device`, which has failed.
    pub(crate) fn forget(&self, device: &Device) {
        for slot in self.0.lock().iter_mut().flatten() {
            slot.retain(|at| at.device != *device);
        }
    }

    /// Stores the `copies` of `source` that the caller has made, one per device, and returns those away from the home.
    /// If some device has no copy, it empties the slot and returns `None`.
    pub(super) fn insert(
        &self,
        position: usize,
        source: &Visited,
        devices: &[Endpoint],
        copies: Vec<AnyTensor>,
    ) -> Option<Vec<AnyTensor>> {
        let mut slots = self.0.lock();
        let len = slots.len().max(position + 1);
        slots.resize(len, None);
        let (id, tensor) = (source.id, source.tensor.clone().without_autodiff());
        let is_everywhere = copies.len() == devices.len();
        slots[position] = is_everywhere.then(|| CopySlot::new(id, tensor, devices, copies));
        slots[position].as_ref().map(CopySlot::tensors)
    }

    /// Sends each wanted tensor to the devices of `collective` that lack a current copy, and returns the copies on each
    /// device other than the home. Current copies on the transport's other devices are kept.
    pub(crate) fn refresh(
        &self,
        wanted: Vec<Option<Wanted>>,
        collective: Collective<'_>,
    ) -> Result<Vec<Held>, Error> {
        let (transport, away) = (collective.transport, &collective.devices[HOME + 1..]);
        let mut slots = self.current_slots(&wanted, collective)?;
        // Stale copies are freed before the new ones are sent, so that a device never holds both.
        self.0.lock().clone_from(&slots);

        let lacks = |slot: &Option<CopySlot>, endpoint| {
            slot.as_ref().is_none_or(|slot| slot.on(endpoint).is_none())
        };
        let stale = wanted.into_iter().zip(&mut slots);
        let stale = stale.filter(|(_, slot)| away.iter().any(|endpoint| lacks(slot, endpoint)));
        let stale = Vec::from_iter(stale.filter_map(|(wanted, slot)| Some((wanted?, slot))));
        if !stale.is_empty() {
            let targets = away
                .iter()
                .filter(|endpoint| stale.iter().any(|(_, slot)| lacks(slot, endpoint)));
            let devices = &Vec::from_iter(
                [&collective.devices[HOME]]
                    .into_iter()
                    .chain(targets)
                    .cloned(),
            );
            let owned = stale.iter().map(|(wanted, _)| Owned {
                tensor: wanted.tensor.clone(),
                owner: HOME,
                outlasts: wanted.is_frozen,
            });
            let collective = Collective { devices, transport };
            let copies = collective.all_gather(owned.collect(), Content::Weights)?;
            // The copies are published because calls from other threads, in other streams, will use them.
            transport.publish(&devices[HOME + 1..])?;
            for ((wanted, slot), copies) in stale.into_iter().zip(copies) {
                let mut new = CopySlot::new(wanted.id, wanted.tensor, devices, copies);
                if let Some(mut old) = slot.take() {
                    old.retain(|at| !devices.contains(at));
                    new.copies = [old.copies, new.copies].concat().into();
                }
                *slot = Some(new);
            }
            self.0.lock().clone_from(&slots);
        }
        let held = |endpoint| {
            slots
                .iter()
                .map(|slot| slot.as_ref()?.on(endpoint).cloned())
                .collect()
        };
        Ok(away.iter().map(held).collect())
    }

    /// For each wanted tensor, the slot that holds its value, if there is one.
    fn current_slots(
        &self,
        wanted: &[Option<Wanted>],
        collective: Collective<'_>,
    ) -> Result<Vec<Option<CopySlot>>, Error> {
        let Collective { devices, transport } = collective;
        let old = self.0.lock().clone();
        // Slots are matched by id or by position: a tensor keeps its id when layers are added before it, and its
        // position when a record is loaded.
        let by_id: HashMap<_, _> = old.iter().flatten().map(|slot| (slot.id, slot)).collect();
        let mut slots = vec![None; wanted.len()];
        let (mut compared, mut verdicts) = (Vec::new(), Vec::new());
        for (position, wanted) in wanted.iter().enumerate() {
            let Some(Wanted { id, tensor, .. }) = wanted else {
                continue;
            };
            let in_place = old.get(position).and_then(Option::as_ref);
            // Clones of a parameter share an id, so a matching slot in the same position is preferred.
            let candidate = (in_place.filter(|slot| slot.id == *id))
                .or(by_id.get(id).copied())
                .or(in_place);
            let candidate = candidate.filter(|slot| is_comparable(&slot.source, tensor));
            let Some(mut slot) = candidate.cloned() else {
                continue;
            };
            slot.retain(|at| devices.contains(at) || transport.serves(at));
            if slot.copies.is_empty() {
                continue;
            }
            if tensor.len() > 0 && !share_memory(&slot.source, tensor) {
                compared.push(position);
                verdicts.push(slot.source.clone().equals(tensor.clone()));
            }
            slots[position] = Some(CopySlot {
                id: *id,
                source: tensor.clone(),
                ..slot
            });
        }
        if !verdicts.is_empty() {
            let verdicts = transport.read_from(cat(verdicts), &devices[HOME])?;
            for (position, verdict) in compared.into_iter().zip(verdicts.iter::<f64>()) {
                slots[position].take_if(|_| verdict == 0.0);
            }
        }
        Ok(slots)
    }
}

fn is_comparable(a: &AnyTensor, b: &AnyTensor) -> bool {
    a.shape() == b.shape() && a.dtype() == b.dtype() && a.device() == b.device()
}
