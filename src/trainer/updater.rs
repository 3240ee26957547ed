//! From the replicas' gradients to new weights on every rank, one bucket at a time.
//!
//! With overlap a bucket comes while the backward pass still runs. It is stepped on and its weights are sent
//! at once, though a later bucket may yet show that the update is to be clipped or skipped. Nothing is put in
//! place here, so that only costs the work.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::DType;

use super::owners::{Measured, Owners, Stepped, Task};
use super::part_state::PartState;
use super::parts::Part;
use super::state::State;
use crate::collective::Sums;
use crate::engine::PerReplica;
use crate::error::Error;
use crate::params::{AnyTensor, Entry, cast};
use crate::runtime::{HOME, Topology};
use crate::store::Updated;

pub(super) struct Updater<'a, 's> {
    /// Every trainable part, and after them any spares.
    pub(super) all: Owners<'a>,
    /// The value of each, on its owner.
    pub(super) values: Vec<AnyTensor>,
    /// The keeper of each rank, if there are spares.
    pub(super) keepers: Option<&'a [usize]>,
    /// The ranks of the replicas, which need the new weights.
    pub(super) main: &'a Topology,
    /// The entries, with the types that they are computed in.
    pub(super) entries: Vec<Entry>,
    pub(super) compute_dtype: Option<DType>,
    pub(super) state: &'s mut State,
    pub(super) lr: &'a ModuleLearningRate,
    pub(super) clip_norm: Option<f64>,
    /// Whether to step on a bucket before the norm of all is known.
    pub(super) steps_early: bool,
    pub(super) buckets: Vec<Bucket<'a>>,
}

pub(super) struct Bucket<'a> {
    owners: Owners<'a>,
    /// The sum of the squares of its gradients.
    square: f64,
    /// Kept for as long as the update may be clipped.
    tasks: Vec<Task>,
    done: Option<Prepared<'a>>,
}

/// An update that only has to be put in place.
#[derive(Default)]
pub(super) struct Prepared<'a> {
    /// The parts that have stepped, each with its new value and state, on its owner's device.
    pub(super) parts: Vec<(&'a Part, AnyTensor, PartState)>,
    /// The new weights in the compute type, on every rank.
    pub(super) everywhere: Vec<Updated>,
    /// If that is another type, the masters too, at home.
    pub(super) masters: Vec<Updated>,
}

impl<'a> Updater<'a, '_> {
    /// Brings the gradients of one bucket to their owners. `sums` is on the owners' ranks.
    pub(super) fn reduce(
        &mut self,
        sums: PerReplica<Sums>,
    ) -> Result<(Owners<'a>, Vec<Task>), Error> {
        let has_gradient = |part: &Part| sums.iter().any(|(_, sums)| sums.has(part.of.entry));
        let all = self
            .all
            .parts
            .iter()
            .copied()
            .zip(self.values.iter().cloned());
        let (parts, values): (_, Vec<_>) = all.filter(|(part, _)| has_gradient(part)).unzip();
        let owners = Owners { parts, ..self.all };
        let (primary, group) = (owners.primary(), owners.group);
        let mut grads = primary.reduce(sums, &self.entries)?;
        let spare = self
            .keepers
            .map(|keepers| primary.relay(&mut grads, keepers));
        grads.extend(spare.transpose()?.into_iter().flatten());

        (self.state).prepare(&primary.parts, &group.topology.ranks, &group.mesh.transport)?;
        let operands = owners.parts.iter().zip(values.into_iter().zip(grads));
        let tasks = operands.filter_map(|(part, (value, grad))| {
            let state = self.state.get(part)?;
            Some(Task { value, grad, state })
        });
        let tasks = tasks.collect();
        Ok((owners, tasks))
    }

    /// Takes what `reduce` has given.
    pub(super) fn add(&mut self, (owners, tasks): (Owners<'a>, Vec<Task>)) -> Result<(), Error> {
        let keeps_tasks = self.clip_norm.is_some();
        let Measured {
            square,
            tasks,
            stepped,
        } = owners.measure(self.steps_early.then_some(self.lr), tasks, keeps_tasks)?;
        let done = stepped
            .map(|stepped| self.spread(&owners, stepped))
            .transpose()?;
        self.buckets.push(Bucket {
            owners,
            square,
            tasks,
            done,
        });
        Ok(())
    }

    /// The norm of all gradients, and the update if that is finite.
    pub(super) fn finish(mut self) -> Result<(f64, Option<Prepared<'a>>), Error> {
        let norm = self
            .buckets
            .iter()
            .fold(0.0, |sum, bucket| sum + bucket.square)
            .sqrt();
        if !norm.is_finite() {
            return Ok((norm, None));
        }
        let factor = self.clip_norm.map_or(1.0, |max| (max / norm).min(1.0));
        let (mut all, mut left) = (Prepared::default(), Vec::new());
        for Bucket {
            owners,
            tasks,
            done,
            ..
        } in std::mem::take(&mut self.buckets)
        {
            match done.filter(|_| factor == 1.0) {
                Some(done) => all.append(done),
                None => left.extend(owners.parts.into_iter().zip(tasks)),
            }
        }
        if !left.is_empty() {
            left.sort_by_key(|(part, _)| (part.is_spare, part.of.entry, part.range.start));
            let (parts, tasks) = left.into_iter().unzip();
            let owners = Owners { parts, ..self.all };
            all.append(self.spread(&owners, owners.step(self.lr, tasks, factor)?)?);
        }
        self.all
            .group
            .mesh
            .transport
            .hand_over(&self.main.ranks[HOME + 1..])?;
        Ok((norm, Some(all)))
    }

    /// Takes the new values to every rank.
    fn spread(&self, owners: &Owners<'a>, stepped: Vec<Stepped>) -> Result<Prepared<'a>, Error> {
        let (primary, group) = (owners.primary(), owners.group);
        let values = |dtype: Option<DType>| {
            let values = stepped[..primary.parts.len()]
                .iter()
                .map(|(value, _)| value.clone());
            Vec::from_iter(values.map(|value| dtype.into_iter().fold(value, cast).into()))
        };
        let mut everywhere = primary.all_gather(values(self.compute_dtype))?;
        let copies = everywhere
            .iter_mut()
            .flat_map(|new| new.copies.iter_mut().enumerate());
        (group.mesh.transport)
            .pass_each(copies.collect(), [&group.topology.ranks, &self.main.ranks])?;
        let masters = self.compute_dtype.map(|_| primary.gather(values(None)));
        let parts = owners.parts.iter().zip(stepped);
        Ok(Prepared {
            parts: parts
                .map(|(part, (value, state))| (*part, value.into(), state))
                .collect(),
            everywhere,
            masters: masters.transpose()?.unwrap_or_default(),
        })
    }
}

impl Prepared<'_> {
    fn append(&mut self, other: Self) {
        self.parts.extend(other.parts);
        self.everywhere.extend(other.everywhere);
        self.masters.extend(other.masters);
    }
}
