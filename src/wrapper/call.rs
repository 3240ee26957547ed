//! The stages that every parallel call goes through.

use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::module::Module;
use burn::optim::GradientsParams;

use super::plan::Plan;
use super::{Crew, DataParallel};
use crate::apply::{Graphs, Group, Seat};
use crate::blueprint::Blueprint;
use crate::error::Error;
use crate::gather::{Gather, Tracking, join};
use crate::lock::lock;
use crate::params::{Role, Values, overwrite, read, register_gradients};
use crate::reduce::{Sums, reduce};
use crate::replicate::{self, Leaves};
use crate::report::Stage;
use crate::scatter::{Measure, Scatter, split};
use crate::shard::Shard;
use crate::transfer::HOME;

/// One replica's work: the module on its device, and its shard in one or more pieces.
pub(super) struct Job<M, I> {
    pub(super) template: M,
    pub(super) pieces: Vec<Shard<I>>,
}

/// The jobs of the replicas that got rows, each with the index of its replica.
pub(super) type Jobs<J> = Vec<(usize, J)>;

/// The outputs of one replica's pieces, and its sums with its index.
type Done<O> = (Vec<Shard<O>>, (usize, Sums));

/// A call in progress. Nothing of the model changes before [`commit`](Self::commit).
pub(crate) struct Call<'a> {
    pub(super) crew: &'a Crew,
    pub(super) blueprint: Arc<Blueprint>,
    /// The running statistics at each stop, as they were when the call began.
    statistics: Vec<Values>,
    /// Whether the replicas may move their running statistics.
    is_training: bool,
    /// The rows of each replica, and the fewest that the plan allowed.
    rows: Vec<usize>,
    min_rows: usize,
    compute: Vec<Duration>,
    group: Arc<Group>,
}

impl<M: Module> DataParallel<M> {
    /// Scatters `input` and replicates the module.
    pub(super) fn begin<I: Scatter>(
        &self,
        input: I,
        graphs: Graphs,
    ) -> Result<(Call<'_>, Jobs<Job<M, I>>), Error> {
        let (crew, blueprint) = (self.crew(), self.blueprint()?);
        let (layout, topology) = (&blueprint.layout, &blueprint.topology);
        let is_joined = graphs == Graphs::Joined;
        if !is_joined && !layout.has(Role::Trainable) {
            return Err(Error::NotTraining);
        }
        layout.check_untied(&self.module)?;

        let (plan, shards) = crew.stage(Stage::Scatter, &topology.stops, || {
            let plan = Plan::new(&Measure::of(&input, is_joined)?, &blueprint, crew)?;
            let shards = split(input, &plan.pieces, is_joined, &crew.wire)?;
            Ok((plan, shards))
        })?;

        let (templates, statistics) = crew.stage(Stage::Replicate, &topology.stops, || {
            if !(is_joined && layout.is_tracked()) {
                return self.templates(&blueprint);
            }
            let statistics = replicate::statistics(&self.module, &blueprint, &crew.wire)?;
            let knot = shards[0].knot.clone();
            let linked = replicate::link(&self.module, &blueprint, &statistics, &crew.wire, knot)?;
            Ok((linked, statistics))
        })?;

        let mut shards = shards.into_iter();
        let counts = plan.piece_counts.iter().enumerate();
        let jobs: Vec<_> = (counts.filter(|(_, count)| **count > 0))
            .map(|(replica, &count)| {
                let template = templates[topology.stop_of[replica]].clone();
                let pieces = shards.by_ref().take(count).collect();
                (replica, Job { template, pieces })
            })
            .collect();
        let graphs = crew.config.micro_batch.map_or(graphs, |_| Graphs::InPieces);
        let call = Call {
            crew,
            statistics,
            is_training: plan.is_training,
            compute: vec![Duration::ZERO; plan.rows.len()],
            rows: plan.rows,
            min_rows: plan.min_rows,
            group: Group::new(jobs.len(), graphs, crew.wire.timeout),
            blueprint,
        };
        Ok((call, jobs))
    }
}

