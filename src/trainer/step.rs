//! One update, from batches to new weights.
//!
//! All of it is prepared on the side: on a copy of the running state, and on clones of the optimizer's
//! state. Only once every device has what it needs does anything change, and that part cannot fail.

use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::tensor::Device;

use super::Trainer;
use super::owners::{Owners, Task};
use super::part_state::PartState;
use super::precision::{explain, master_state};
use super::spares::{keepers, spares};
use crate::batch::{Gather, Scatter};
use crate::collective::Sums;
use crate::compat::isolate;
use crate::engine::{Accumulated, ClosureId, Loss, PerReplica, Training, closure_id};
use crate::error::Error;
use crate::params::{AnyTensor, Replacement, Role, cast, read, replace_tensors};
use crate::runtime::Stage;
use crate::store::{Placement, Updated};

/// What a [`Trainer`] has made of one update's batches.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update<O = ()> {
    /// The loss of all rows together, before the update.
    pub loss: f64,
    /// The L2 norm of all gradients together, before clipping. NaN if the loss is not finite.
    pub grad_norm: f64,
    /// False if the loss or a gradient was not finite. The weights, the optimizer's state, the
    /// running statistics and the step count are then as they were.
    pub applied: bool,
    /// The devices that were given up during this update, with
    /// [`with_recovery`](crate::TrainerConfig::with_recovery).
    pub lost: Vec<Device>,
    /// What the closure passed to [`Loss::with_output`], gathered at home.
    pub output: O,
}

/// An update that only has to be put in place.
struct Prepared {
    /// The new value and state of each part, on its owner's device.
    parts: (Vec<AnyTensor>, Vec<PartState>),
    /// The model's new weights.
    updated: Vec<Updated>,
    /// The same in the compute type, and where that module is placed.
    computed: Option<(Vec<Updated>, Arc<Placement>)>,
    running_state: Vec<Option<Replacement>>,
}

impl<M: Module> Trainer<M> {
    /// Trains on one batch. `f` is as for [`par_backward`](crate::DataParallel::par_backward).
    ///
    /// # Errors
    ///
    /// Those of `par_backward`, and if `lr` is negative or not finite. Nothing has changed then.
    #[track_caller]
    pub fn step<I: Scatter + Clone, O: Gather>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        batch: I,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Update<O>, Error> {
        let mut update = self.update(&lr.into(), &[batch], closure_id(&f), &f)?;
        Ok(Update {
            output: update.output.remove(0),
            loss: update.loss,
            grad_norm: update.grad_norm,
            applied: update.applied,
            lost: update.lost,
        })
    }

