//! One parallel call, from its input to its commit.
//!
//! A call can fail at any point: a closure panics, a card runs out of memory, a server vanishes. The
//! model must then be as it was. So everything is prepared on the side, in this order, and only the
//! last step, which cannot fail, touches the model:
//!
//! 1. `begin` books replicas, splits the input, and brings their ranks' copies of the module up to date.
//! 2. `apply` runs the user's closure on every replica.
//! 3. `blend` combines their running state, `gather` their outputs, and `reduce` their gradients.
//! 4. `commit` writes the running state to the model.
//!
//! To give up, drop the transaction.

use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::module::Module;
use burn::tensor::DType;

use super::Engine;
use super::plan::{Plan, Spread};
use super::reduce::reduce;
use super::running_state::{Blend, Packed};
use crate::batch::{Gather, Measure, Scatter, Shard, Split, Tracking, join};
use crate::collective::Sums;
use crate::compat::isolate;
use crate::error::{Error, catch};
use crate::params::{Replacement, Role, Values, read_state, replace_tensors};
use crate::runtime::{Booking, Endpoint, Graphs, Group, HOME, Member, Rendezvous, Stage};
use crate::store::{Leaves, Placement, Replicas};

/// One replica's work: the module on its device, and its shard in one or more pieces.
pub(crate) struct Job<M, I> {
    pub(crate) template: M,
    pub(crate) pieces: Vec<Shard<I>>,
}

/// A value for each replica that got rows, with the index of that replica.
pub(crate) type PerReplica<T> = Vec<(usize, T)>;

/// What one replica has made of its pieces.
pub(crate) struct Done<O> {
    outputs: Vec<Shard<O>>,
    rank: usize,
    state: Blend,
}

pub(crate) struct Transaction<'a> {
    engine: &'a Engine,
    pub(crate) placement: Arc<Placement>,
    /// The running state on each rank as the call found it, and at home as it has become.
    statistics: Vec<Values>,
    /// The running state that the call leaves, if that may differ.
    new_state: Option<Vec<Option<Replacement>>>,
    plan: Plan,
    booking: Booking<'a>,
    /// The devices that it has work for.
    ranks: Vec<Endpoint>,
    graphs: Graphs,
    /// The weight of all shards together.
    pub(crate) weight: f64,
    /// The time that each replica has computed for.
    compute: Vec<Duration>,
}

