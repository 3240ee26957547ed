//! The work of the replicas that own parts: adding up gradients, stepping, and passing weights on.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::Tensor;

use super::part_state::PartState;
use super::parts::{Part, by_parameter};
use crate::collective::{Addends, Collective, Owned, Summand, Sums, add_within_ranks};
use crate::engine::PerReplica;
use crate::error::Error;
use crate::params::{AnyTensor, Entry, Flat, cast, wide};
use crate::runtime::{Content, Endpoint, Group, HOME};
use crate::store::{Copies, Updated};

/// What gradients are multiplied by where their squares would overflow: 2⁻⁸⁰.
const SHRINK: f64 = 1.0 / (1_u128 << 80) as f64;

/// Some parts, and after them any spares. Every list here has one
/// element for each, in order.
pub(super) struct Owners<'a> {
    pub(super) parts: Vec<&'a Part>,
    pub(super) group: Group<'a>,
}

/// What the step on one part takes, on its owner's device.
#[derive(Clone)]
pub(super) struct Task {
    /// The part, or its whole parameter.
    pub(super) value: AnyTensor,
    pub(super) grad: Addends,
    pub(super) state: PartState,
}

/// The new value of a part, on its owner's device, and its new state.
pub(super) type Stepped = (Flat, PartState);

pub(super) struct Measured {
    /// The sum of the squares of the gradients.
    pub(super) square: f64,
    /// Empty unless they were to be kept.
    pub(super) tasks: Vec<Task>,
    pub(super) stepped: Option<Vec<Stepped>>,
}

/// The tasks of one replica, each with the number of its part.
type Share<T> = Vec<(usize, T)>;

