//! One update, from batches to new weights.
//!
//! All of it is prepared on the side: on a copy of the running state, and on clones of the optimizer's
//! state. Only once every device has what it needs does anything change, and that part cannot fail.

use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;

use super::owners::Owners;
use super::precision::master_state;
use super::spares::{keepers, spares};
use super::updater::{Prepared, Updater};
use super::{Trainer, Update};
use crate::batch::{Gather, Scatter};
use crate::compat::isolate;
use crate::engine::{Accumulated, ClosureId, Loss, Training};
use crate::error::Error;
use crate::params::{AnyTensor, Entry, Replacement, Role, read, replace_tensors};
use crate::runtime::{Group, Stage};
use crate::store::Placement;

impl<M: Module> Trainer<M> {
    pub(super) fn attempt<I: Scatter + Clone, O: Gather>(
        &mut self,
        lr: &ModuleLearningRate,
        batches: &[I],
        closure: ClosureId,
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<Update<Vec<O>>, Error> {
        let (engine, placement) = (self.model.engine().clone(), self.model.placement()?);
        let (mesh, layout, main) = (&engine.mesh, &placement.layout, &placement.topology);
        let side = engine.side(&placement)?;
        let group = side
            .as_ref()
            .map_or(Group::new(mesh, main), |side| side.group(mesh));
        let buckets = side.as_ref().map_or(1, |side| side.buckets);
        let parts = self.state.parts::<M>(&self.model, (&placement, buckets));
        let parts = Vec::from_iter(parts.iter());
        let keepers = self.config.recovery.then(|| keepers(main));
        let spares = keepers
            .as_ref()
            .map(|keepers| spares(&parts, keepers, main));
        let parts = parts.into_iter().chain(spares.iter().flatten()).collect();
        let all = Owners { parts, group };
        let values = self.values(&all, &placement)?;

        let (master, precision): (&M, _) = (&self.model, self.precision.as_ref());
        let compute_dtype = precision.map(|precision| precision.dtype);
        let computed = |entry: &Entry| Entry {
            dtype: compute_dtype.unwrap_or(entry.dtype),
            ..*entry
        };
        let mut updater = Updater {
            all,
            values,
            keepers: keepers.as_deref(),
            main,
            entries: layout.entries.iter().map(computed).collect(),
            compute_dtype,
            state: &mut self.state,
            lr,
            clip_norm: self.config.clip_norm,
            steps_early: self.config.clip_norm.is_none() || (side.is_some() && !self.was_clipped),
            buckets: Vec::new(),
        };
        let mut sink = |bucket: usize, sums| {
            updater.buckets.truncate(bucket);
            updater
                .reduce(sums)
                .and_then(|reduced| updater.add(reduced))
        };
        let module = || match precision {
            Some(precision) => Ok(precision.module(master, layout)),
            None if layout.has(Role::Statistic) => Ok(isolate(master)),
            None => Ok(master.clone()),
        };
        let replicas = precision.map_or(self.model.replicas(), |precision| &precision.replicas);
        let mut training = Training {
            engine: &engine,
            module: &|| mesh.stage(Stage::Replicate, &main.ranks, module),
            replicas,
            closure,
            float: compute_dtype,
            loss_scale: self.loss_scale.map_or(1.0, |scale| scale.value),
            early: side.as_ref().map(|side| (side, &mut sink as _)),
        };
        let Accumulated {
            module,
            outputs,
            sums,
            loss,
            is_pumped,
        } = training.accumulate(batches, f)?;
        let mut update = Update {
            loss,
            grad_norm: f64::NAN,
            applied: false,
            lost: Vec::new(),
            output: outputs,
        };
        if !loss.is_finite() {
            return Ok(update);
        }

        let reduce = || {
            let mut handed = Vec::new();
            for (replica, sums) in sums {
                let ends = [main, group.topology].map(|ranks| ranks.endpoint_of(replica));
                handed.push((replica, sums.pass(&mesh.transport, ends)?));
            }
            updater.buckets.clear();
            updater.reduce(handed)
        };
        let reduced = (!is_pumped)
            .then(|| mesh.stage(Stage::Reduce, &main.ranks, reduce))
            .transpose()?;
        let (grad_norm, prepared) = mesh.stage(Stage::Update, &main.ranks, || {
            reduced
                .into_iter()
                .try_for_each(|reduced| updater.add(reduced))?;
            updater.finish()
        })?;
        if let Some(prepared) = prepared {
            let computed = replicas.placement(&module, mesh)?;
            let running_state = self.running_state(&module, &placement)?;
            self.commit(prepared, running_state, &placement, (&module, &computed));
            self.was_clipped = self.config.clip_norm.is_some_and(|max| grad_norm > max);
        }
        (update.grad_norm, update.applied) = (grad_norm, grad_norm.is_finite());
        self.loss_scale
            .iter_mut()
            .for_each(|scale| scale.observe(update.applied));
        Ok(update)
    }

    /// The value of each part, or of its whole parameter, on its owner.
    fn values(
        &mut self,
        owners: &Owners<'_>,
        placement: &Placement,
    ) -> Result<Vec<AnyTensor>, Error> {
        let (master, mesh): (&M, _) = (&self.model, self.model.mesh());
        let (layout, ranks) = (&placement.layout, &placement.topology.ranks);
        if let Some(precision) = &mut self.precision {
            precision.follow(&self.model, placement)?;
            return mesh.stage(Stage::Replicate, ranks, || {
                precision.masters(owners, (master, layout))
            });
        }
        mesh.stage(Stage::Replicate, ranks, || {
            let away = self.model.replicas().copies(master, placement, mesh)?;
            let at_home = read(master, false, |index| {
                layout.entries[index].role == Role::Trainable
            });
            let mut values = owners.values(&at_home, &away);
            let owned = owners.parts.iter().map(|part| part.rank).zip(&mut values);
            (mesh.transport).pass_each(owned.collect(), [ranks, &owners.group.topology.ranks])?;
            Ok(values)
        })
    }

    /// The running state that `module` has reached, for the model. It is empty if there is none.
    fn running_state(
        &self,
        module: &M,
        placement: &Placement,
    ) -> Result<Vec<Option<Replacement>>, Error> {
        let (layout, topology, mesh) = (&placement.layout, &placement.topology, self.model.mesh());
        if !layout.has(Role::Statistic) {
            return Ok(Vec::new());
        }
        mesh.stage(Stage::Update, &topology.ranks, || {
            let state = master_state::<M>(module, &self.model, layout);
            (mesh.transport).confirm(topology.home(), state.iter().map(|(_, new)| new.clone()))?;
            let mut all = vec![None; layout.entries.len()];
            for (index, tensor) in state {
                let shape = tensor.shape();
                all[index] = Some(Replacement { tensor, shape });
            }
            Ok(all)
        })
    }

    /// `computed` is the module that the replicas have run, and its placement.
    fn commit(
        &mut self,
        prepared: Prepared<'_>,
        mut running_state: Vec<Option<Replacement>>,
        placement: &Arc<Placement>,
        computed: (&M, &Arc<Placement>),
    ) {
        let mut values = Vec::new();
        for (part, value, state) in prepared.parts {
            *self.state.slot(part) = Some(state);
            values.push((part, value));
        }
        if !running_state.is_empty() {
            // A clone shares the running state, so this writes through.
            let (master, len) = (M::clone(&self.model), running_state.len());
            drop(replace_tensors(master, len, |at| {
                running_state.get_mut(at)?.take()
            }));
        }
        self.model.note_training();
        match &mut self.precision {
            Some(precision) => {
                self.model.take_step(placement, prepared.masters);
                precision.take_step(computed, prepared.everywhere, values, &self.model);
            }
            None => self.model.take_step(placement, prepared.everywhere),
        }
        self.steps += 1;
    }
}
