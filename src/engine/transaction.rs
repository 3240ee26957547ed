//! One parallel call, from its input to its commit.
//!
//! A call can fail at any point: a closure panics, a card runs out of memory, a server vanishes. The
//! model must then be as it was. So everything is prepared on the side, in this order, and only the
//! last step, which cannot fail, touches the model:
//!
//! 1. `begin` splits the input, and brings each rank's copy of the module up to date.
//! 2. `apply` runs the user's closure on every replica.
//! 3. `gather` joins the outputs, and `reduce` adds up gradients and running statistics.
//! 4. `commit` writes the running statistics to the model.
//!
//! To give up, drop the transaction.

use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::module::Module;

use super::Engine;
use super::plan::Plan;
use super::reduce::reduce;
use crate::batch::{Gather, Measure, Scatter, Shard, Tracking, join, split};
use crate::collective::Sums;
use crate::error::Error;
use crate::params::{Role, Values, overwrite, read};
use crate::runtime::{Graphs, HOME, Member, Rendezvous, Stage};
use crate::store::{Leaves, Placement, Replicas};

/// One replica's work: the module on its device, and its shard in one or more pieces.
pub(crate) struct Job<M, I> {
    template: M,
    pieces: Vec<Shard<I>>,
}

/// A value for each replica that got rows, with the index of that replica.
pub(crate) type PerReplica<T> = Vec<(usize, T)>;

/// What one replica has made of its job.
pub(crate) struct Done<O> {
    pub(crate) outputs: Vec<Shard<O>>,
    pub(crate) replica: usize,
    pub(crate) sums: Sums,
}

pub(crate) struct Transaction<'a> {
    engine: &'a Engine,
    pub(crate) placement: Arc<Placement>,
    /// The running statistics on each rank, as they were when the call began.
    statistics: Vec<Values>,
    plan: Plan,
    /// The time that each replica has computed for.
    compute: Vec<Duration>,
    rendezvous: Arc<Rendezvous>,
}

impl<'a> Transaction<'a> {
    /// Scatters `input` and replicates `module`.
    pub(crate) fn begin<M: Module, I: Scatter>(
        engine: &'a Engine,
        module: &M,
        replicas: &Replicas<M>,
        input: I,
        graphs: Graphs,
    ) -> Result<(Self, PerReplica<Job<M, I>>), Error> {
        let Engine {
            mesh,
            planner,
            shared,
        } = engine;
        let (placement, transport) = (replicas.placement(module, mesh)?, &mesh.transport);
        let Placement { layout, topology } = &*placement;
        let is_joined = graphs == Graphs::Joined;
        if !is_joined && !layout.has(Role::Trainable) {
            return Err(Error::NotTraining);
        }
        layout.check_untied(module)?;

        shared.count_call();
        let (plan, shards) = mesh.stage(Stage::Scatter, &topology.ranks, || {
            let plan = planner.plan(&Measure::of(&input, is_joined)?, &placement)?;
            let shards = split(input, &plan.pieces, is_joined, transport, Some(shared))?;
            Ok((plan, shards))
        })?;
        let templates = mesh.stage(Stage::Replicate, &topology.ranks, || {
            match is_joined && layout.is_tracked() {
                true => placement.link(module, &replicas.store, transport, shards[0].graph.clone()),
                false => replicas.templates(module, &placement, mesh),
            }
        })?;

        let mut shards = shards.into_iter();
        let counts = plan.piece_counts.iter().enumerate();
        let jobs: Vec<_> = (counts.filter(|(_, count)| **count > 0))
            .map(|(replica, &count)| {
                let template = templates.modules[topology.rank_of[replica]].clone();
                let pieces = shards.by_ref().take(count).collect();
                (replica, Job { template, pieces })
            })
            .collect();
        let graphs = planner.micro_batch.map_or(graphs, |_| Graphs::InPieces);
        let transaction = Self {
            engine,
            statistics: templates.statistics,
            compute: vec![Duration::ZERO; plan.rows.len()],
            plan,
            rendezvous: Rendezvous::new(jobs.len(), graphs, transport.timeout),
            placement,
        };
        Ok((transaction, jobs))
    }

    /// Runs `work` for each job on its replica's worker, and waits for them all.
    pub(crate) fn apply<J: Send, R: Send>(
        &mut self,
        jobs: PerReplica<J>,
        work: impl Fn(&Self, usize, &Member, J) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let Engine { mesh, planner, .. } = self.engine;
        let is_timed = planner.is_adaptive || mesh.transport.meter.is_on();
        self.rendezvous.reopen();
        let numbered = jobs.into_iter().enumerate();
        let numbered = numbered.map(|(index, (replica, job))| (replica, (index, job)));
        let run = |replica, (index, job)| {
            let (start, member) = (Instant::now(), self.rendezvous.member(index));
            let result = member.enter(|| work(self, replica, &member, job))?;
            mesh.transport
                .finish(self.placement.topology.endpoint_of(replica), is_timed)?;
            Ok((replica, start.elapsed() - member.waited(), result))
        };
        let results = self.stage(Stage::Apply, || mesh.run(numbered.collect(), run))?;
        let note_time = |(replica, time, result): (usize, Duration, R)| {
            self.compute[replica] += time;
            result
        };
        Ok(results.into_iter().map(note_time).collect())
    }

