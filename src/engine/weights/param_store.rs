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
use itertools::chain;
use parking_lot::Mutex;

use crate::comm::collective::{Collective, Owned};
use crate::compat::{cat, share_memory};
use crate::device::report::Content;
use crate::device::{Endpoint, HOME};
use crate::error::Error;
use crate::params::{Entry, Role, Visited};
use crate::util::tensor::{AnyTensor, Flat};

/// One device's copies of a module's tensors, in the order in which a visitor meets them.
pub(super) type Held = Vec<Option<AnyTensor>>;

/// The copies of one of the module's tensors on the devices other than the model's own.
#[derive(Clone, Debug)]
struct CopySlot {
    id: ParamId,
    /// The tensor on the model's own device, as it was when the copies were made.
    source: AnyTensor,
    /// Each device with its copy of the tensor. The list is in an `Arc`, since cloning a tensor can be a blocking call.
    copies: Arc<Vec<(Endpoint, AnyTensor)>>,
    /// Whether the tensor has had a gradient, so that the next optimizer step will change it.
    has_gradient: bool,
}

impl CopySlot {
    /// Starts a record of the device copies of `source`, with none yet.
    fn new(source: Visited) -> Self {
        Self {
            id: source.id,
            source: source.tensor.without_autodiff(),
            copies: Arc::default(),
            has_gradient: false,
        }
    }

    /// Records the tensor's `copies`, one for each of `devices`, except the first, which is the model's own device.
    /// Copies on devices that are not listed are kept.
    fn add(&mut self, devices: &[Endpoint], copies: Vec<AnyTensor>) {
        self.retain(|at| !devices.contains(at));
        let shape = self.source.shape();
        let copies = copies.into_iter().map(|copy| copy.reshape(shape.clone()));
        let away = devices.iter().cloned().zip(copies).skip(HOME + 1);
        Arc::make_mut(&mut self.copies).extend(away);
    }

    fn on(&self, endpoint: &Endpoint) -> Option<&AnyTensor> {
        let found = self.copies.iter().find(|(at, _)| at == endpoint);
        found.map(|(_, copy)| copy)
    }

    fn retain(&mut self, keep: impl Fn(&Endpoint) -> bool) {
        if !self.copies.iter().all(|(at, _)| keep(at)) {
            Arc::make_mut(&mut self.copies).retain(|(at, _)| keep(at));
        }
    }
}

/// A cache of the copies of each of a module's tensors on other devices. Any copy may be stale, so each is checked
/// before use.
#[derive(Debug, Default)]
pub(crate) struct ParamStore(Mutex<Vec<Option<CopySlot>>>);

impl ParamStore {
    /// Returns a new cache of device copies for a module that is about to change. The module's clones keep using this
    /// one.
    ///
    /// If `is_step`, the new cache omits the tensors that the optimizer step will change. Otherwise their old values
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

