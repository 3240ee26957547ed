//! The path that all gradients take from the replicas to their total.
//!
//! ```text
//! each replica                          all together
//! backward passes ─> weighted sums ─┬─> divided by the denominator ─> reduced ─> a `Destination`
//!                    counts ────────┘
//! ```
//!
//! In a group, "all together" is the replicas of all processes.
//!
//! Callers differ only at the two ends. A replica computes its gradients from a [`Loss`], or with the caller's
//! own code through [`Accumulator::backward`]. The gradients end on the home device, or in a sharded update.

use std::collections::BTreeMap;
use std::iter::zip;
use std::mem::take;
use std::sync::Arc;

use burn::module::Module;

use super::Engine;
use super::agreement::Agreement;
use super::backward::{Denominators, Rules};
use super::cpu_sums::add_on_cpu_replicas;
use super::denominators::{Tally, Total};
use super::destination::Destination;
use super::loss::Loss;
use super::overlap::{Background, GradientHook, GradientOrder, count_buckets, warn_of_no_overlap};
use super::replica::Replica;
use super::transaction::{PerReplica, ReplicaJob, Transaction};
use crate::comm::collective::{DeviceSums, Sums};
use crate::compat::Kind;
use crate::device::HOME;
use crate::device::report::Stage;
use crate::engine::batch::{Gather, Tracking};
use crate::engine::weights::Placement;
use crate::error::Error;
use crate::params::Values;
use crate::util::tensor::Flat;

/// The settings for reducing the gradients of one update: the devices, the buckets and whether to overlap.
pub(crate) struct Pipeline<'a> {
    pub(crate) engine: Arc<Engine>,
    pub(crate) placement: Arc<Placement>,
    pub(crate) agreement: &'a Agreement,
    /// How many buckets the gradients are sent in, when they are sent during the backward pass or among processes.
    pub(super) buckets: usize,
    /// What is needed to reduce gradients during the backward pass, or `None` if this update does not overlap.
    background: Option<Background>,
}

impl<'p> Pipeline<'p> {
    pub(crate) fn new(
        engine: &Arc<Engine>,
        placement: Arc<Placement>,
        agreement: &'p Agreement,
    ) -> Self {
        let buckets = count_buckets(&placement, agreement.call.size(), &engine.mesh.transport);
        let may_overlap = engine.overlaps && buckets > 1;
        let background = may_overlap.then(|| Background::new(engine, &placement, agreement));
        Self {
            engine: engine.clone(),
            placement,
            agreement,
            buckets,
            background: background.flatten(),
        }
    }

    pub(crate) fn overlaps(&self) -> bool {
        self.background.is_some()
    }

    pub(crate) fn accumulator<'a>(
        &'a self,
        destination: Destination<'a>,
        loss_scale: f64,
    ) -> Accumulator<'a> {
        let is_proven = |closure| self.engine.proven.lock().contains(&closure);
        Accumulator {
            pipeline: self,
            destination,
            rules: Rules {
                is_careful: !self.agreement.closure.is_some_and(is_proven),
                loss_scale,
                denominators: Denominators::OfBatch,
            },
            sums: BTreeMap::new(),
            at_home: None,
            tallies: Vec::new(),
            rows: 0,
            is_reduced: false,
            needs_weights: false,
        }
    }
}

/// One replica's gradients and losses for the current update.
#[derive(Default)]
pub(crate) struct Contribution {
    pub(super) replica: usize,
    /// The replica's weighted gradients, including those of earlier batches.
    pub(crate) sums: Sums,
    /// The loss of each of the replica's micro-batches.
    pub(super) tallies: Vec<Tally>,
    /// The loss values that are still on a CUDA card. They are read later, so that the replica's thread does not wait.
    pub(super) unread: Vec<Flat>,
    pub(super) hook: Option<GradientHook>,
    /// Whether the closure has to run again with all weights in place, for example because it froze a clone of a weight
    /// that was still arriving.
    pub(super) needs_weights: bool,
}

