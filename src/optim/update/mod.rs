//! One sharded update: gradients to their owners, the step there, and new weights to every rank.
//!
//! It is made on copies, and nothing is put in place here. So a failure loses nothing. With overlap, a bucket
//! is stepped on and its weights are sent while the backward pass still runs. If a later bucket shows that
//! the update is to be clipped or skipped, that has only cost the work.
//!
//! In a group, the parts are those of this process's spans. Gradients come to it from the other processes
//! before they go to their owners, and new weights go to the others from the home.

mod ahead;
mod spread;

use std::collections::HashMap;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::DType;

use self::ahead::Ahead;
pub(crate) use self::spread::NewWeights;
use super::clip::{Clip, squares};
use super::owners::Owners;
use super::state::OptimizerState;
use super::task::{Task, step_all};
use crate::collective::{Across, Addends, LateGather, RankedSums};
use crate::engine::Destination;
use crate::error::Error;
use crate::group::Call;
use crate::params::Values;
use crate::report::{Content, Stage};
use crate::runtime::{Executor, HOME};
use crate::tensor::AnyTensor;
use crate::weights::Placement;

/// Sees the parts of each bucket once their gradients have reached their owners. It may see a part again,
/// and the last time counts.
pub(crate) type Observer<'o, 'a> = &'o mut (dyn FnMut(&mut [Task<'a>]) -> Result<(), Error> + Send);

pub(crate) struct ShardedUpdate<'o, 'a> {
    /// Every trainable part.
    owners: Owners<'a>,
    /// The value of each, on its owner.
    values: Vec<AnyTensor>,
    placement: &'a Placement,
    state: &'o mut OptimizerState,
    lr: &'a ModuleLearningRate,
    /// The type that the replicas compute in, if that is not the weights' own.
    pub(crate) compute_dtype: Option<DType>,
    pub(crate) clip: Clip,
    pub(crate) observer: Option<Observer<'o, 'a>>,
    /// `None` if the process is alone.
    across: Option<Across<'a>>,
    buckets: Vec<Bucket<'a>>,
    ahead: Ahead<'a>,
    /// Whether the reducer has done all the work so far, and so has handed it over.
    is_done_beside: bool,
}

struct Bucket<'a> {
    /// Kept for as long as they may be needed for a step.
    tasks: Vec<Task<'a>>,
    /// The sum of the squares of its gradients, once that has been measured.
    square: Option<f64>,
    /// What it gives if the update is not clipped, where that has been worked out early.
    unclipped: Option<NewWeights<'a>>,
}

impl Destination for ShardedUpdate<'_, '_> {
    fn reduce(&mut self, sums: RankedSums) -> Result<(), Error> {
        if let Some(across) = &self.across {
            let grads = across.reduce_scatter(sums, self.compute_dtype)?;
            let (owners, values) = self.select(|entry| grads[entry].is_some());
            let grads = owners.scatter_from(&across.ports, &grads)?;
            return self.add_bucket(owners, values, totals(grads));
        }
        let (owners, values) = self.select(|entry| sums.iter().any(|(_, sums)| sums.has(entry)));
        let grads = match self.is_on_cards() {
            true => self.reduce_with_weights(&owners, sums)?,
            false => owners.reduce(sums, self.compute_dtype)?,
        };
        self.add_bucket(owners, values, grads)
    }