    /// A replica of `template`, which is on `rank`.
    pub(crate) fn instance<M: Module>(&self, template: &M, rank: usize, leaves: Leaves) -> M {
        self.placement
            .instance(template, &self.statistics[rank], leaves)
    }

    /// Runs `work` on a new replica for each piece of a job, and adds how the running statistics
    /// moved to the sums.
    pub(crate) fn each_piece<M: Module, I, O>(
        &self,
        replica: usize,
        job: Job<M, I>,
        leaves: Leaves,
        mut work: impl FnMut(&M, I, &Shard<()>, &mut Sums) -> Result<O, Error>,
    ) -> Result<Done<O>, Error> {
        let rank = self.placement.topology.rank_of[replica];
        let batch: usize = self.plan.rows.iter().sum();
        let mut sums = Sums::default();
        let mut outputs = Vec::new();
        for piece in job.pieces {
            let (input, shard) = piece.open();
            let module = self.instance(&job.template, rank, leaves);
            let output = work(&module, input, &shard, &mut sums)?;
            sums.add(self.drift(&module, rank), shard.rows as f64 / batch as f64);
            outputs.push(shard.map(|()| output));
        }
        self.confirm(replica, &sums)?;
        Ok(Done {
            outputs,
            replica,
            sums,
        })
    }

    /// Checks that a replica has computed `sums`, before a peer can be left waiting for them.
    pub(crate) fn confirm(&self, replica: usize, sums: &Sums) -> Result<(), Error> {
        match &self.placement.topology.ranks[..] {
            // They go nowhere, and the totals are checked anyway.
            [_] => Ok(()),
            _ => (self.engine.mesh.transport)
                .confirm(self.placement.topology.endpoint_of(replica), sums.tensors()),
        }
    }

    /// How far each running statistic of `replica` has moved. Averaging the moves rather than the
    /// values keeps a frozen layer's statistics exactly as they are.
    pub(crate) fn drift<M: Module>(&self, replica: &M, rank: usize) -> Values {
        let before = &self.statistics[rank];
        if before.is_empty() || !self.plan.is_training {
            return Values::new();
        }
        let after = read(&replica.valid(), false, |index| before[index].is_some());
        let moved = |(after, before): (Option<_>, &Option<_>)| Some(after? - before.clone()?);
        after.into_iter().zip(before).map(moved).collect()
    }

    pub(crate) fn stage<T>(
        &self,
        stage: Stage,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        (self.engine.mesh).stage(stage, &self.placement.topology.ranks, work)
    }

    pub(crate) fn gather<O: Gather>(
        &self,
        shards: Vec<Shard<O>>,
        tracking: Tracking<'_>,
    ) -> Result<O, Error> {
        let home = &self.placement.topology.home().device;
        self.stage(Stage::Gather, || {
            join(shards, home, tracking, &self.engine.mesh.transport)
        })
    }

    /// The gradients, divided by `total_weight`, and the moves of the running statistics.
    pub(crate) fn reduce(
        &self,
        sums: PerReplica<Sums>,
        total_weight: f64,
    ) -> Result<Values, Error> {
        if sums.iter().all(|(_, sums)| sums.tensors().next().is_none()) {
            return Ok(vec![None; self.placement.layout.entries.len()]);
        }
        self.stage(Stage::Reduce, || {
            reduce(sums, total_weight, &self.placement, &self.engine.mesh)
        })
    }

    /// Ends the call: moves the running statistics of `module`, and leaves the gradients.
    pub(crate) fn commit<M: Module>(self, module: &M, mut totals: Values) -> Values {
        if self.plan.is_training && !self.statistics[HOME].is_empty() {
            let moved = self.statistics[HOME].iter().zip(&mut totals);
            let moved = moved.map(|(before, total)| Some(before.clone()? + total.take()?));
            // A clone shares the running statistics, so this writes through.
            drop(overwrite(module.clone(), moved.collect()));
        }
        (self.engine.mesh.transport.meter).call(&self.plan.rows, &self.compute);
        self.engine.planner.observe(&self.plan, &self.compute);
        totals
    }
}

impl<O> Done<O> {
    /// All outputs in the order of their rows, and each replica's sums.
    pub(crate) fn unzip(all: impl IntoIterator<Item = Self>) -> (Vec<Shard<O>>, PerReplica<Sums>) {
        let (mut outputs, mut sums) = (Vec::new(), Vec::new());
        for done in all {
            outputs.extend(done.outputs);
            sums.push((done.replica, done.sums));
        }
        (outputs, sums)
    }
}