impl Call<'_> {
    /// Runs `work` for each job on its replica's worker, and waits for them all.
    pub(super) fn apply<J: Send, R: Send>(
        &mut self,
        jobs: Jobs<J>,
        work: impl Fn(&Self, usize, &Seat, J) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let (crew, topology) = (self.crew, &self.blueprint.topology);
        let is_timed = crew.config.adaptive_shares || crew.wire.meter.is_on();
        self.group.reopen();
        let ranked = jobs.into_iter().enumerate();
        let ranked = ranked.map(|(rank, (replica, job))| (replica, (rank, job)));
        let run = |replica, (rank, job)| {
            let (start, seat) = (Instant::now(), self.group.seat(rank));
            let result = seat.occupy(|| work(self, replica, &seat, job))?;
            let stop = topology.stop_of[replica];
            (crew.wire).finish(&topology.stops[stop], topology.classes[stop], is_timed)?;
            Ok((replica, start.elapsed() - seat.waited(), result))
        };
        let run_all = || crew.workers.run(ranked.collect(), run);
        let results = crew.stage(Stage::Apply, &topology.stops, run_all)?;
        let note_time = |(replica, time, result): (usize, Duration, R)| {
            self.compute[replica] += time;
            result
        };
        Ok(results.into_iter().map(note_time).collect())
    }

    /// A replica of `template`, which is at `stop`.
    pub(super) fn instance<M: Module>(&self, template: &M, stop: usize, leaves: Leaves) -> M {
        let layout = &self.blueprint.layout;
        replicate::instance(template, layout, &self.statistics[stop], leaves)
    }

    /// Runs `work` on a new replica for each piece of a job, and adds how the running statistics
    /// moved to `sums`.
    pub(super) fn each_piece<M: Module, I, O>(
        &self,
        replica: usize,
        job: Job<M, I>,
        leaves: Leaves,
        mut work: impl FnMut(&M, I, &Shard<()>, &mut Sums) -> Result<O, Error>,
    ) -> Result<Done<O>, Error> {
        let stop = self.blueprint.topology.stop_of[replica];
        let batch: usize = self.rows.iter().sum();
        let mut sums = Sums::default();
        let mut outputs = Vec::new();
        for piece in job.pieces {
            let (input, shard) = piece.open();
            let module = self.instance(&job.template, stop, leaves);
            let output = work(&module, input, &shard, &mut sums)?;
            sums.add(self.drift(&module, stop), shard.rows as f64 / batch as f64);
            outputs.push(shard.map(|()| output));
        }
        self.crew.wire.confirm(sums.tensors())?;
        Ok((outputs, (replica, sums)))
    }

    /// How far each running statistic of `replica` has moved. Averaging the moves rather than the
    /// values keeps a frozen layer's statistics exactly as they are.
    pub(super) fn drift<M: Module>(&self, replica: &M, stop: usize) -> Values {
        let before = &self.statistics[stop];
        if before.is_empty() || !self.is_training {
            return Values::new();
        }
        let after = read(&replica.valid(), false, |index| before[index].is_some());
        let moved = |(after, before): (Option<_>, &Option<_>)| Some(after? - before.clone()?);
        after.into_iter().zip(before).map(moved).collect()
    }

    pub(super) fn stage<T>(
        &self,
        stage: Stage,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.crew.stage(stage, &self.blueprint.topology.stops, work)
    }

    pub(super) fn gather<O: Gather>(
        &self,
        shards: Vec<Shard<O>>,
        tracking: Tracking<'_>,
    ) -> Result<O, Error> {
        let home = self.blueprint.topology.home();
        self.stage(Stage::Gather, || {
            join(shards, home, tracking, &self.crew.wire)
        })
    }

    /// The gradients, divided by `total_weight`, and the moves of the running statistics.
    pub(super) fn reduce(&self, sums: Jobs<Sums>, total_weight: f64) -> Result<Values, Error> {
        if sums.iter().all(|(_, sums)| sums.tensors().next().is_none()) {
            return Ok(vec![None; self.blueprint.layout.entries.len()]);
        }
        let Crew { workers, wire, .. } = self.crew;
        self.stage(Stage::Reduce, || {
            reduce(sums, total_weight, &self.blueprint, workers, wire)
        })
    }

    /// Ends the call: moves the model's running statistics, and returns the gradients.
    pub(super) fn commit<M: Module>(
        self,
        model: &DataParallel<M>,
        mut totals: Values,
    ) -> GradientsParams {
        if self.is_training && !self.statistics[HOME].is_empty() {
            let moved = self.statistics[HOME].iter().zip(&mut totals);
            let moved = moved.map(|(before, total)| Some(before.clone()? + total.take()?));
            // A clone shares the running statistics, so this writes through.
            drop(overwrite(model.module.clone(), moved.collect()));
        }
        if self.blueprint.layout.is_tracked() {
            model.history.note_training();
        }
        self.crew.wire.meter.call(&self.rows, &self.compute);
        if self.crew.config.adaptive_shares {
            lock(&self.crew.balancer).observe(&self.rows, &self.compute, self.min_rows);
        }
        register_gradients(&model.module, totals)
    }
}