    /// Makes one update from several batches of any sizes, as if they were one large batch. Only one
    /// batch's activations are in memory at a time, and the gradients travel once.
    ///
    /// Layers that look across rows, such as batch normalisation, see one batch at a time. A loss of
    /// several terms needs the counts of all batches before its first backward pass, so then `f` runs
    /// twice on each batch.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*};
    /// # use burn_data_parallel::{DataParallel, Loss, TrainerConfig};
    /// # let device = Device::flex().autodiff();
    /// # let model = DataParallel::new(LinearConfig::new(3, 1).init(&device), vec![Device::flex(); 2])?;
    /// # let mut trainer = TrainerConfig::new().init(model, AdamConfig::new().init())?;
    /// let batches = [8, 8, 3].map(|rows| Tensor::<2>::ones([rows, 3], &device));
    /// trainer.step_over(1e-3, batches, |net, x| Loss::mean(net.forward(x).square().mean()))?;
    /// assert_eq!(trainer.steps(), 1);
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`step`](Self::step), and if there are no batches.
    #[track_caller]
    pub fn step_over<I: Scatter + Clone, O: Gather>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        batches: impl IntoIterator<Item = I>,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Update<Vec<O>>, Error> {
        self.update(&lr.into(), &Vec::from_iter(batches), closure_id(&f), &f)
    }

    fn update<I: Scatter + Clone, O: Gather>(
        &mut self,
        lr: &ModuleLearningRate,
        batches: &[I],
        closure: ClosureId,
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<Update<Vec<O>>, Error> {
        if !(lr.base().is_finite() && lr.base() >= 0.0) {
            return Err(Error::config(format!(
                "the learning rate is {}; give a finite one, 0 or more",
                lr.base()
            )));
        }
        if batches.is_empty() {
            return Err(Error::EmptyBatch);
        }
        self.model.enter()?;
        let (mut update, lost) = self.surviving(|trainer| {
            trainer
                .attempt(lr, batches, closure, f)
                .map_err(|error| match &trainer.precision {
                    Some(precision) => explain(error, precision.dtype),
                    None => error,
                })
        })?;
        update.lost = lost;
        Ok(update)
    }

    fn attempt<I: Scatter + Clone, O: Gather>(
        &mut self,
        lr: &ModuleLearningRate,
        batches: &[I],
        closure: ClosureId,
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<Update<Vec<O>>, Error> {
        let placement = self.model.placement()?;
        if let Some(precision) = &mut self.precision {
            precision.follow(&self.model, &placement)?;
        }
        let (master, precision): (&M, _) = (&self.model, self.precision.as_ref());
        let (layout, ranks) = (&placement.layout, &placement.topology.ranks);
        let module = || match precision {
            Some(precision) => Ok(precision.module(master, layout)),
            None if layout.has(Role::Statistic) => Ok(isolate(master)),
            None => Ok(master.clone()),
        };
        let training = Training {
            engine: self.model.engine(),
            module: &|| self.model.mesh().stage(Stage::Replicate, ranks, module),
            replicas: precision.map_or(self.model.replicas(), |precision| &precision.replicas),
            closure,
            float: precision.map(|precision| precision.dtype),
            loss_scale: self.loss_scale.map_or(1.0, |scale| scale.value),
        };
        let Accumulated {
            module,
            outputs,
            sums,
            loss,
        } = training.accumulate(batches, f)?;

        let mut grad_norm = f64::NAN;
        if loss.is_finite() {
            grad_norm = self.apply(lr, &module, sums, &placement)?;
            if let Some(scale) = &mut self.loss_scale {
                scale.observe(grad_norm.is_finite());
            }
        }
        Ok(Update {
            loss,
            grad_norm,
            applied: grad_norm.is_finite(),
            lost: Vec::new(),
            output: outputs,
        })
    }

    /// The norm of the gradients. If that is finite, the model has stepped on them, and has the
    /// running state of `module`.
    fn apply(
        &mut self,
        lr: &ModuleLearningRate,
        module: &M,
        sums: PerReplica<Sums>,
        placement: &Arc<Placement>,
    ) -> Result<f64, Error> {
        let engine = self.model.engine().clone();
        let parts = self.state.parts::<M>(&self.model, placement);
        let has_gradient = |entry| sums.iter().any(|(_, sums)| sums.has(entry));
        let parts = Vec::from_iter(parts.iter().filter(|part| has_gradient(part.of.entry)));
        let keepers = self.config.recovery.then(|| keepers(&placement.topology));
        let spares = keepers
            .as_ref()
            .map(|keepers| spares(&parts, keepers, &placement.topology));
        let owners = Owners {
            parts: parts.into_iter().chain(spares.iter().flatten()).collect(),
            placement,
            mesh: &engine.mesh,
        };
        let (norm, prepared) = self.prepare(lr, module, sums, (&owners, keepers))?;
        let Some(mut prepared) = prepared else {
            return Ok(norm);
        };

        let (values, states) = prepared.parts;
        for (part, state) in owners.parts.iter().zip(states) {
            *self.state.slot(part) = Some(state);
        }
        if placement.layout.has(Role::Statistic) {
            // A clone shares the running state, so this writes through.
            let (master, len) = (M::clone(&self.model), prepared.running_state.len());
            drop(replace_tensors(master, len, |at| {
                prepared.running_state.get_mut(at)?.take()
            }));
        }
        self.model.note_training();
        self.model.take_step(placement, prepared.updated);
        if let Some((precision, (updated, placed))) = self.precision.as_mut().zip(prepared.computed)
        {
            precision.take_step((module, &placed), updated, (&owners, values), &self.model);
        }
        self.steps += 1;
        Ok(norm)
    }

    fn prepare(
        &mut self,
        lr: &ModuleLearningRate,
        module: &M,
        sums: PerReplica<Sums>,
        (owners, keepers): (&Owners<'_>, Option<Vec<usize>>),
    ) -> Result<(f64, Option<Prepared>), Error> {
        let (master, precision): (&M, _) = (&self.model, self.precision.as_ref());
        let Owners {
            mesh, placement, ..
        } = *owners;
        let (layout, topology) = (&placement.layout, &placement.topology);
        let replicas = precision.map_or(self.model.replicas(), |precision| &precision.replicas);
        let computed = replicas.placement(module, mesh)?;
        let primary = owners.primary();
        let grads = mesh.stage(Stage::Reduce, &topology.ranks, || {
            let mut grads = primary.reduce(sums, &computed.layout.entries)?;
            let spare = keepers.map(|keepers| primary.relay(&mut grads, &keepers));
            grads.extend(spare.transpose()?.into_iter().flatten());
            Ok(grads)
        })?;

        mesh.stage(Stage::Update, &topology.ranks, || {
            (self.state).prepare(&primary.parts, &topology.ranks, &mesh.transport)?;
            let values = match precision {
                Some(precision) => precision.masters(owners, master)?,
                None => {
                    let is_trainable = |index: usize| layout.entries[index].role == Role::Trainable;
                    let away = replicas.copies(master, placement, mesh)?;
                    owners.values(&read(master, false, is_trainable), &away)
                }
            };
            let operands = owners.parts.iter().zip(values.into_iter().zip(grads));
            let tasks = operands.filter_map(|(part, (value, grad))| {
                let state = self.state.get(part)?;
                Some(Task { value, grad, state })
            });
            let (norm, stepped) =
                owners.step_if_finite(lr, tasks.collect(), self.config.clip_norm)?;
            let Some(stepped) = stepped else {
                return Ok((norm, None));
            };

            let (values, states): (Vec<_>, _) = stepped.into_iter().unzip();
            let all = |dtype: Option<_>| {
                let values = values[..primary.parts.len()].iter().cloned();
                Vec::from_iter(values.map(|v| dtype.into_iter().fold(v, cast).into()))
            };
            let everywhere = primary.all_gather(all(precision.map(|precision| precision.dtype)))?;
            let (updated, computed) = match precision {
                Some(_) => (primary.gather(all(None))?, Some((everywhere, computed))),
                None => (everywhere, None),
            };
            let mut running_state = vec![None; layout.entries.len()];
            if layout.has(Role::Statistic) {
                let state = master_state(module, master, layout);
                (mesh.transport)
                    .confirm(topology.home(), state.iter().map(|(_, new)| new.clone()))?;
                for (index, tensor) in state {
                    let shape = tensor.shape();
                    running_state[index] = Some(Replacement { tensor, shape });
                }
            }
            let prepared = Prepared {
                parts: (values.into_iter().map(AnyTensor::from).collect(), states),
                updated,
                computed,
                running_state,
            };
            Ok((norm, Some(prepared)))
        })
    }
}
