//! One sharded update: gradients to their owners, the step there, and new weights to every rank.
//!
//! It is made on copies, and nothing is put in place here. So a failure loses nothing. With overlap, a bucket
//! is stepped on and its weights are sent while the backward pass still runs. If a later bucket shows that
//! the update is to be clipped or skipped, that has only cost the work.
//!
//! In a group, the parts are those of this process's spans. Gradients come to it from the other processes
//! before they go to their owners, and new weights go to the others from the home.

use std::collections::HashMap;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::DType;

use super::clip::{Clip, squares};
use super::owners::Owners;
use super::state::OptimizerState;
use super::task::{Stepped, Task, step_all};
use crate::collective::{Across, Addends, LateGather, RankedSums};
use crate::engine::Destination;
use crate::error::Error;
use crate::group::Call;
use crate::params::Values;
use crate::report::{Content, Stage};
use crate::runtime::{Executor, HOME};
use crate::tensor::{AnyTensor, Flat, Tensors, cast};
use crate::weights::{Placement, Updated};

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
}

struct Bucket<'a> {
    /// Kept for as long as they may be needed for a step.
    tasks: Vec<Task<'a>>,
    /// The sum of the squares of its gradients, once that has been measured.
    square: Option<f64>,
    /// What it gives if the update is not clipped, where that has been worked out early.
    unclipped: Option<NewWeights<'a>>,
}

/// An update that only has to be put in place.
#[derive(Default)]
pub(crate) struct NewWeights<'a> {
    pub(crate) parts: Vec<Stepped<'a>>,
    /// In the compute type, on every rank. In a group they are at home alone.
    pub(crate) everywhere: Vec<Updated>,
    /// If that is another type, in their own too, at home.
    pub(crate) masters: Vec<Updated>,
    /// In place of both, if they are to arrive during the next call.
    pub(crate) late: Option<LateGather>,
}

impl Destination for ShardedUpdate<'_, '_> {
    fn reduce(&mut self, sums: RankedSums) -> Result<(), Error> {
        if let Some(across) = &self.across {
            return self.deal(across.reduce_scatter(sums, self.compute_dtype)?);
        }
        let (owners, values) = self.select(|entry| sums.iter().any(|(_, sums)| sums.has(entry)));
        let grads = owners.reduce(sums, self.compute_dtype)?;
        self.add_bucket(owners, values, grads)
    }

    /// Measures the latest bucket, and steps on it unless it may yet be clipped.
    fn work_ahead(&mut self) -> Result<(), Error> {
        let Some(Bucket { tasks, .. }) = self.buckets.pop_if(|bucket| bucket.square.is_none())
        else {
            return Ok(());
        };
        let (executor, lr, clip) = (self.owners.executor, self.lr, self.clip);
        let (transport, steps_early) = (
            &*executor.mesh.transport,
            clip.steps_early(executor.is_background),
        );
        let by_owner = tasks.into_iter().map(|task| (task.part.replica, task));
        let measured = executor.map(by_owner, |own, mut tasks| {
            let grads = Vec::from_iter(tasks.iter_mut().map(|task| task.grad.total()));
            let squares = squares(&grads, transport, own)?;
            drop(grads);
            let may_step = steps_early && squares.iter().all(|square| square.is_finite());
            let each = tasks.into_iter().zip(squares).map(|(task, square)| {
                let kept = clip.is_on().then(|| task.clone());
                let stepped = may_step.then(|| task.step(lr, 1.0, (transport, own)));
                Ok((stepped.transpose()?, (square, kept)))
            });
            each.collect()
        })?;
        let (stepped, (squares, kept)): (Vec<_>, (Vec<f64>, Vec<_>)) = measured.into_iter().unzip();
        let stepped: Option<Vec<_>> = stepped.into_iter().collect();
        self.buckets.push(Bucket {
            tasks: kept.into_iter().flatten().collect(),
            square: Some(squares.iter().fold(0.0, |sum, square| sum + square)),
            unclipped: if steps_early {
                self.spread(stepped)?
            } else {
                None
            },
        });
        Ok(())
    }

    fn reset(&mut self) {
        self.buckets.clear();
    }
}