/// Accumulates the gradients of one update on the replicas, until they are reduced.
pub(crate) struct Accumulator<'a> {
    pub(super) pipeline: &'a Pipeline<'a>,
    pub(super) destination: Destination<'a>,
    pub(super) rules: Rules,
    /// The weighted gradient sums of each replica, keyed by the replica's index.
    pub(super) sums: BTreeMap<usize, Sums>,
    at_home: Option<Sums>,
    pub(super) tallies: Vec<Tally>,
    /// The number of rows in this process's batches so far. After `end_batches`, it counts the rows of all processes.
    pub(crate) rows: u64,
    /// Whether all gradients were already reduced during the backward pass.
    pub(super) is_reduced: bool,
    /// Whether any replica's closure has shown that it needs all weights in place before it starts.
    pub(super) needs_weights: bool,
}

impl<'a> Accumulator<'a> {
    /// Runs `f` and its backward pass on every replica of `module`, and returns the gathered output. Gradients are sent
    /// during the backward pass only if the batch `is_last` of those accumulated for one optimizer step.
    pub(crate) fn add_batch<M: Module, I: Send, O: Gather>(
        &mut self,
        call: &mut Transaction<'_>,
        module: &M,
        jobs: PerReplica<ReplicaJob<M, I>>,
        is_last: bool,
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<O, Error> {
        self.rows += call.rows() as u64;
        self.rules.is_careful |= call.has_modules;
        let rules = &self.rules.clone();
        let done = self.backward(call, jobs, is_last, |replica, job, own| {
            replica.train(job, rules, own, f)
        })?;
        call.gather(module, done, Tracking::Drop)
    }

    /// Runs `work` for each job on that job's replica. `work` runs a backward pass, and adds the gradients to those
    /// that the replica has accumulated (its `Contribution`).
    pub(crate) fn backward<J: Send, R: Send>(
        &mut self,
        call: &mut Transaction<'_>,
        jobs: PerReplica<J>,
        is_last: bool,
        work: impl Fn(&Replica<'_>, J, &mut Contribution) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let (mesh, placement) = (&self.pipeline.engine.mesh, &*self.pipeline.placement);
        let replicas = Vec::from_iter(jobs.iter().map(|(replica, _)| *replica));
        let on_replica = |replica: &Replica<'_>, (job, mut own): (J, Contribution)| {
            let result = work(replica, job, &mut own)?;
            // The replica's gradients are checked for device errors now, since another device would wait for ever for a
            // tensor whose computation has failed. A CUDA card's are checked later, when they are sent.
            let endpoint = &replica.member.endpoint;
            if placement.topology.devices.len() > 1 && endpoint.kind != Kind::Cuda {
                own.sums = mesh.transport.compute(endpoint, || Ok(own.sums))?;
            }
            Ok((result, own))
        };
        let on_replicas = |all: Vec<Contribution>| {
            let jobs = zip(jobs, all).map(|((at, job), own)| (at, (job, own)));
            Ok(call.apply(jobs.collect(), on_replica)?.into_iter().unzip())
        };
        self.contribute(&replicas, is_last, on_replicas)
    }

    /// Calls `make` to add one batch's gradients and losses to what `replicas` have accumulated. In an update's last
    /// batch, another thread may reduce finished buckets of gradients while `make` runs.
    pub(super) fn contribute<R>(
        &mut self,
        replicas: &[usize],
        is_last: bool,
        make: impl FnOnce(Vec<Contribution>) -> Result<(R, Vec<Contribution>), Error>,
    ) -> Result<R, Error> {
        let (pipeline, transport) = (self.pipeline, &self.pipeline.engine.mesh.transport);
        let all = Vec::from_iter(replicas.iter().map(|&replica| Contribution {
            replica,
            sums: self.sums.remove(&replica).unwrap_or_default(),
            ..Contribution::default()
        }));
        // A replica with gradients from earlier batches and no rows now has no backward pass to send them from, which
        // rules out overlap. In a process group no process can opt out alone, so there the thread that reduces the
        // buckets reads those gradients directly.
        let may_overlap = self.sums.is_empty() || !pipeline.agreement.call.is_alone();
        self.is_reduced = false;
        let (results, all) = match pipeline.background.as_ref().filter(|_| is_last) {
            Some(background) if may_overlap => self.overlap(background, all, make)?,
            Some(_) => {
                let cause = "the last batch of an update has no rows for some replica";
                warn_of_no_overlap(transport, cause);
                make(all)?
            }
            None => make(all)?,
        };
        for mut own in all {
            let endpoint = pipeline.placement.topology.endpoint_of(own.replica);
            let unread = own.unread.into_iter().map(|losses| (losses, endpoint));
            for (tally, losses) in zip(&mut own.tallies, transport.read_all(unread.collect())?) {
                tally.losses = losses.iter().collect();
            }
            self.sums.insert(own.replica, own.sums);
            self.tallies.extend(own.tallies);
            self.needs_weights |= own.needs_weights;
        }
        Ok(results)
    }

    /// Adds gradients that every process has computed identically on the model's own device. They are divided by the
    /// number of processes, so that they count once.
    pub(crate) fn add_at_home(&mut self, grads: Values) {
        let weight = 1.0 / self.pipeline.agreement.call.size() as f64;
        self.at_home.get_or_insert_default().add(grads, weight);
    }

    /// Drops the accumulated gradients of the parameters at the indices `entries`.
    pub(crate) fn discard(&mut self, entries: &[usize]) {
        self.sums
            .values_mut()
            .for_each(|sums| drop(sums.take(entries)));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.sums.values().chain(&self.at_home).all(Sums::is_empty)
    }

    /// Drops the replicas' gradients, losses and row counts, so that the batches can run again.
    pub(super) fn clear(&mut self) {
        (self.sums, self.tallies, self.rows, self.needs_weights) = Default::default();
    }

    /// All-gathers the losses and row counts of all processes after the last batch. The gradients count as reduced only
    /// if every process has reduced them during its backward pass.
    pub(crate) fn end_batches(&mut self) -> Result<(), Error> {
        let (call, tallies) = (&self.pipeline.agreement.call, take(&mut self.tallies));
        let own = (tallies, self.rows, self.is_reduced, self.needs_weights);
        let all = call.all_gather("the end of its rows", own)?;
        self.rows = 0;
        for (tallies, rows, is_reduced, needs_weights) in all {
            self.tallies.extend(tallies);
            self.rows += rows;
            self.is_reduced &= is_reduced;
            self.needs_weights |= needs_weights;
        }
        Ok(())
    }

    /// Returns the loss over all rows of the update. On success, the training closure is recorded as safe, so that its
    /// later backward passes need not wait for the other replicas' forward passes.
    pub(crate) fn total(&self) -> Result<Total, Error> {
        let (engine, agreement) = (&self.pipeline.engine, self.pipeline.agreement);
        // A process without rows has not run the training closure, so it must not record the closure as having
        // succeeded.
        let closure = agreement.closure.filter(|_| !self.sums.is_empty());
        Total::of(&self.tallies).inspect(|_| engine.proven.lock().extend(closure))
    }

    /// Divides the gradients by the loss's denominator and reduce-scatters them, unless that was done during the
    /// backward pass. The returned value holds the reduced gradients.
    pub(crate) fn reduce(mut self, total: &Total) -> Result<Destination<'a>, Error> {
        if self.is_reduced {
            return Ok(self.destination);
        }
        let (mesh, placement) = (&self.pipeline.engine.mesh, &self.pipeline.placement);
        let (topology, entries) = (&placement.topology, &placement.layout.entries);
        let is_alone = self.pipeline.agreement.call.is_alone();
        let is_on_one_device = topology.devices.len() == 1 && is_alone;
        mesh.stage(Stage::Reduce, &topology.devices, || {
            // Buckets from an abandoned attempt to reduce during the backward pass are freed first, so that they are
            // not in memory together with the new results.
            self.destination.reset();
            let by_device = |(replica, sums): (usize, _)| (topology.device_of[replica], sums);
            let mut all = DeviceSums::from_iter(self.sums.into_iter().map(by_device));
            all.extend(self.at_home.map(|sums| (HOME, sums)));
            for (_, sums) in &mut all {
                sums.divide(total.divisor * self.rules.loss_scale);
            }
            // With a sharded optimizer on a single device this sum is skipped, since each CPU replica later adds up the
            // gradients of the parameters that it updates.
            if !is_on_one_device || self.destination.gathers {
                all = add_on_cpu_replicas(mesh, placement, all, is_on_one_device)?;
            }
            // A group reduces bucket by bucket, so that only one bucket's messages are in memory at a time.
            let count = if is_alone { 1 } else { self.pipeline.buckets };
            for entries in GradientOrder::backwards(entries.len()).buckets(entries, count) {
                let bucket = all.iter_mut().map(|(on, sums)| (*on, sums.take(&entries)));
                self.destination.reduce(bucket.collect())?;
            }
            self.destination.finish().map(|()| self.destination)
        })
    }
}
