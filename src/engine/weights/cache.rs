//! The placement and the device copies of a module, which a wrapper keeps from call to call.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::param_store::ParamStore;
use super::placement::Placement;
use super::template::{Copies, Templates};
use crate::comm::collective::Updated;
use crate::compat::{Late, PlainFields, fingerprint};
use crate::device::report::Stage;
use crate::device::{HOME, Topology};
use crate::engine::runtime::Mesh;
use crate::error::Error;
use crate::params::{Edit, Values, edit, visited_tensors};

/// What a wrapper remembers between calls while its module is unchanged: where the module's tensors lie, and their
/// copies on the other devices. Any possible change of the module replaces the cache. A version number would not do,
/// since two clones of a wrapper could reach one number with different weights.
pub(crate) struct WeightCache<M> {
    placement: Mutex<Option<Arc<Placement>>>,
    /// The parameter copies on each device that a call has needed so far.
    copies: Mutex<Copies>,
    /// For a module with plain `Tensor` fields, a hash of the module and its assembled copies on the other devices, by
    /// index. Any other module is assembled anew for each call, since a `Cell` in it can change.
    templates: Mutex<Option<(u64, BTreeMap<usize, M>)>>,
    /// The copies of single parameters on the other devices. They are carried over when the module changes and this
    /// cache is replaced, so that a parameter which has not changed is not sent again.
    pub(crate) store: Arc<ParamStore>,
    pub(crate) compared: Mutex<Compared>,
    /// The main process's weights, by index among the module's float tensors, if this process's weights differ from
    /// them by rounding. The next optimizer step starts from the main process's.
    pub(crate) main_weights: Mutex<Option<Values>>,
}

/// How far a module is known to be the same in all processes of its group.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Compared {
    #[default]
    Never,
    /// The module was the same everywhere, but each process's own optimizer has made a step since.
    BeforeItsStep,
    Fully,
}

impl<M> WeightCache<M> {
    pub(crate) fn new(store: Arc<ParamStore>) -> Arc<Self> {
        Arc::new(Self {
            placement: Mutex::default(),
            copies: Mutex::default(),
            templates: Mutex::default(),
            store,
            compared: Mutex::default(),
            main_weights: Mutex::default(),
        })
    }

    /// Returns a cache of device copies for the module after it has changed. Pass `is_step` if an optimizer changes it.
    pub(crate) fn fork(&self, is_step: bool) -> Arc<Self> {
        let next = Self::new(Arc::new(self.store.fork(is_step)));
        if is_step && *self.compared.lock() == Compared::Fully {
            *next.compared.lock() = Compared::BeforeItsStep;
        }
        next
    }

    /// Drops the cached copies of parameters on `device`, which has failed. If it is the model's own device, `copies`
    /// is emptied for all devices.
    pub(crate) fn forget(&self, device: &Device) {
        self.forget_constants();
        let placement = self.placement.lock().clone();
        let devices = placement.as_ref().map(|it| &it.topology.devices);
        let is_well = |at: usize| devices.is_some_and(|all| all[at].device != *device);
        let is_kept = |at: usize| is_well(HOME) && is_well(at);
        self.copies.lock().retain(|&at, _| is_kept(at));
        self.store.forget(device);
    }

    /// Drops the cached copies of the module on other devices, so that its plain `Tensor` fields are sent again. The
    /// copy of a field that autodiff tracks is good for only one backward pass.
    pub(crate) fn forget_constants(&self) {
        *self.templates.lock() = None;
    }
}

impl<M: Module> WeightCache<M> {
    pub(crate) fn placement(&self, module: &M, mesh: &Mesh) -> Result<Arc<Placement>, Error> {
        let health = &mesh.transport.health;
        let known = self.placement.lock().clone();
        match known {
            Some(known) if known.epoch.is_none_or(|epoch| epoch == health.epoch()) => {
                return Ok(known);
            }
            // A device has failed or come back, so what is cached by device index is cleared. `self.store` keeps the
            // parameters' copies on the remaining devices.
            Some(_) => (*self.copies.lock(), *self.templates.lock()) = Default::default(),
            None => {}
        }
        let survey = || {
            let mut placement = Placement::new(module, mesh.endpoints(), &mesh.transport)?;
            if !placement.layout.is_tracked() {
                let (replicas, epoch) = health.endpoints();
                placement.topology = Topology::new(placement.topology.home().clone(), &replicas);
                placement.epoch = Some(epoch);
            }
            placement.plain = PlainFields::of(module, &placement.layout.norm_statistics());
            Ok(placement)
        };
        let placement = Arc::new(mesh.stage(Stage::Replicate, &[], survey)?);
        *self.placement.lock() = Some(placement.clone());
        Ok(placement)
    }

