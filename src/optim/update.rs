//! One sharded update: gradients to their owners, the step there, and new weights to every rank.
//!
//! It is made on copies, and nothing is put in place here. So a failure loses nothing. With overlap, a bucket
//! is stepped on and its weights are sent while the backward pass still runs. If a later bucket shows that
//! the update is to be clipped or skipped, that has only cost the work.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::DType;

use super::clip::Clip;
use super::clip::squares;
use super::owners::Owners;
use super::state::OptimizerState;
use super::task::{Stepped, Task, step_all};
use crate::collective::{Addends, RankedSums};
use crate::engine::Destination;
use crate::error::Error;
use crate::params::Values;
use crate::report::{Content, Stage};
use crate::runtime::{Executor, HOME};
use crate::tensor::cast;
use crate::tensor::{AnyTensor, Tensors};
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
    /// In the compute type, on every rank.
    pub(crate) everywhere: Vec<Updated>,
    /// If that is another type, in their own too, at home.
    pub(crate) masters: Vec<Updated>,
}

impl Destination for ShardedUpdate<'_, '_> {
    fn reduce(&mut self, sums: RankedSums) -> Result<(), Error> {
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
            unclipped: stepped.map(|stepped| self.spread(stepped)).transpose()?,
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
        placement: &'a Placement,
        state: &'o mut OptimizerState,
        lr: &'a ModuleLearningRate,
    ) -> Self {
        Self {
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
        Ok(squares.fold(0.0, |sum, square| sum + square).sqrt())
    }

    /// The weights after a step with the gradients times `factor`, ready for calls from any thread.
    pub(crate) fn finish(mut self, factor: f64) -> Result<NewWeights<'a>, Error> {
        let (mut new, mut left) = (NewWeights::default(), Vec::new());
        for bucket in std::mem::take(&mut self.buckets) {
            match bucket.unclipped.filter(|_| factor == 1.0) {
                Some(done) => new.append(done),
                None => left.extend(bucket.tasks),
            }
        }
        left.sort_by_key(|task| (task.part.of.entry, task.part.range.start));
        let (executor, ranks) = (self.owners.executor, &self.placement.topology.ranks);
        let step = || {
            if !left.is_empty() {
                new.append(self.spread(step_all(executor, left, self.lr, factor)?)?);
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

    /// Takes the new values to every rank.
    fn spread(&self, parts: Vec<Stepped<'a>>) -> Result<NewWeights<'a>, Error> {
        let owners = Owners {
            parts: parts.iter().map(|stepped| stepped.part).collect(),
            ..self.owners
        };
        let values = |dtype: Option<DType>| {
            let values = parts.iter().map(|stepped| stepped.value.clone());
            Vec::from_iter(values.map(|value| dtype.into_iter().fold(value, cast).into()))
        };
        let mut everywhere = owners.all_gather(values(self.compute_dtype))?;
        let Executor { mesh, topology, .. } = owners.executor;
        for (rank, main) in self.placement.topology.ranks.iter().enumerate() {
            let here = everywhere.iter_mut().map(|new| &mut new.copies[rank]);
            mesh.transport.pass(here, [&topology.ranks[rank], main])?;
        }
        let masters = self.compute_dtype.map(|_| owners.gather(values(None)));
        Ok(NewWeights {
            masters: masters.transpose()?.unwrap_or_default(),
            everywhere,
            parts,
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
