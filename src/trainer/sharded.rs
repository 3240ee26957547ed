//! An optimizer whose state and work are split over the replicas.

use std::collections::HashMap;
use std::fmt;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer, OptimizerRecord};

use super::owners::assign_owners;
use super::state::{State, Stepper, Task};
use crate::collective::Owned;
use crate::error::Error;
use crate::params::{AnyTensor, Role, overwrite, places, take_gradients, visited_tensors};
use crate::runtime::{Content, HOME, Stage};
use crate::store::{Leaves, Placement, Templates, Wanted};
use crate::wrapper::DataParallel;

/// Any of burn's optimizers, with its state and work split over the replicas, as in the first
/// stage of ZeRO.
///
/// Each parameter belongs, whole, to one replica, which keeps its state and updates it. So the
/// weights are those of the plain optimizer, with groups, clipping and per-layer rules too. Its
/// record is the plain optimizer's, and loads with any number of replicas or none.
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

/// A parameter's new value.
struct Updated {
    /// The index of its entry.
    index: usize,
    /// The value on each rank.
    copies: Vec<AnyTensor>,
}

impl ShardedOptimizer {
    /// Shards `optimizer`, with whatever state it has.
    pub fn new(optimizer: ModuleOptimizer) -> Self {
        Self {
            blank: optimizer.clone().load_record(OptimizerRecord::default()),
            state: Some(State::new(optimizer)),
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

        let mut weights = vec![None; placement.layout.entries.len()];
        for Updated { index, copies } in &updated {
            weights[*index] = Some(copies[HOME].clone().into_flat());
        }
        model.take_step(overwrite(M::clone(model), weights));
        // Every rank has the new weights already, so the next call need not send them.
        let ranks = &placement.topology.ranks;
        if ranks.len() > 1 {
            let visited = visited_tensors::<M>(model);
            for Updated { index, copies } in updated {
                let (id, tensor) = (
                    visited[index].id,
                    visited[index].tensor.clone().without_autodiff(),
                );
                let source = Wanted {
                    id,
                    tensor,
                    is_frozen: false,
                };
                model.store().insert(index, source, ranks, copies);
            }
        }
        Ok(())
    }

    /// The state of all shards, as the plain optimizer would record it.
    ///
    /// # Errors
    ///
    /// If the state is lost, or cannot be read from a device.
    pub fn to_record(&self) -> Result<OptimizerRecord, Error> {
        self.state
            .as_ref()
            .ok_or(Error::OptimizerStateLost)?
            .to_record()
    }

    /// Replaces the state by that of a sharded or a plain optimizer.
    #[must_use]
    pub fn load_record(self, record: OptimizerRecord) -> Self {
        let state = State::load(self.blank.clone(), record).ok();
        Self { state, ..self }
    }

    /// Scatters the gradients to their owners, steps there, and all-gathers the new weights.
    fn update<M: Module>(
        &mut self,
        lr: &ModuleLearningRate,
        model: &DataParallel<M>,
        placement: &Placement,
        grads: GradientsParams,
    ) -> Result<Vec<Updated>, Error> {
        let Placement {
            layout, topology, ..
        } = placement;
        let (module, mesh): (&M, _) = (model, model.mesh());
        let (transport, collective) = (&mesh.transport, placement.collective(&mesh.transport));
        if !layout.has(Role::Trainable) {
            return Err(Error::NotTraining);
        }
        layout.check_untied(module)?;
        let state = self.state.as_ref().ok_or(Error::OptimizerStateLost)?;

        let (mut stepping, mut owned) = (Vec::new(), Vec::new());
        let given = take_gradients(module, grads)
            .into_iter()
            .zip(assign_owners(placement));
        for (index, (grad, owner)) in given.enumerate() {
            let (Some(grad), Some(owner)) = (grad, owner) else {
                continue;
            };
            let grad = transport.send(grad, topology.home(), Content::Gradients)?;
            owned.push(Owned::new(grad, topology.rank_of[owner]));
            stepping.push((index, owner));
        }
        let ids: Vec<_> = stepping
            .iter()
            .map(|&(index, _)| layout.entries[index].id)
            .collect();
        // State on a device that has been given up is fetched by burn, which has no deadline.
        transport.sync(
            state
                .holders(&ids)
                .filter(|holder| !topology.ranks.contains(holder)),
        )?;
        let Templates {
            modules,
            statistics,
        } = model.templates(placement)?;
        let grads = collective.scatter(owned, Content::Gradients)?;

        // From here on the state changes in place, and a failure loses it.
        let mut state = self.state.take().ok_or(Error::OptimizerStateLost)?;
        let (mut states, mut places) = (state.take(&ids), places(module));
        let mut tasks: Vec<_> = topology.rank_of.iter().map(|_| HashMap::new()).collect();
        for ((&(index, owner), id), grad) in stepping.iter().zip(&ids).zip(grads) {
            let (path, grad) = (std::mem::take(&mut places[index].path), grad.into_flat());
            tasks[owner].extend(
                states
                    .remove(id)
                    .map(|state| (index, Task { path, grad, state })),
            );
        }
        let jobs = tasks
            .into_iter()
            .enumerate()
            .filter(|(_, tasks)| !tasks.is_empty());
        let jobs = jobs
            .map(|(replica, tasks)| (replica, (modules[topology.rank_of[replica]].clone(), tasks)));
        let done = mesh.run(jobs.collect(), |replica, (template, tasks)| {
            let (rank, endpoint) = (topology.rank_of[replica], topology.endpoint_of(replica));
            let net = placement.instance(&template, &statistics[rank], Leaves::None);
            let (weights, states) = Stepper {
                lr,
                transport,
                endpoint,
                tasks,
            }
            .run(&net)?;
            transport.confirm(endpoint, weights.iter().flatten().cloned())?;
            Ok((rank, weights, states))
        })?;

        let (mut indices, mut owned) = (Vec::new(), Vec::new());
        for (rank, weights, states) in done {
            states
                .into_iter()
                .for_each(|(id, stepped)| state.put_back(id, stepped));
            for (index, weight) in weights.into_iter().enumerate() {
                indices.extend(weight.is_some().then_some(index));
                owned.extend(weight.map(|weight| Owned::new(weight, rank)));
            }
        }
        let copies = collective.all_gather(owned, Content::Weights)?;
        if topology.ranks.len() > 1 {
            transport.confirm(topology.home(), copies.iter().map(|all| all[HOME].clone()))?;
            transport.hand_over(&topology.ranks[HOME + 1..])?;
        }
        self.state = Some(state);
        let updated = indices.into_iter().zip(copies);
        Ok(updated
            .map(|(index, copies)| Updated { index, copies })
            .collect())
    }
}

impl fmt::Debug for ShardedOptimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedOptimizer").finish_non_exhaustive()
    }
}
