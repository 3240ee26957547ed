//! An optimizer whose state and work are split over the replicas.

use std::fmt;
use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer, OptimizerRecord};

use super::owners::{Owners, Task};
use super::state::State;
use crate::compat::SavedState;
use crate::error::Error;
use crate::params::{Role, read, take_gradients};
use crate::runtime::{Content, Group, HOME, Stage};
use crate::store::{Placement, Updated};
use crate::wrapper::DataParallel;

/// Any of burn's optimizers, with its state and work split over the replicas, as in the first
/// stage of ZeRO.
///
/// Each replica keeps the state of a share of the weights, and updates it. The weights are those of
/// the plain optimizer, with groups, clipping and per-layer rules too. Its record is the plain
/// optimizer's, and loads with any number of replicas or none.
///
/// It is for loops that work on the gradients before the step. Where that is not needed, a
/// [`Trainer`](crate::Trainer) is faster between devices, since its gradients never come home.
///
/// ```
/// # use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*};
/// # use burn_data_parallel::{DataParallel, Loss, ShardedOptimizer};
/// # let device = Device::flex().autodiff();
/// # let mut model = DataParallel::new(LinearConfig::new(3, 1).init(&device), vec![Device::flex(); 2])?;
/// # let x = Tensor::<2>::ones([4, 3], &device);
/// let mut optim = ShardedOptimizer::new(AdamConfig::new().init());
/// let step = model.par_backward(x, |net, x| Loss::mean(net.forward(x).mean()))?;
/// optim.step(1e-3, &mut model, step.grads)?;
///
/// let plain = AdamConfig::new().init().load_record(optim.to_record()?);
/// # assert_eq!(plain.to_record().len(), 4);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
#[derive(Clone)]
pub struct ShardedOptimizer {
    /// The settings, without state.
    blank: ModuleOptimizer,
    /// `None` if a step has failed part of the way through, or a record could not be read.
    state: Option<State>,
}

impl ShardedOptimizer {
    /// Shards `optimizer`, with whatever state it has.
    pub fn new(optimizer: ModuleOptimizer) -> Self {
        let state = State::new(optimizer);
        Self {
            blank: state.blank.clone(),
            state: Some(state),
        }
    }

    /// Updates `model` from `grads`. The state follows if the devices or the frozen parameters
    /// have changed since the last step.
    ///
    /// # Errors
    ///
    /// If a replica panics or a device fails. The model is then unchanged. If the replicas had
    /// begun, the state, which is updated in place, is lost until
    /// [`load_record`](Self::load_record) restores it, and steps fail meanwhile.
    ///
    /// Also if the module has no trainable parameter or holds one twice, or the call is made from inside a
    /// replica.
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: &mut DataParallel<M>,
        grads: GradientsParams,
    ) -> Result<(), Error> {
        let (placement, updated) = model.attempt(|| {
            let placement = model.placement()?;
            let update = || self.update(&lr.into(), model, &placement, grads);
            let updated = (model.mesh()).stage(Stage::Update, &placement.topology.ranks, update)?;
            Ok((placement, updated))
        })?;
        model.take_step(&placement, updated);
        model.par_apply_edits();
        Ok(())
    }

    /// The state of all shards, as the plain optimizer would record it.
    ///
    /// # Errors
    ///
    /// If the state is lost, or cannot be read from a device.
    pub fn to_record(&self) -> Result<OptimizerRecord, Error> {
        let state = self.state.as_ref().ok_or(Error::OptimizerStateLost)?;
        state.save()?.into_record()
    }

    /// Replaces the state by that of a sharded or a plain optimizer.
    #[must_use]
    pub fn load_record(self, record: OptimizerRecord) -> Self {
        let mut saved = SavedState::default();
        let is_read = saved.add(|| record).is_ok();
        let state = is_read.then(|| State::loaded(self.blank.clone(), saved));
        Self { state, ..self }
    }

    /// Scatters the gradients to their owners, steps there, and all-gathers the new weights.
    fn update<M: Module>(
        &mut self,
        lr: &ModuleLearningRate,
        model: &DataParallel<M>,
        placement: &Arc<Placement>,
        grads: GradientsParams,
    ) -> Result<Vec<Updated>, Error> {
        let (module, mesh): (&M, _) = (model, model.mesh());
        let (layout, topology) = (&placement.layout, &placement.topology);
        if !layout.has(Role::Trainable) {
            return Err(Error::NotTraining);
        }
        layout.check_untied(module)?;
        let state = self.state.as_mut().ok_or(Error::OptimizerStateLost)?;

        let mut grads = take_gradients(module, grads);
        let parts = state.parts(module, (placement, 1));
        let parts = Vec::from_iter(parts.iter().filter(|part| grads[part.of.entry].is_some()));
        for grad in grads.iter_mut().flatten() {
            *grad = (mesh.transport).send(grad.clone(), topology.home(), Content::Gradients)?;
        }
        state.prepare(&parts, &topology.ranks, &mesh.transport)?;
        let owners = Owners {
            parts,
            group: Group::new(mesh, topology),
        };
        let at_home = read(module, false, |index| grads[index].is_some());
        let away = model.replicas().copies(module, placement, mesh)?;
        let values = owners.values(&at_home, &away);
        let grads = owners.scatter(&std::mem::take(&mut grads), Content::Gradients)?;

        // From here on the state changes in place, and a failure loses it.
        let mut state = self.state.take().ok_or(Error::OptimizerStateLost)?;
        let operands = owners.parts.iter().zip(values.into_iter().zip(grads));
        let tasks = operands.filter_map(|(part, (value, grad))| {
            let (grad, state) = (Some(grad.into_flat()).into(), state.slot(part).take()?);
            Some(Task { value, grad, state })
        });
        let mut values = Vec::new();
        for (part, (value, new)) in
            owners
                .parts
                .iter()
                .zip(owners.step(lr, tasks.collect(), 1.0)?)
        {
            *state.slot(part) = Some(new);
            values.push(value.into());
        }
        let updated = owners.all_gather(values)?;
        mesh.transport.hand_over(&topology.ranks[HOME + 1..])?;
        self.state = Some(state);
        Ok(updated)
    }
}

impl fmt::Debug for ShardedOptimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedOptimizer").finish_non_exhaustive()
    }
}
