//! Taking tensors to the owners of their parts, and back.

use std::collections::HashSet;

use burn::module::Module;
use burn::tensor::DType;

use super::parts::{Part, by_parameter};
use crate::collective::{Addends, Collective, Owned, RankedSums, Summand};
use crate::compat::cat;
use crate::error::Error;
use crate::params::read;
use crate::report::Content;
use crate::runtime::{Executor, HOME};
use crate::tensor::wide;
use crate::tensor::{AnyTensor, Flat};
use crate::weights::{Placement, Updated, WeightCache};

/// Some parts, and where their owners work. Every list here has one element for each part, in order.
pub(crate) struct Owners<'a> {
    pub(crate) parts: Vec<&'a Part>,
    pub(crate) executor: Executor<'a>,
}

impl<'a> Owners<'a> {
    pub(crate) fn new(parts: &'a [Part], executor: Executor<'a>) -> Self {
        Self {
            parts: parts.iter().collect(),
            executor,
        }
    }

    pub(super) fn collective(&self) -> Collective<'_> {
        self.executor.into()
    }

    fn owned(&self, tensors: Vec<AnyTensor>) -> Vec<Owned> {
        let owned = |(tensor, part): (_, &&Part)| Owned::new(tensor, part.rank);
        tensors.into_iter().zip(&self.parts).map(owned).collect()
    }

    /// Each part's parameter, from the copy of `module` that its owner has for its replica.
    pub(crate) fn values<M: Module>(
        &self,
        (module, cache): (&M, &WeightCache<M>),
        placement: &Placement,
    ) -> Result<Vec<AnyTensor>, Error> {
        let Executor { mesh, topology, .. } = self.executor;
        let away = cache.copies((module, &topology.all()), placement, mesh)?;
        let wanted = HashSet::<_>::from_iter(self.parts.iter().map(|part| part.of.entry));
        let at_home = read(module, false, |entry| wanted.contains(&entry));
        let value = |part: &&Part| match part.rank {
            HOME => at_home[part.of.entry].clone().map(AnyTensor::from),
            rank => away[&rank][part.of.entry].clone(),
        };
        let values: Option<Vec<_>> = self.parts.iter().map(value).collect();
        let mut values = values.expect("every rank has every parameter");
        for (rank, (main, own)) in placement
            .topology
            .ranks
            .iter()
            .zip(&topology.ranks)
            .enumerate()
        {
            let here = values
                .iter_mut()
                .zip(&self.parts)
                .filter(|(_, part)| part.rank == rank);
            mesh.transport
                .pass(here.map(|(value, _)| value), [main, own])?;
        }
        Ok(values)
    }

    /// Takes each part of these tensors, which are at home and listed by entry, to its owner. Each is a whole
    /// parameter, or its span.
    pub(crate) fn scatter(
        &self,
        all: &[Option<Flat>],
        content: Content,
    ) -> Result<Vec<AnyTensor>, Error> {
        self.collective()
            .scatter(self.owned(self.cut(all)), content)
    }

    /// As `scatter`, for gradients that are at their `ports`.
    pub(super) fn scatter_from(
        &self,
        ports: &[usize],
        all: &[Option<Flat>],
    ) -> Result<Vec<AnyTensor>, Error> {
        if !self.collective().is_on_cards() {
            return self.scatter(all, Content::Gradients);
        }
        let each = self.cut(all).into_iter().zip(&self.parts);
        let each =
            each.map(|(grad, part)| (Owned::new(grad, ports[part.of.entry]), Some(part.rank)));
        Ok(self
            .collective()
            .copy_on_cards(each.collect(), Content::Gradients)?
            .concat())
    }

    fn cut(&self, all: &[Option<Flat>]) -> Vec<AnyTensor> {
        let cut = |part: &&Part| {
            let tensor =
                AnyTensor::from(all[part.of.entry].clone().expect("each part has a tensor"));
            match tensor.len() == part.of.span.len() {
                true => tensor.slice(part.of.in_span(&part.range)),
                false => tensor.slice(part.range.clone()),
            }
        };
        self.parts.iter().map(cut).collect()
    }

    /// Brings the replicas' sums to the owners. They travel as `dtype`, or else in their parameters' types.
    pub(super) fn reduce(
        &self,
        sums: RankedSums,
        dtype: Option<DType>,
    ) -> Result<Vec<Addends>, Error> {
        crate::collective::reduce(self.executor, sums, &self.summands(dtype), wide)
    }

    /// As `reduce`, on CUDA cards, together with an `all_gather` of the new `values` of `others`.
    pub(super) fn reduce_and_all_gather(
        &self,
        (sums, dtype): (RankedSums, Option<DType>),
        others: &Self,
        values: Vec<AnyTensor>,
    ) -> Result<(Vec<Addends>, Vec<Updated>), Error> {
        let (totals, copies) = self.collective().reduce_and_all_gather(
            sums,
            &self.summands(dtype),
            others.owned(values),
        )?;
        Ok((
            totals.into_iter().map(Addends::from).collect(),
            others.join(copies),
        ))
    }

    fn summands(&self, dtype: Option<DType>) -> Vec<Summand> {
        Vec::from_iter(self.parts.iter().map(|part| Summand {
            entry: part.of.entry,
            range: part.range.clone(),
            dtype: dtype.unwrap_or(part.of.dtype),
            owner: part.rank,
        }))
    }

    /// Takes the parts' new values to every rank.
    pub(super) fn all_gather(&self, values: Vec<AnyTensor>) -> Result<Vec<Updated>, Error> {
        let copies = self
            .collective()
            .all_gather(self.owned(values), Content::Weights)?;
        Ok(self.join(copies))
    }

    /// Takes the parts' new values home.
    pub(super) fn gather(&self, values: Vec<AnyTensor>) -> Result<Vec<Updated>, Error> {
        let values = self
            .collective()
            .gather(self.owned(values), Content::Weights)?;
        Ok(self.join(values.into_iter().map(|value| vec![value]).collect()))
    }

    /// Takes the parts' new values to their `ports`.
    pub(super) fn gather_to(
        &self,
        ports: &[usize],
        values: Vec<AnyTensor>,
    ) -> Result<Vec<Updated>, Error> {
        if !self.collective().is_on_cards() {
            return self.gather(values);
        }
        let targets = self.parts.iter().map(|part| Some(ports[part.of.entry]));
        let each = self.owned(values).into_iter().zip(targets);
        Ok(self.join(
            self.collective()
                .copy_on_cards(each.collect(), Content::Weights)?,
        ))
    }

    /// Makes spans from the copies of each part.
    fn join(&self, copies: Vec<Vec<AnyTensor>>) -> Vec<Updated> {
        let mut copies = copies.into_iter();
        let join = |parts: &[&Part]| {
            let mut own = Vec::from_iter(copies.by_ref().take(parts.len()));
            let on = |rank: usize| {
                cat(own
                    .iter()
                    .map(|all| all[rank].clone().into_flat())
                    .collect())
                .into()
            };
            let copies = match own.len() {
                1 => own.remove(0),
                _ => (0..own[0].len()).map(on).collect(),
            };
            let index = parts[0].of.entry;
            Updated { index, copies }
        };
        by_parameter(&self.parts).map(join).collect()
    }
}
