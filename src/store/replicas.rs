//! What a wrapper keeps from call to call.

use std::sync::{Arc, Mutex};

use burn::module::Module;
use burn::tensor::Device;

use super::{ParamStore, Placement, Templates};
use crate::error::Error;
use crate::runtime::{Mesh, Stage, lock};

/// What is known of one state of a module. It is replaced whenever the module can have changed, and
/// only the store is passed on. A version number would not do: two clones that diverge would count
/// alike.
pub(crate) struct Replicas<M> {
    placement: Mutex<Option<Arc<Placement>>>,
    /// The module on each rank after the home.
    templates: Mutex<Option<Vec<M>>>,
    pub(crate) store: Arc<ParamStore>,
}

impl<M> Replicas<M> {
    pub(crate) fn new(store: Arc<ParamStore>) -> Arc<Self> {
        Arc::new(Self {
            placement: Mutex::default(),
            templates: Mutex::default(),
            store,
        })
    }

    /// Those of the module's next state, which `is_step` says that an optimizer makes.
    pub(crate) fn successor(&self, is_step: bool) -> Arc<Self> {
        Self::new(Arc::new(self.store.fork(is_step)))
    }

    /// Stops trusting what is on a device that has failed.
    pub(crate) fn forget(&self, device: &Device) {
        *lock(&self.templates) = None;
        self.store.forget(device);
    }
}

impl<M: Module> Replicas<M> {
    pub(crate) fn placement(&self, module: &M, mesh: &Mesh) -> Result<Arc<Placement>, Error> {
        if let Some(known) = lock(&self.placement).clone() {
            return Ok(known);
        }
        let survey = || Placement::new(module, mesh.endpoints(), &mesh.transport);
        let placement = Arc::new(mesh.stage(Stage::Replicate, &[], survey)?);
        *lock(&self.placement) = Some(placement.clone());
        Ok(placement)
    }

    /// The module on every rank. Weights are sent only if they have changed, and only once however
    /// many threads ask.
    pub(crate) fn templates(
        &self,
        module: &M,
        placement: &Placement,
        mesh: &Mesh,
    ) -> Result<Templates<M>, Error> {
        let statistics = placement.statistics(module, &mesh.transport)?;
        let mut modules = vec![module.clone()];
        if placement.topology.ranks.len() > 1 {
            let kept = || lock(&self.templates).clone();
            let (module, statistics) = (module.clone(), &statistics);
            let make = move || {
                if let Some(made_meanwhile) = kept() {
                    return Ok(made_meanwhile);
                }
                let made = placement.copy(&module, statistics, &self.store, &mesh.transport)?;
                *lock(&self.templates) = Some(made.clone());
                Ok(made)
            };
            modules.extend(kept().map_or_else(|| mesh.exclusively(make)?, Ok::<_, Error>)?);
        }
        Ok(Templates {
            modules,
            statistics,
        })
    }
}