    /// Measures the latest bucket, and steps on it unless it may yet be clipped.
    fn work_ahead(&mut self, is_last: bool) -> Result<(), Error> {
        if self.is_on_cards() && self.across.is_none() && !is_last {
            return self.step_unmeasured();
        }
        let Some(Bucket { tasks, .. }) = self.buckets.pop_if(|bucket| bucket.square.is_none())
        else {
            return Ok(());
        };
        let (executor, lr, clip) = (self.owners.executor, self.lr, self.clip);
        let (transport, steps_early) = (
            &*executor.mesh.transport,
            clip.steps_early(executor.is_background),
        );
        let (by_owner, ahead) = (
            tasks.into_iter().map(|task| (task.part.replica, task)),
            std::mem::take(&mut self.ahead),
        );
        let measured = executor.map(by_owner, |own, mut tasks| {
            let grads = Vec::from_iter(tasks.iter_mut().map(|task| task.grad.total()));
            let squares = squares(&grads, transport, own)?;
            drop(grads);
            let may_step = steps_early && squares.iter().all(|square| square.is_finite());
            let each = tasks.into_iter().zip(squares).map(|(task, square)| {
                let kept = clip.is_on().then(|| task.clone());
                let is_left = !ahead.entries.contains(&task.part.of.entry);
                let stepped = may_step.then(|| {
                    is_left
                        .then(|| task.step(lr, 1.0, (transport, own)))
                        .transpose()
                });
                Ok((stepped.transpose()?, (square, kept)))
            });
            each.collect()
        })?;
        let (stepped, (squares, kept)): (Vec<_>, (Vec<f64>, Vec<_>)) = measured.into_iter().unzip();
        let stepped: Option<Vec<_>> = stepped.into_iter().collect();
        let stepped = stepped
            .map(|last| Vec::from_iter(ahead.unsent.into_iter().chain(last.into_iter().flatten())));
        let mut unclipped = if steps_early {
            self.spread(stepped)?
        } else {
            None
        };
        if let Some(new) = &mut unclipped {
            new.append(ahead.sent);
        }
        self.buckets.push(Bucket {
            tasks: kept.into_iter().flatten().collect(),
            square: Some(squares.iter().fold(0.0, |sum, square| sum + square)),
            unclipped,
        });
        Ok(())
    }

    fn reset(&mut self) {
        (self.buckets, self.ahead) = Default::default();
    }
}

