//! One parallel call, from its input to its commit.
//!
//! A call can fail at any point: a closure panics, a card runs out of memory, a worker vanishes. The
//! model must then be as it was. So everything is prepared on the side, in this order, and only the
//! last step, which cannot fail, touches the model:
//!
//! 1. `begin` books replicas, splits the input, and brings their devices' copies of the module up to date.
//! 2. `apply` runs the user's closure on every replica.
//! 3. `gather` combines their running state (`running_state.rs`) and their outputs. Gradients go to the pipeline.
//! 4. `commit` writes the running state to the model.
//!
//! To give up, drop the transaction.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::module::Module;
use burn::tensor::{DType, Device};
use itertools::Itertools;

use super::Engine;
use super::agreement::Agreement;
use super::coupling::Coupled;
use super::loss::ClosureId;
use super::plan::{ShardPlan, Spread};
use super::replica::{Done, Replica};
use super::running_state::NewState;
use crate::comm::group::Call;
use crate::compat::Watermark;
use crate::device::Endpoint;
use crate::device::report::Stage;
use crate::engine::batch::{
    Gather, Join, Measure, Scatter, Shard, Split, Tracking, join_processes,
};
use crate::engine::runtime::{Booking, Graphs, Member, Peers, Rendezvous};
use crate::engine::weights::{Placement, WeightCache};
use crate::error::Error;
use crate::params::{Role, Values};
use crate::util::panics::catch_stage;
use crate::util::tensor::Tensors;

/// One replica's work: the module on its device, and its shard as one or more micro-batches.
pub(crate) struct ReplicaJob<M, I> {
    pub(crate) template: M,
    pub(crate) pieces: Vec<Shard<I>>,
}

/// A value for each replica that received rows, paired with the index of that replica.
pub(crate) type PerReplica<T> = Vec<(usize, T)>;

/// The settings for running the user's closure on one batch: which closure it is, whether the replicas share an
/// autodiff graph, and whether the batch is split.
#[derive(Clone, Copy)]
pub(crate) struct Setup {
    pub(crate) closure: ClosureId,
    pub(crate) graphs: Graphs,
    pub(crate) spread: Spread,
    /// The type that the module's weights have been cast to, or `None` if they keep their own.
    pub(crate) compute_dtype: Option<DType>,
}

impl Setup {
    /// Returns settings under which the batch is split among the replicas.
    pub(crate) fn new(closure: ClosureId, graphs: Graphs, compute_dtype: Option<DType>) -> Self {
        Self {
            closure,
            graphs,
            spread: Spread::Split,
            compute_dtype,
        }
    }
}

pub(crate) struct Transaction<'a> {
    pub(super) engine: &'a Engine,
    pub(crate) placement: Arc<Placement>,
    /// The running state on each device before the batch runs. The copy on the model's own device is updated once the
    /// replicas' changes are combined.
    pub(super) statistics: Vec<Values>,
    pub(super) new_state: NewState,
    /// The point in autodiff's history at which the call began. Tracked tensors that are older come from outside the
    /// call.
    pub(crate) since: Watermark,
    pub(super) plan: ShardPlan,
    booking: Booking<'a>,
    /// The devices that this call queues work on.
    devices: Vec<Endpoint>,
    pub(super) setup: Setup,
    coupled: Option<Coupled>,
    /// Whether the batch contains a module passed as a `Shared` input, which could bring in a tensor that autodiff
    /// tracks, unnoticed.
    pub(super) has_modules: bool,
    /// If autodiff was stripped from the inputs, a device with their original settings, to be restored on the outputs.
    stripped: Option<Device>,
    /// The handle for collectives among all processes of the group.
    pub(crate) group: Call,
    /// The processes that have rows of this batch.
    pub(super) peers: Peers,
    /// The batch's weight in a mean loss: its number of rows, unless it declares another weight. With micro-batches,
    /// whose losses are divided by this, it includes the shards of all processes.
    pub(crate) weight: f64,
    /// The weight of this process's rows in a mean: their number, unless the batch declares another weight.
    own_weight: f64,
    /// How long each replica has computed in this call, without its waits for other replicas.
    compute: Vec<Duration>,
}