    /// Returns `module` with the `updated` weights of an optimizer step and the `late` ones, which are still arriving,
    /// and a cache for that module. If every device already holds the new weights, the next call has nothing to compare
    /// or send.
    pub(crate) fn after_step(
        &self,
        module: &M,
        placement: &Arc<Placement>,
        updated: Vec<Updated>,
        late: &[(usize, Late)],
    ) -> (M, Arc<Self>) {
        let mut edits = vec![Edit::Keep; placement.layout.entries.len()];
        for new in &updated {
            edits[new.index] = Edit::Update(new.at_home());
        }
        for (index, value) in late {
            edits[*index] = Edit::Late(value.clone());
        }
        let module = edit(module.clone(), |index| edits[index].clone());
        let next = self.fork(false);
        *next.placement.lock() = Some(placement.clone());
        *next.compared.lock() = *self.compared.lock();
        let devices = &placement.topology.devices;
        if devices.len() > 1 && late.is_empty() {
            let (visited, mut all) = (visited_tensors(&module), self.copies.lock().clone());
            for Updated { index, copies } in updated {
                match next.store.insert(index, &visited[index], devices, copies) {
                    Some(away) => all.iter_mut().for_each(|(device, held)| {
                        Arc::make_mut(held)[index] = Some(away[device - 1].clone())
                    }),
                    None => all.clear(),
                }
            }
            *next.copies.lock() = all;
        }
        (module, next)
    }

    /// Returns the parameter copies on the `used` devices other than the model's own. Parameters are sent only if they
    /// have changed, and only once however many threads ask. Other devices are left alone, since they may be busy or
    /// dead.
    pub(crate) fn copies(
        &self,
        module: &M,
        used: &[usize],
        placement: &Placement,
        mesh: &Mesh,
    ) -> Result<Copies, Error> {
        let known = || {
            let all = self.copies.lock();
            let held = |device: &usize| Some((*device, all.get(device)?.clone()));
            used[HOME + 1..].iter().map(held).collect::<Option<_>>()
        };
        if let Some(copies) = known() {
            return Ok(copies);
        }
        let module = module.clone();
        let only = match used {
            [_, device] => placement.topology.replicas_at(*device).first().copied(),
            _ => None,
        };
        mesh.threads.exclusively(only, move || {
            let send = || placement.copies(&module, used, |_| false, &self.store, &mesh.transport);
            let copies = known().map_or_else(send, Ok)?;
            self.copies.lock().extend(copies.clone());
            Ok(copies)
        })?
    }

    /// Returns a copy of `module` on each of the `used` devices, from which replicas are cloned. The model's own device
    /// must be first in `used`.
    pub(crate) fn templates(
        &self,
        module: &M,
        placement: &Placement,
        used: &[usize],
        mesh: &Mesh,
    ) -> Result<Templates<M>, Error> {
        let transport = &mesh.transport;
        let mut templates = placement.home_template(module, used, transport)?;
        // Running state can change its size, so the sizes are part of the hash that a cached copy of the module must
        // match.
        let statistics = templates.statistics[HOME].iter().flatten();
        let sizes = Vec::from_iter(statistics.map(Tensor::dims));
        let current = || fingerprint(&(module, &sizes));
        let kept = self.templates.lock().as_ref().map(|(known, kept)| {
            let copy = |device: &usize| Some((*device, kept.get(device)?.clone()));
            (*known, Vec::from_iter(used.iter().filter_map(copy)))
        });
        if let Some((_, kept)) = kept.filter(|(known, _)| *known == current()) {
            templates.modules.extend(kept);
        }
        let mut lacking = used.to_vec();
        lacking.retain(|device| !templates.modules.contains_key(device));
        if lacking.is_empty() {
            return Ok(templates);
        }
        let devices = [&[HOME], &lacking[..]].concat();
        let copies = self.copies(module, &devices, placement, mesh)?;
        let has_constants = placement.assemble(module, &[], &copies, &mut templates, transport)?;
        if has_constants {
            let current = current();
            let mut kept = self.templates.lock();
            kept.take_if(|(known, _)| *known != current);
            let (_, kept) = kept.get_or_insert((current, BTreeMap::new()));
            for device in lacking {
                kept.insert(device, templates.modules[&device].clone());
            }
        }
        Ok(templates)
    }
}
