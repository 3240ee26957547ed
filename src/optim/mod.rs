//! An optimizer whose state and work are split over the replicas.

mod owners;
mod record;

use std::collections::HashMap;
use std::fmt;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ParamId};
use burn::optim::{GradientsParams, ModuleOptimizer, OptimizerRecord};

use self::owners::{assign_owners, exchange};
use crate::blueprint::Blueprint;
use crate::error::Error;
use crate::params::{Values, overwrite, read, register_gradients, take_gradients};
use crate::replicate::{Leaves, instance};
use crate::report::{Cargo, Stage};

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
    /// One optimizer per replica, or a single one before the first step. Empty if the state is lost.
    shards: Vec<ModuleOptimizer>,
    /// Which shard has the state of which parameter, once that is decided.
    owners: Option<HashMap<ParamId, usize>>,
}

impl ShardedOptimizer {
    /// Shards `optimizer`, with whatever state it has.
    pub fn new(optimizer: ModuleOptimizer) -> Self {
        Self {
            blank: optimizer.clone().load_record(OptimizerRecord::default()),
            shards: vec![optimizer],
            owners: None,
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
    /// Also if the module holds a trainable parameter twice, or the call is made from inside a
    /// replica.
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        model: &mut DataParallel<M>,
        grads: GradientsParams,
    ) -> Result<(), Error> {
        let updated = model.attempt(|| {
            let blueprint = model.blueprint()?;
            let update = || self.update(&lr.into(), model, &blueprint, grads);
            (model.crew()).stage(Stage::Update, &blueprint.topology.stops, update)
        })?;
        model.replace(updated, true);
        Ok(())
    }

    /// The state of all shards, as the plain optimizer would record it.
    ///
    /// # Errors
    ///
    /// If the state is lost, or cannot be read from a device.
    pub fn to_record(&self) -> Result<OptimizerRecord, Error> {
        record::Merged::of(&self.shards)?.select(|_| true)
    }

    /// Replaces the state by that of a sharded or a plain optimizer.
    #[must_use]
    pub fn load_record(self, record: OptimizerRecord) -> Self {
        Self::new(self.blank.load_record(record))
    }

    fn update<M: Module>(
        &mut self,
        lr: &ModuleLearningRate,
        model: &DataParallel<M>,
        blueprint: &Blueprint,
        grads: GradientsParams,
    ) -> Result<M, Error> {
        let (layout, topology) = (&blueprint.layout, &blueprint.topology);
        let (module, crew): (&M, _) = (model, model.crew());
        layout.check_untied(module)?;
        let owners = assign_owners(blueprint);
        self.reshard(&owners, blueprint)?;

        let (templates, statistics) = model.templates(blueprint)?;
        let mut grads = take_gradients(module, grads);
        exchange(&mut grads, Cargo::Gradients, blueprint, &crew.wire)?;
        let jobs = std::mem::take(&mut self.shards).into_iter().enumerate();
        let jobs = jobs.map(|(replica, optimizer)| {
            let own = grads.iter_mut().zip(&owners);
            let own = own.map(|(grad, &owner)| grad.take_if(|_| owner == Some(replica)));
            let template = templates[topology.stop_of[replica]].clone();
            (replica, (optimizer, template, own.collect::<Values>()))
        });
        let done = crew.workers.run(jobs.collect(), |replica, job| {
            let (mut optimizer, template, grads) = job;
            let is_own: Vec<_> = grads.iter().map(Option::is_some).collect();
            let stop = topology.stop_of[replica];
            let net = instance(&template, layout, &statistics[stop], Leaves::None);
            let grads = register_gradients(&net, grads);
            let net = optimizer.step(lr.clone(), net, grads);
            let weights = read(&net, false, |index| is_own[index]);
            crew.wire.confirm(weights.iter().flatten())?;
            Ok((optimizer, weights))
        })?;

        let (shards, mut parts): (_, Vec<Values>) = done.into_iter().unzip();
        let take = |(index, owner): (usize, &Option<usize>)| parts[(*owner)?][index].take();
        let mut weights = owners.iter().enumerate().map(take).collect();
        exchange(&mut weights, Cargo::Weights, blueprint, &crew.wire)?;
        if topology.stops.len() > 1 {
            crew.wire.confirm(weights.iter().flatten())?;
        }
        self.shards = shards;
        Ok(overwrite(module.clone(), weights))
    }

    /// Moves the state to its owners, if they have changed.
    fn reshard(&mut self, owners: &[Option<usize>], blueprint: &Blueprint) -> Result<(), Error> {
        let entries = blueprint.layout.entries.iter().zip(owners);
        let owners = entries.filter_map(|(entry, &owner)| Some((entry.id, owner?)));
        let owners: HashMap<_, _> = owners.collect();
        let replicas = blueprint.topology.stop_of.len();
        if self.shards.len() == replicas && self.owners.as_ref() == Some(&owners) {
            return Ok(());
        }
        let state = record::Merged::of(&self.shards)?;
        let shard = |replica| {
            // The first shard keeps the state of parameters that are frozen for now.
            let is_own = |id| owners.get(&id).copied().unwrap_or(0) == replica;
            Ok(self.blank.clone().load_record(state.select(is_own)?))
        };
        self.shards = (0..replicas).map(shard).collect::<Result<_, Error>>()?;
        self.owners = Some(owners);
        Ok(())
    }
}

impl fmt::Debug for ShardedOptimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedOptimizer")
            .field("shards", &self.shards.len())
            .finish_non_exhaustive()
    }
}