impl<'a> Transaction<'a> {
    /// Reserves replicas, scatters `input` and replicates `module`. Returns the call in progress, which leaves the
    /// model unchanged until `commit`, and each replica's job.
    pub(crate) fn begin<M: Module, I: Scatter>(
        engine: &'a Engine,
        module: &M,
        cache: &WeightCache<M>,
        input: I,
        mut setup: Setup,
    ) -> Result<(Self, PerReplica<ReplicaJob<M, I>>), Error> {
        let (mesh, planner, shared) = (&engine.mesh, &engine.planner, &engine.shared);
        let (placement, transport) = (cache.placement(module, mesh)?, &mesh.transport);
        let (layout, topology) = (&placement.layout, &placement.topology);
        let (is_joined, since) = (setup.graphs == Graphs::Joined, Watermark::now());
        if !is_joined && !layout.has(Role::Trainable) {
            return Err(Error::NotTraining);
        }
        layout.check_untied(module)?;

        shared.count_call();
        let batch = catch_stage(Stage::Scatter.name(), || Measure::of(&input, is_joined))?;
        let (coupling, spread) = (&engine.coupling, setup.spread);
        let coupled = coupling.find(setup.closure, module, &placement, &batch);
        let planned = coupled.as_ref().map_or(spread, |_| Spread::Whole);
        let (plan, booking) = planner.plan(&batch, planned, &placement, mesh)?;
        match &coupled {
            Some(coupled) if plan.pieces.len() > 1 => return Err(coupled.refusal()),
            Some(coupled) if spread == Spread::Split && planner.replicas_at_work() > 1 => {
                transport.meter.alert(&coupled.warning())
            }
            _ => {}
        }
        // burn records each operation on an autodiff device until the next backward pass, so a call that needs no
        // gradients strips autodiff from its inputs.
        let is_plain = !(plan.is_training || batch.is_tracked || batch.has_modules);
        let on_autodiff = batch.devices.iter().find(|device| device.is_autodiff());
        let stripped = on_autodiff.filter(|_| is_plain).cloned();
        // Inference touches only the devices of the replicas that it has reserved, since others may be busy or lost.
        // Training involves all.
        let used = match layout.is_tracked() {
            true => topology.all(),
            false => topology.devices_of(&booking.replicas),
        };
        let devices = topology.endpoints(&used);
        let shards = mesh.stage(Stage::Scatter, &devices, || {
            let mut split = Split::new(&plan.pieces, is_joined, transport);
            (split.stores, split.converts_ints) = (Some(shared), placement.converts_ints);
            (split.float, split.strips) = (setup.compute_dtype, stripped.is_some());
            split.checkpoints = layout.checkpointing;
            split.run(input)
        })?;
        let templates = mesh.stage(Stage::Replicate, &devices, || {
            match is_joined && layout.is_tracked() {
                true => placement.link(module, &cache.store, transport, shards[0].graph.clone()),
                false => cache.templates(module, &placement, &used, mesh),
            }
        })?;

        let weight = shards.iter().map(|shard| shard.weight).sum();
        let mut jobs = BTreeMap::new();
        for shard in shards {
            let replica = shard.replica.as_ref().expect("the plan names it").index;
            let job = jobs.entry(replica).or_insert_with(|| ReplicaJob {
                template: templates.modules[&topology.device_of[replica]].clone(),
                pieces: Vec::new(),
            });
            job.pieces.push(shard);
        }
        if planner.micro_batch.is_some() {
            setup.graphs = Graphs::InPieces;
        }
        let transaction = Self {
            engine,
            statistics: templates.statistics,
            compute: vec![Duration::ZERO; plan.rows.len()],
            plan,
            booking,
            devices,
            new_state: NewState::default(),
            since,
            setup,
            coupled,
            has_modules: batch.has_modules,
            stripped,
            group: Call::default(),
            peers: Peers::default(),
            weight,
            own_weight: weight,
            placement,
        };
        Ok((transaction, jobs.into_iter().collect()))
    }

    /// Makes this process's rows part of one batch with the other processes' batches number `index`. Fails if the rows
    /// depend on each other, as under a plain `BatchNorm`.
    pub(crate) fn join(&mut self, agreement: &Agreement, index: usize) -> Result<(), Error> {
        if agreement.call.is_alone() {
            return Ok(());
        }
        if let Some(coupled) = &self.coupled {
            return Err(coupled.refusal());
        }
        let call = agreement.with_batch(index);
        if self.setup.graphs == Graphs::InPieces {
            let weights = call.all_gather("its micro-batches", self.weight)?;
            self.weight = weights.iter().sum();
        }
        self.group = agreement.call.clone();
        self.meet(call);
        Ok(())
    }