    /// Caches the `copies` of the tensor `source`, one per device, and returns all but the one on the model's own
    /// device. If some device has no copy, it forgets the tensor at `position` and returns `None`.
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
        if copies.len() != devices.len() {
            slots[position] = None;
            return None;
        }
        let slot = slots[position].insert(CopySlot::new(source.clone()));
        slot.add(devices, copies);
        Some(slot.copies.iter().map(|(_, copy)| copy.clone()).collect())
    }

    /// Sends each wanted tensor to the devices of `collective` that lack a current copy, and returns the copies on each
    /// of them but the model's own. Current copies on the model's remaining devices stay cached.
    pub(super) fn refresh(
        &self,
        wanted: impl Iterator<Item = Option<Visited>>,
        entries: &[Entry],
        collective: Collective<'_>,
    ) -> Result<Vec<Held>, Error> {
        let (transport, away) = (collective.transport, &collective.devices[HOME + 1..]);
        let mut slots = Vec::from_iter(wanted.map(|tensor| tensor.map(CopySlot::new)));
        self.reuse_copies(&mut slots, collective)?;
        // Stale copies are freed before the new ones are sent, so that a device never holds both.
        self.keep(&slots);

        let (mut stale, mut owned) = (Vec::new(), Vec::new());
        for (position, slot) in slots.iter_mut().enumerate() {
            if let Some(slot) = slot
                && away.iter().any(|at| slot.on(at).is_none())
            {
                let role = entries.get(position).map(|entry| entry.role);
                owned.push(Owned {
                    tensor: slot.source.clone(),
                    owner: HOME,
                    outlasts: role != Some(Role::Trainable),
                });
                stale.push(slot);
            }
        }
        if !stale.is_empty() {
            let lacks_one = |at: &&Endpoint| stale.iter().any(|slot| slot.on(at).is_none());
            let targets = chain([&collective.devices[HOME]], away.iter().filter(lacks_one));
            let devices = &Vec::from_iter(targets.cloned());
            let copies = Collective { devices, transport }.all_gather(owned, Content::Weights)?;
            // The copies are made visible to other streams, because calls from other threads will use them.
            transport.publish(&devices[HOME + 1..])?;
            for (slot, copies) in stale.into_iter().zip(copies) {
                slot.add(devices, copies);
            }
            self.keep(&slots);
        }
        let copy_on = |at, slot: &Option<CopySlot>| slot.as_ref()?.on(at).cloned();
        let held = |at| slots.iter().map(|slot| copy_on(at, slot)).collect();
        Ok(away.iter().map(held).collect())
    }

    /// Replaces the cache's contents with `slots`, one per tensor, leaving out the tensors that have no copy on another
    /// device.
    fn keep(&self, slots: &[Option<CopySlot>]) {
        let has_copies = |slot: &&CopySlot| !slot.copies.is_empty();
        let kept = |slot: &Option<CopySlot>| slot.as_ref().filter(has_copies).cloned();
        *self.0.lock() = slots.iter().map(kept).collect();
    }

    /// Fills in each of `slots`, one per tensor, with the cached device copies of that tensor, if its value is
    /// unchanged.
    fn reuse_copies(
        &self,
        slots: &mut [Option<CopySlot>],
        collective: Collective<'_>,
    ) -> Result<(), Error> {
        let Collective { devices, transport } = collective;
        let old = self.0.lock().clone();
        // A tensor is matched to its cached copies by id or by position: it keeps its id when layers are added before
        // it, and its position when a record is loaded.
        let by_id: HashMap<_, _> = old.iter().flatten().map(|slot| (slot.id, slot)).collect();
        let (mut compared, mut verdicts) = (Vec::new(), Vec::new());
        for (position, slot) in slots.iter_mut().enumerate() {
            let Some(slot) = slot else { continue };
            let in_place = old.get(position).and_then(Option::as_ref);
            // Clones of a parameter share an id, so cached copies with the same id and the same position are preferred.
            let candidate = (in_place.filter(|known| known.id == slot.id))
                .or(by_id.get(&slot.id).copied())
                .or(in_place);
            let Some(known) = candidate.filter(|it| is_comparable(&it.source, &slot.source)) else {
                continue;
            };
            slot.copies = known.copies.clone();
            slot.retain(|at| devices.contains(at) || transport.serves(at));
            if slot.copies.is_empty() {
                continue;
            }
            slot.has_gradient = known.has_gradient;
            if slot.source.len() > 0 && !share_memory(&known.source, &slot.source) {
                verdicts.push(known.source.clone().equals(slot.source.clone()));
                compared.push(slot);
            }
        }
        if !verdicts.is_empty() {
            let verdicts = transport.read_from(cat(verdicts), &devices[HOME])?;
            for (slot, verdict) in compared.into_iter().zip(verdicts.iter::<f64>()) {
                if verdict == 0.0 {
                    (slot.copies, slot.has_gradient) = Default::default();
                }
            }
        }
        Ok(())
    }
}

fn is_comparable(a: &AnyTensor, b: &AnyTensor) -> bool {
    a.shape() == b.shape() && a.dtype() == b.dtype() && a.device() == b.device()
}