impl<'o, 'a> ShardedUpdate<'o, 'a> {
    pub(crate) fn new(
        (owners, values): (Owners<'a>, Vec<AnyTensor>),
        (placement, call): (&'a Placement, &'a Call),
        state: &'o mut OptimizerState,
        lr: &'a ModuleLearningRate,
    ) -> Self {
        let across = state.division().map(|division| {
            Across::new(call, division, owners.executor, &placement.layout.entries)
        });
        Self {
            across,
            owners,
            values,
            placement,
            state,
            lr,
            compute_dtype: None,
            clip: Clip::default(),
            observer: None,
            buckets: Vec::new(),
            is_done_beside: false,
            ahead: Ahead::default(),
        }
    }

    /// Takes gradients that have been added up already, listed by entry.
    pub(crate) fn scatter(&mut self, mut grads: Values) -> Result<(), Error> {
        let (transport, home) = (
            &self.owners.executor.mesh.transport,
            self.placement.topology.home(),
        );
        for grad in grads.iter_mut().flatten() {
            *grad = transport
                .send(grad.clone(), home, Some(Content::Gradients))
                .wait()?;
        }
        let (owners, values) = self.select(|entry| grads[entry].is_some());
        let grads = owners.scatter(&grads, Content::Gradients)?;
        self.add_bucket(owners, values, totals(grads))
    }

    /// The norm of all gradients.
    pub(crate) fn norm(&mut self) -> Result<f64, Error> {
        let (mesh, ranks) = (self.owners.executor.mesh, &self.placement.topology.ranks);
        self.is_done_beside = self.buckets.iter().all(|bucket| bucket.square.is_some());
        mesh.stage(Stage::Update, ranks, || self.work_ahead(true))?;
        let squares = self.buckets.iter().filter_map(|bucket| bucket.square);
        let add = |sum, square| sum + square;
        let own = squares.fold(0.0, add);
        let all = match &self.across {
            Some(across) => across.call.all_gather("the norm of its gradients", own)?,
            None => vec![own],
        };
        Ok(all.into_iter().fold(0.0, add).sqrt())
    }

    /// The weights after a step with the gradients times `factor`, ready for calls from any thread.
    pub(crate) fn finish(mut self, factor: f64) -> Result<NewWeights<'a>, Error> {
        let (mut new, mut left) = (NewWeights::default(), Vec::new());
        for bucket in std::mem::take(&mut self.buckets) {
            match bucket.unclipped.filter(|_| factor == 1.0) {
                Some(done) => new.append(done),
                None => left.push(bucket.tasks),
            }
        }
        let (executor, ranks) = (self.owners.executor, &self.placement.topology.ranks);
        let is_published = self.is_done_beside && left.is_empty() && self.is_on_cards();
        let away = if is_published {
            &[]
        } else {
            &ranks[HOME + 1..]
        };
        let step = || {
            // The next forward pass needs the last bucket first.
            let buckets = left.iter().rev().enumerate();
            let turns = buckets
                .flat_map(|(turn, tasks)| tasks.iter().map(move |task| (task.part.of.entry, turn)));
            let (turn_of, count) = (HashMap::<_, _>::from_iter(turns), left.len());
            if count == 0 {
                return Ok(new);
            }
            let mut tasks = Vec::from_iter(left.into_iter().flatten());
            tasks.sort_by_key(|task| (task.part.of.entry, task.part.range.start));
            let stepped = step_all(executor, tasks, self.lr, factor)?;
            match self.across.as_ref().filter(|_| count > 1) {
                Some(across) => {
                    let mut buckets = vec![Vec::new(); count];
                    for span in self.spans(across, &stepped)? {
                        buckets[turn_of[&span.0]].push(span);
                    }
                    new.late = Some(LateGather::prepare(across, buckets)?);
                    new.parts.extend(stepped);
                }
                None => new.append(self.spread(Some(stepped))?.unwrap_or_default()),
            }
            Ok(new)
        };
        let mesh = executor.mesh;
        mesh.compute(Stage::Update, ranks, || {
            mesh.transport.queue(away, step).publish()
        })
    }

    fn is_on_cards(&self) -> bool {
        self.owners.collective().is_on_cards()
    }

    /// The parts of the entries that have a gradient, and their values.
    fn select(&self, has_gradient: impl Fn(usize) -> bool) -> (Owners<'a>, Vec<AnyTensor>) {
        let all = self.owners.parts.iter().copied().zip(&self.values);
        let chosen = all.filter(|(part, _)| has_gradient(part.of.entry));
        let (parts, values) = chosen.map(|(part, value)| (part, value.clone())).unzip();
        (
            Owners {
                parts,
                ..self.owners
            },
            values,
        )
    }

    fn add_bucket(
        &mut self,
        owners: Owners<'a>,
        values: Vec<AnyTensor>,
        grads: Vec<Addends>,
    ) -> Result<(), Error> {
        let Executor { mesh, topology, .. } = owners.executor;
        self.state
            .prepare(&owners.parts, &topology.ranks, &mesh.transport)?;
        let operands = owners.parts.into_iter().zip(values).zip(grads);
        let mut tasks = Vec::from_iter(operands.map(|((part, value), grad)| Task {
            part,
            value,
            grad,
            state: self.state.of(part).clone(),
        }));
        self.observer
            .iter_mut()
            .try_for_each(|observe| observe(&mut tasks))?;
        if let Some(open) = self
            .buckets
            .last_mut()
            .filter(|bucket| bucket.square.is_none())
        {
            open.tasks.extend(tasks);
            return Ok(());
        }
        self.buckets.push(Bucket {
            tasks,
            square: None,
            unclipped: None,
        });
        Ok(())
    }
}

fn totals(grads: Vec<AnyTensor>) -> Vec<Addends> {
    Vec::from_iter(grads.into_iter().map(|grad| Some(grad.into_flat()).into()))
}