impl<'o, 'a> ShardedUpdate<'o, 'a> {
    pub(crate) fn new(
        (owners, values): (Owners<'a>, Vec<AnyTensor>),
        (placement, call): (&'a Placement, &'a Call),
        state: &'o mut OptimizerState,
        lr: &'a ModuleLearningRate,
    ) -> Self {
        let across = state.division().map(|division| Across {
            call,
            division,
            executor: owners.executor,
            entries: &placement.layout.entries,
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
        self.deal(grads)
    }

    /// Takes totals that are at home to their owners.
    fn deal(&mut self, grads: Values) -> Result<(), Error> {
        let (owners, values) = self.select(|entry| grads[entry].is_some());
        let grads = owners.scatter(&grads, Content::Gradients)?.into_iter();
        self.add_bucket(
            owners,
            values,
            grads.map(|grad| Some(grad.into_flat()).into()).collect(),
        )
    }

    /// The norm of all gradients.
    pub(crate) fn norm(&mut self) -> Result<f64, Error> {
        let (mesh, ranks) = (self.owners.executor.mesh, &self.placement.topology.ranks);
        mesh.stage(Stage::Update, ranks, || self.work_ahead())?;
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
                    for span in self.spans(&stepped)? {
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
            mesh.transport.queue(&ranks[HOME + 1..], step).publish()
        })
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
        self.buckets.push(Bucket {
            tasks,
            square: None,
            unclipped: None,
        });
        Ok(())
    }

    /// Takes the new values to every rank, unless a process has none since its gradients are not finite.
    fn spread(&self, parts: Option<Vec<Stepped<'a>>>) -> Result<Option<NewWeights<'a>>, Error> {
        let Some(across) = &self.across else {
            return parts.map(|parts| self.spread_here(parts)).transpose();
        };
        let spans = parts.as_ref().map(|parts| self.spans(parts)).transpose()?;
        let Some((all, parts)) = across.all_gather(spans, Content::Weights)?.zip(parts) else {
            return Ok(None);
        };
        // The next call takes them from the home to the other ranks.
        let updated = |dtype: Option<DType>| {
            let updated = |(index, value): &(usize, Flat)| Updated {
                index: *index,
                copies: vec![self.cast(*index, value, dtype)],
            };
            Vec::from_iter(all.iter().map(updated))
        };
        Ok(Some(NewWeights {
            everywhere: updated(self.compute_dtype),
            masters: self
                .compute_dtype
                .map(|_| updated(None))
                .unwrap_or_default(),
            parts,
            late: None,
        }))
    }

    /// The new value of each span that these parts make up, at home.
    fn spans(&self, parts: &[Stepped<'a>]) -> Result<Vec<(usize, Flat)>, Error> {
        let spans = self.owners_of(parts).gather(self.new_values(parts, None))?;
        let at_home = |mut span: Updated| (span.index, span.copies.remove(HOME).into_flat());
        Ok(spans.into_iter().map(at_home).collect())
    }

    fn owners_of(&self, parts: &[Stepped<'a>]) -> Owners<'a> {
        Owners {
            parts: parts.iter().map(|stepped| stepped.part).collect(),
            ..self.owners
        }
    }

    fn new_values(&self, parts: &[Stepped<'_>], dtype: Option<DType>) -> Vec<AnyTensor> {
        Vec::from_iter(
            parts
                .iter()
                .map(|new| self.cast(new.part.of.entry, &new.value, dtype)),
        )
    }

    fn cast(&self, entry: usize, value: &Flat, compute_dtype: Option<DType>) -> AnyTensor {
        cast(
            value.clone(),
            self.placement.layout.entries[entry].type_under(compute_dtype),
        )
        .into()
    }

    /// As `spread`, in a process that is alone.
    fn spread_here(&self, parts: Vec<Stepped<'a>>) -> Result<NewWeights<'a>, Error> {
        let owners = self.owners_of(&parts);
        let mut everywhere = owners.all_gather(self.new_values(&parts, self.compute_dtype))?;
        let Executor { mesh, topology, .. } = owners.executor;
        for (rank, main) in self.placement.topology.ranks.iter().enumerate() {
            let here = everywhere.iter_mut().map(|new| &mut new.copies[rank]);
            mesh.transport.pass(here, [&topology.ranks[rank], main])?;
        }
        let masters = self
            .compute_dtype
            .map(|_| owners.gather(self.new_values(&parts, None)));
        Ok(NewWeights {
            masters: masters.transpose()?.unwrap_or_default(),
            everywhere,
            parts,
            late: None,
        })
    }
}

impl NewWeights<'_> {
    fn append(&mut self, other: Self) {
        self.parts.extend(other.parts);
        self.everywhere.extend(other.everywhere);
        self.masters.extend(other.masters);
    }
}

impl Tensors for NewWeights<'_> {
    fn tensors(&self) -> Vec<AnyTensor> {
        [self.everywhere.tensors(), self.masters.tensors()].concat()
    }
}