    /// Makes each `all_reduce` and `SyncBatchNorm` on this batch include the replicas of the other processes in `call`.
    pub(crate) fn meet(&mut self, call: Call) {
        let entries = &self.placement.layout.entries;
        let ids = entries.iter().map(|entry| entry.id).collect();
        self.peers = Peers { call, ids };
    }

    /// The number of rows in this process's batch.
    pub(crate) fn rows(&self) -> usize {
        self.plan.rows.iter().sum()
    }

    /// Runs `work` for each job on its replica's threads, and waits for them all.
    pub(crate) fn apply<J: Send, R: Send>(
        &mut self,
        jobs: PerReplica<J>,
        work: impl Fn(&Replica<'_>, J) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let (threads, transport) = (&self.engine.mesh.threads, &self.engine.mesh.transport);
        let topology = &self.placement.topology;
        let is_timed = self.engine.planner.is_adaptive || transport.meter.is_on();
        let takes_turns = self.engine.is_repeatable;
        let mut rendezvous = Rendezvous::new(jobs.len(), self.setup.graphs, takes_turns, transport);
        rendezvous.peers = self.peers.clone();
        let mut at_work = jobs.iter().map(|(replica, _)| topology.device_of[*replica]);
        if jobs.len() == topology.devices.len() && at_work.all_unique() {
            rendezvous.devices = topology.devices.clone();
        }
        let rendezvous = Arc::new(rendezvous);
        let numbered = jobs.into_iter().enumerate();
        let numbered = numbered.map(|(index, (replica, job))| (replica, (index, job)));
        let run = |replica, (index, job)| {
            let (start, endpoint) = (Instant::now(), topology.endpoint_of(replica));
            let (result, waited) = Member::run(&rendezvous, index, endpoint, is_timed, |member| {
                member.notes.lock().compute_dtype = self.setup.compute_dtype;
                let own = Replica {
                    index: replica,
                    device: topology.device_of[replica],
                    member,
                    call: self,
                };
                Ok((work(&own, job)?, member.notes.lock().waited))
            })?;
            Ok((replica, start.elapsed() - waited, result))
        };
        let results = self.stage(Stage::Apply, || {
            threads.run(transport, Some(&self.booking), numbered.collect(), run)
        })?;
        let note_time = |(replica, time, result): (usize, Duration, R)| {
            self.compute[replica] += time;
            result
        };
        Ok(results.into_iter().map(note_time).collect())
    }

    pub(crate) fn compute<T: Tensors>(
        &self,
        stage: Stage,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.engine.mesh.compute(stage, &self.devices, work)
    }

    fn stage<T>(&self, stage: Stage, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        (self.engine.mesh).stage(stage, &self.devices, work)
    }

    /// Combines the running state that the replicas of `module` have left, and joins their outputs on the model's own
    /// device.
    pub(crate) fn gather<M: Module, O: Gather>(
        &mut self,
        module: &M,
        all: Vec<Done<O>>,
        tracking: Tracking<'_>,
    ) -> Result<O, Error> {
        let shards = self.blend(module, all)?;
        let transport = &self.engine.mesh.transport;
        let home = &self.placement.topology.home().device;
        self.stage(Stage::Gather, || {
            let mut join = Join::new(home, tracking, transport);
            join.context = self.stripped.as_ref();
            join.converts_ints = self.placement.converts_ints;
            join.gather(shards)
        })
    }

    /// Joins this process's gathered `output` with the outputs of the other processes. The local rows stay in their
    /// autodiff graph.
    pub(crate) fn gather_in_group<O: Gather>(&self, output: O) -> Result<O, Error> {
        let home = self.placement.topology.home();
        let transport = &self.engine.mesh.transport;
        let weight = self.own_weight;
        self.stage(Stage::Gather, || {
            join_processes(output, self.rows(), weight, &self.group, home, transport)
        })
    }

    /// Ends a successful parallel call: writes the new running state to `module`, and records the replicas' timings.
    pub(crate) fn commit<M: Module>(self, module: &M) {
        self.new_state.write_to(module);
        (self.engine.mesh.transport.meter).call(&self.plan.rows, &self.compute);
        self.engine.planner.observe(&self.plan, &self.compute);
    }
}
