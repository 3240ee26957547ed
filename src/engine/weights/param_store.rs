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

/// What one rank holds of a module's tensors, by position.
pub(super) type Held = Vec<Option<AnyTensor>>;

/// A tensor at home that every rank is to have.
pub(crate) struct Wanted {
    pub(crate) id: ParamId,
    pub(crate) tensor: AnyTensor,
    pub(crate) is_frozen: bool,
}

/// The copies of one tensor.
#[derive(Clone, Debug)]
struct Slot {
    id: ParamId,
    /// The tensor at home, as it was when the copies were made.
    source: AnyTensor,
    copies: Arc<[(Endpoint, AnyTensor)]>,
    /// Whether it has had a gradient, so that the next optimizer step will change it.
    has_gradient: bool,
}

impl Slot {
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

    fn on(&self, rank: &Endpoint) -> Option<&AnyTensor> {
        let found = self.copies.iter().find(|(at, _)| at == rank);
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

/// One slot per position of a module's tensors. Any slot may be stale, so none is used unchecked.
#[derive(Debug, Default)]
pub(crate) struct ParamStore(Mutex<Vec<Option<Slot>>>);

impl ParamStore {
    /// A store for a module that is about to change, while its clones go on with this one.
    ///
    /// Before an optimizer step it lets go of the tensors that the step will change. Otherwise
    /// their old values would stay in memory, only to be compared.
    pub(crate) fn fork(&self, is_step: bool) -> Self {
        let keep =
            |slot: &Option<Slot>| slot.clone().filter(|slot| !(is_step && slot.has_gradient));
        Self(Mutex::new(self.0.lock().iter().map(keep).collect()))
    }

    pub(crate) fn note_gradients(&self, grads: &[Option<Flat>]) {
        for (slot, grad) in self.0.lock().iter_mut().zip(grads) {
            if let Some(slot) = slot {
                slot.has_gradient |= grad.is_some();
            }
        }
    }

    /// Stops trusting what is on a device that has failed.
    pub(crate) fn forget(&self, device: &Device) {
        for slot in self.0.lock().iter_mut().flatten() {
            slot.retain(|at| at.device != *device);
        }
    }

    /// Takes in the `copies`, by rank, that a caller has made of `source`, and gives those after
    /// the home. If some devices have none, it drops the old copies.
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
        slots[position] = is_everywhere.then(|| Slot::new(id, tensor, devices, copies));
        slots[position].as_ref().map(Slot::tensors)
    }

    /// Sends what the devices of `collective` lack, and gives what each after the home holds of the wanted tensors. Current
    /// copies on the transport's other devices stay.
    pub(crate) fn refresh(
        &self,
        wanted: Vec<Option<Wanted>>,
        collective: Collective<'_>,
    ) -> Result<Vec<Held>, Error> {
        let (transport, away) = (collective.transport, &collective.devices[HOME + 1..]);
        let mut slots = self.current_slots(&wanted, collective)?;
        // Stale copies go before their successors come.
        self.0.lock().clone_from(&slots);

        let lacks =
            |slot: &Option<Slot>, rank| slot.as_ref().is_none_or(|slot| slot.on(rank).is_none());
        let stale = wanted.into_iter().zip(&mut slots);
        let stale = stale.filter(|(_, slot)| away.iter().any(|rank| lacks(slot, rank)));
        let stale = Vec::from_iter(stale.filter_map(|(wanted, slot)| Some((wanted?, slot))));
        if !stale.is_empty() {
            let targets = away
                .iter()
                .filter(|rank| stale.iter().any(|(_, slot)| lacks(slot, rank)));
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
            // Calls from other threads will use these copies.
            transport.publish(&devices[HOME + 1..])?;
            for ((wanted, slot), copies) in stale.into_iter().zip(copies) {
                let mut new = Slot::new(wanted.id, wanted.tensor, devices, copies);
                if let Some(mut old) = slot.take() {
                    old.retain(|at| !devices.contains(at));
                    new.copies = [old.copies, new.copies].concat().into();
                }
                *slot = Some(new);
            }
            self.0.lock().clone_from(&slots);
        }
        let held = |rank| {
            slots
                .iter()
                .map(|slot| slot.as_ref()?.on(rank).cloned())
                .collect()
        };
        Ok(away.iter().map(held).collect())
    }

    /// For each wanted tensor, the slot that holds its value, if there is one.
    fn current_slots(
        &self,
        wanted: &[Option<Wanted>],
        collective: Collective<'_>,
    ) -> Result<Vec<Option<Slot>>, Error> {
        let Collective { devices, transport } = collective;
        let old = self.0.lock().clone();
        // A tensor keeps its id when layers are added before it, and its position when it is loaded.
        let by_id: HashMap<_, _> = old.iter().flatten().map(|slot| (slot.id, slot)).collect();
        let mut slots = vec![None; wanted.len()];
        let (mut compared, mut verdicts) = (Vec::new(), Vec::new());
        for (position, wanted) in wanted.iter().enumerate() {
            let Some(Wanted { id, tensor, .. }) = wanted else {
                continue;
            };
            let in_place = old.get(position).and_then(Option::as_ref);
            // Clones share an id, so the slot in the same position comes first.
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
            slots[position] = Some(Slot {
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