impl Owners<'_> {
    /// The same without the spares.
    pub(super) fn primary(&self) -> Self {
        let parts = self
            .parts
            .iter()
            .copied()
            .filter(|part| !part.is_spare)
            .collect();
        Self { parts, ..*self }
    }

    fn collective(&self) -> Collective<'_> {
        self.group.into()
    }

    fn owned(&self, tensors: Vec<AnyTensor>) -> Vec<Owned> {
        let owned = |(tensor, part): (_, &&Part)| Owned::new(tensor, part.rank);
        tensors.into_iter().zip(&self.parts).map(owned).collect()
    }

    /// Takes each part of these tensors, which are at home and listed by entry, to its owner.
    pub(super) fn scatter(
        &self,
        all: &[Option<Flat>],
        content: Content,
    ) -> Result<Vec<AnyTensor>, Error> {
        let cut = |part: &&Part| {
            let whole = all[part.of.entry].clone().expect("each part has a tensor");
            AnyTensor::from(whole).slice(part.range.clone())
        };
        let parts = self.owned(self.parts.iter().map(cut).collect());
        self.collective().scatter(parts, content)
    }

    /// The owner's copy of each part's parameter.
    pub(super) fn values(&self, at_home: &[Option<Flat>], away: &Copies) -> Vec<AnyTensor> {
        let value = |part: &&Part| match part.rank {
            HOME => at_home[part.of.entry].clone().map(AnyTensor::from),
            rank => Some(away[part.of.entry].as_ref()?[rank - 1].clone()),
        };
        let values = self.parts.iter().map(value).collect::<Option<_>>();
        values.expect("every rank has every parameter")
    }

    /// Brings the replicas' sums to the owners. They travel in the types of `entries`.
    pub(super) fn reduce(
        &self,
        sums: PerReplica<Sums>,
        entries: &[Entry],
    ) -> Result<Vec<Addends>, Error> {
        let topology = self.group.topology;
        let cut = |sums: Sums| sums.cut(self.parts.iter().map(|p| (p.of.entry, p.range.clone())));
        if topology
            .rank_of
            .iter()
            .all(|rank| *rank == topology.rank_of[0])
        {
            let mut all = Vec::from_iter(sums.into_iter().map(|(_, sums)| cut(sums)));
            return Ok(Vec::from_iter(
                (0..self.parts.len()).map(|at| Addends::take(&mut all, at)),
            ));
        }
        let per_rank = add_within_ranks(sums, false, entries, self.group)?;
        let mut per_rank = Vec::from_iter(per_rank.into_iter().map(cut));
        let summands = Vec::from_iter(self.parts.iter().map(|part| Summand {
            len: part.range.len(),
            dtype: entries[part.of.entry].dtype,
            owner: part.rank,
        }));
        let totals = self
            .collective()
            .reduce_scatter(&mut per_rank, &summands, wide)?;
        Ok(totals.into_iter().map(Addends::from).collect())
    }

    /// The gradient of each spare, from `grads`, which are those of the other parts.
    pub(super) fn relay(
        &self,
        grads: &mut [Addends],
        keepers: &[usize],
    ) -> Result<Vec<Addends>, Error> {
        let spared =
            (grads.iter_mut().zip(&self.parts)).filter(|(_, part)| keepers[part.rank] != part.rank);
        let totals =
            Vec::from_iter(spared.map(|(grad, part)| Some(Owned::new(grad.total()?, part.rank))));
        let has_total = Vec::from_iter(totals.iter().map(Option::is_some));
        let totals = totals.into_iter().flatten().collect();
        let mut sent = (self
            .collective()
            .relay(totals, keepers, Content::Gradients)?)
        .into_iter();
        let grad = |has_total: bool| {
            has_total
                .then(|| sent.next())
                .flatten()
                .map(AnyTensor::into_flat)
                .into()
        };
        Ok(has_total.into_iter().map(grad).collect())
    }

    /// Steps on every part, with its gradient times `factor`.
    pub(super) fn step(
        &self,
        lr: &ModuleLearningRate,
        tasks: Vec<Task>,
        factor: f64,
    ) -> Result<Vec<Stepped>, Error> {
        let step = |own: &_, share| self.step_share(own, share, lr, factor);
        Ok(in_order(self.run(self.deal(tasks), step)?))
    }

    /// Measures the gradients. With `lr`, every part also steps, unless one of them is not finite.
    pub(super) fn measure(
        &self,
        lr: Option<&ModuleLearningRate>,
        tasks: Vec<Task>,
        keeps_tasks: bool,
    ) -> Result<Measured, Error> {
        let measure = |own: &_, mut share: Share<Task>| {
            let square = self.square(own, &mut share)?;
            let kept = if keeps_tasks {
                share.clone()
            } else {
                Vec::new()
            };
            let step = |lr| self.step_share(own, share, lr, 1.0);
            let stepped = lr.filter(|_| square.is_finite()).map(step);
            Ok((square, kept, stepped.transpose()?.unwrap_or_default()))
        };
        let (squares, kept, stepped): (Vec<f64>, _, _) =
            self.run(self.deal(tasks), measure)?.into_iter().collect();
        let square = squares.iter().fold(0.0, |sum, square| sum + square);
        let stepped = (lr.is_some() && square.is_finite()).then(|| in_order(stepped));
        Ok(Measured {
            square,
            tasks: in_order(kept),
            stepped,
        })
    }

    /// Takes the parts' new values to every rank.
    pub(super) fn all_gather(&self, values: Vec<AnyTensor>) -> Result<Vec<Updated>, Error> {
        let copies = self
            .collective()
            .all_gather(self.owned(values), Content::Weights)?;
        self.join(copies)
    }

    /// Takes the parts' new values home.
    pub(super) fn gather(&self, values: Vec<AnyTensor>) -> Result<Vec<Updated>, Error> {
        let values = self
            .collective()
            .gather(self.owned(values), Content::Weights)?;
        self.join(values.into_iter().map(|value| vec![value]).collect())
    }

    /// Makes parameters from the copies of each part.
    fn join(&self, copies: Vec<Vec<AnyTensor>>) -> Result<Vec<Updated>, Error> {
        let mut copies = copies.into_iter();
        let join = |parts: &[&Part]| {
            let mut own = Vec::from_iter(copies.by_ref().take(parts.len()));
            let on =
                |rank: usize| AnyTensor::cat(own.iter().map(|all| all[rank].clone()).collect());
            let copies = match own.len() {
                1 => own.remove(0),
                _ => (0..own[0].len()).map(on).collect(),
            };
            let index = parts[0].of.entry;
            Updated { index, copies }
        };
        let updated = Vec::from_iter(by_parameter(&self.parts).map(join));
        let at_home = updated.iter().map(|new| new.copies[HOME].clone());
        (self.group.mesh.transport).confirm(self.group.topology.home(), at_home)?;
        Ok(updated)
    }

    fn deal<T>(&self, tasks: Vec<T>) -> Vec<Share<T>> {
        let mut shares = Vec::from_iter(self.group.topology.rank_of.iter().map(|_| Vec::new()));
        for (at, task) in tasks.into_iter().enumerate() {
            shares[self.parts[at].replica].push((at, task));
        }
        shares.retain(|share| !share.is_empty());
        shares
    }

    /// Runs `work` on the worker of each share's owner. No share is empty.
    fn run<T: Send, R: Send>(
        &self,
        shares: Vec<Share<T>>,
        work: impl Fn(&Endpoint, Share<T>) -> Result<R, Error> + Sync,
    ) -> Result<Vec<R>, Error> {
        let jobs = (shares.into_iter()).map(|share| (self.parts[share[0].0].replica, share));
        self.group.run(jobs.collect(), work)
    }

    /// The sum of the squares of a share's gradients.
    fn square(&self, own: &Endpoint, share: &mut Share<Task>) -> Result<f64, Error> {
        let counted = share.iter_mut().filter(|(at, _)| !self.parts[*at].is_spare);
        let grads = counted.filter_map(|(_, task)| task.grad.total());
        let grads = Vec::from_iter(grads.filter(|grad| grad.dims() != [0]));
        let Some(widest) = grads
            .iter()
            .map(Flat::dtype)
            .max_by_key(|dtype| dtype.size())
        else {
            return Ok(0.0);
        };
        let read = |scale: &dyn Fn(Flat) -> Flat| {
            let squares = grads
                .iter()
                .map(|grad| cast(scale(grad.clone()).square().sum(), widest));
            (self.group.mesh.transport).read_number(Tensor::cat(squares.collect(), 0), own)
        };
        match read(&|grad| grad)? {
            f64::INFINITY => Ok(read(&|grad| grad * SHRINK)? / (SHRINK * SHRINK)),
            square => Ok(square),
        }
    }

    fn step_share(
        &self,
        own: &Endpoint,
        share: Share<Task>,
        lr: &ModuleLearningRate,
        factor: f64,
    ) -> Result<Share<Stepped>, Error> {
        let (transport, mut stepped) = (&*self.group.mesh.transport, Vec::new());
        for (
            at,
            Task {
                value,
                grad,
                mut state,
            },
        ) in share
        {
            let part = self.parts[at];
            let mut value = match value.len() == part.range.len() {
                true => value.into_flat(),
                false => value.slice(part.range.clone()).into_flat(),
            };
            if let Some(grad) = grad.into_total() {
                let grad = if factor == 1.0 { grad } else { grad * factor };
                value = state.step((part, lr), [value, grad], (transport, own))?;
            }
            stepped.push((at, (value, state)));
        }
        transport.confirm(own, stepped.iter().map(|(_, (value, _))| value.clone()))?;
        Ok(stepped)
    }
}

fn in_order<T>(shares: Vec<Share<T>>) -> Vec<T> {
    let mut all = Vec::from_iter(shares.into_iter().flatten());
    all.sort_by_key(|(at, _)| *at);
    all.into_iter().map(|(_, item)| item).collect()
}