impl<'a> Transaction<'a> {
    /// Scatters `input`, with its floats cast to `float` if that is given, and replicates `module`.
    pub(crate) fn begin<M: Module, I: Scatter>(
        engine: &'a Engine,
        (module, replicas): (&M, &Replicas<M>),
        (input, spread): (I, Spread),
        graphs: Graphs,
        float: Option<DType>,
    ) -> Result<(Self, PerReplica<Job<M, I>>), Error> {
        let Engine {
            mesh,
            planner,
            shared,
            ..
        } = engine;
        let (placement, transport) = (replicas.placement(module, mesh)?, &mesh.transport);
        let Placement {
            layout, topology, ..
        } = &*placement;
        let is_joined = graphs == Graphs::Joined;
        if !is_joined && !layout.has(Role::Trainable) {
            return Err(Error::NotTraining);
        }
        layout.check_untied(module)?;

        shared.count_call();
        let stage = Stage::Scatter.name();
        let batch = catch(|| Measure::of(&input, is_joined));
        let batch = batch.unwrap_or_else(|message| Err(Error::Panic { stage, message }))?;
        let (plan, booking) = planner.plan((&batch, spread), &placement, mesh)?;
        // Inference leaves the other devices alone. Training involves them all.
        let used = match layout.is_tracked() {
            true => topology.all(),
            false => topology.ranks_of(&booking.replicas),
        };
        let ranks = topology.endpoints(&used);
        let shards = mesh.stage(Stage::Scatter, &ranks, || {
            let mut split = Split::new(&plan.pieces, is_joined, transport);
            (split.stores, split.converts_ints) = (Some(shared), placement.converts_ints);
            split.float = float;
            split.run(input)
        })?;
        let templates = mesh.stage(Stage::Replicate, &ranks, || {
            match is_joined && layout.is_tracked() {
                true => placement.link(module, &replicas.store, transport, shards[0].graph.clone()),
                false => replicas.templates(module, &placement, &used, mesh),
            }
        })?;

        let weight = shards.iter().map(|shard| shard.weight).sum();
        let mut shards = shards.into_iter();
        let counts = plan.piece_counts.iter().enumerate();
        let jobs: Vec<_> = (counts.filter(|(_, count)| **count > 0))
            .map(|(replica, &count)| {
                let template = templates.modules[&topology.rank_of[replica]].clone();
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
            booking,
            ranks,
            new_state: None,
            graphs,
            weight,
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
        let takes_turns = self.engine.is_repeatable;
        let rendezvous = Rendezvous::new(jobs.len(), self.graphs, takes_turns, &mesh.transport);
        let numbered = jobs.into_iter().enumerate();
        let numbered = numbered.map(|(index, (replica, job))| (replica, (index, job)));
        let run = |replica, (index, job)| {
            let endpoint = self.placement.topology.endpoint_of(replica);
            let (start, member) = (Instant::now(), Member::new(&rendezvous, index, endpoint));
            let result = member.enter(|| work(self, replica, &member, job))?;
            mesh.transport.finish(endpoint, is_timed)?;
            if self.booking.finish(replica) {
                mesh.workers.expect_job(replica);
            }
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
        (self.placement).instance(template, &self.statistics[rank], leaves)
    }

    pub(crate) fn rank_of(&self, replica: usize) -> usize {
        self.placement.topology.rank_of[replica]
    }

    /// Runs the user's `closure` on each piece, and then `finish` on what it returns. The pieces share
    /// the leaves of `net`, and each starts from the running state that the call found.
    pub(crate) fn each_piece<M: Module, I, T, O>(
        &self,
        (replica, member): (usize, &Member),
        net: &M,
        pieces: Vec<Shard<I>>,
        closure: impl Fn(&M, I, &Shard<()>) -> T,
        mut finish: impl FnMut(T, &Shard<()>) -> Result<O, Error>,
    ) -> Result<Done<O>, Error> {
        let (rank, count) = (self.rank_of(replica), pieces.len());
        let (mut outputs, mut state) = (Vec::new(), Blend::default());
        for (index, piece) in pieces.into_iter().enumerate() {
            let (input, shard) = piece.open();
            let module = self.instance(net, rank, Leaves::AsIs);
            let returned = member.in_turn(index + 1 == count, || closure(&module, input, &shard));
            let output = finish(returned, &shard)?;
            state.add(self.state_of(&module, rank)?, shard.rows)?;
            outputs.push(shard.map(|()| output));
        }
        Ok(Done {
            outputs,
            rank,
            state,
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

    /// The running state of a replica on `rank`, unless it is untouched.
    fn state_of<M: Module>(&self, replica: &M, rank: usize) -> Result<Option<Packed>, Error> {
        let Placement {
            layout, topology, ..
        } = &*self.placement;
        let before = &self.statistics[rank];
        if before.is_empty() {
            return Ok(None);
        }
        let on = (&*self.engine.mesh.transport, &topology.ranks[rank]);
        Packed::if_touched(
            read_state(replica, layout),
            before,
            !self.plan.is_training,
            on,
        )
    }

    /// Combines the replicas' running state at home, and gives their outputs in the order of the rows.
    pub(crate) fn blend<M: Module, O>(
        &mut self,
        module: &M,
        all: Vec<Done<O>>,
    ) -> Result<Vec<Shard<O>>, Error> {
        let (mut outputs, mut touched, mut blend) = (Vec::new(), Vec::new(), Blend::default());
        for done in all {
            outputs.extend(done.outputs);
            blend.untouched_rows += done.state.untouched_rows;
            touched.extend(done.state.touched.map(|state| (done.rank, state)));
        }
        if touched.is_empty() {
            return Ok(outputs);
        }
        let Placement {
            layout, topology, ..
        } = &*self.placement;
        let state = self.stage(Stage::Reduce, || {
            for (rank, (state, rows)) in touched {
                let ends = [&topology.ranks[rank], topology.home()];
                blend.add(Some(state.send(ends, &self.engine.mesh.transport)?), rows)?;
            }
            if blend.untouched_rows > 0 {
                let found = read_state(&self.instance(module, HOME, Leaves::AsIs), layout);
                blend.add(Some(Packed::new(found)), blend.untouched_rows)?;
            }
            Ok(blend.touched.map(|(state, _)| state))
        })?;
        self.leave_state(state).map(|()| outputs)
    }

    /// A replica of `module` that goes on from the running state which the others have left.
    pub(crate) fn replica_at_home<M: Module>(&self, module: &M) -> M {
        let Some(parts) = &self.new_state else {
            return self.instance(module, HOME, Leaves::Own);
        };
        let template = replace_tensors(isolate(module), parts.len(), |at| parts.get(at)?.clone());
        self.instance(&template, HOME, Leaves::Own)
    }

    /// Takes the running state from `replica`, which has run at home after the others.
    pub(crate) fn continue_from<M: Module>(&mut self, replica: &M) -> Result<(), Error> {
        let state = self.stage(Stage::Reduce, || self.state_of(replica, HOME))?;
        self.leave_state(state)
    }

    fn leave_state(&mut self, state: Option<Packed>) -> Result<(), Error> {
        let Some(state) = state else { return Ok(()) };
        let Placement {
            layout, topology, ..
        } = &*self.placement;
        let parts = self.stage(Stage::Reduce, || {
            (self.engine.mesh.transport).confirm(topology.home(), [state.values()])?;
            Ok(state.unpack(layout.entries.len()))
        })?;
        let flat = |part: &Option<Replacement>| Some(part.as_ref()?.tensor.clone().into_flat());
        self.statistics[HOME] = parts.iter().map(flat).collect();
        self.new_state = Some(parts);
        Ok(())
    }

    pub(crate) fn stage<T>(
        &self,
        stage: Stage,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        (self.engine.mesh).stage(stage, &self.ranks, work)
    }

    pub(crate) fn gather<O: Gather>(
        &self,
        shards: Vec<Shard<O>>,
        tracking: Tracking<'_>,
    ) -> Result<O, Error> {
        let (placement, transport) = (&self.placement, &self.engine.mesh.transport);
        let home = &placement.topology.home().device;
        self.stage(Stage::Gather, || {
            join(shards, home, tracking, placement.converts_ints, transport)
        })
    }

    /// The gradients at home, divided by `total_weight`.
    pub(crate) fn reduce(
        &self,
        sums: PerReplica<Sums>,
        total_weight: f64,
    ) -> Result<Values, Error> {
        if sums.iter().all(|(_, sums)| sums.tensors().next().is_none()) {
            return Ok(vec![None; self.placement.layout.entries.len()]);
        }
        self.stage(Stage::Reduce, || {
            let group = Group::new(&self.engine.mesh, &self.placement.topology);
            reduce(sums, total_weight, &self.placement.layout.entries, group)
        })
    }

    /// Ends the call, and writes the running state to `module`.
    pub(crate) fn commit<M: Module>(self, module: &M) {
        if let Some(mut parts) = self.new_state {
            // A clone shares the running state, so this writes through.
            drop(replace_tensors(module.clone(), parts.len(), |at| {
                parts.get_mut(at)?.take()
            }));
        }
        (self.engine.mesh.transport.meter).call(&self.plan.rows, &self.compute);
        self.engine.planner.observe(&self.plan, &self.compute);
    }
}
