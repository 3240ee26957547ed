//! Taking the new values of some parts to every rank.

use burn::tensor::DType;

use super::ShardedUpdate;
use crate::collective::{Across, LateGather, Owned};
use crate::error::Error;
use crate::optim::owners::Owners;
use crate::optim::task::Stepped;
use crate::report::Content;
use crate::runtime::Executor;
use crate::tensor::{AnyTensor, Flat, Tensors, cast};
use crate::weights::Updated;

/// An update that only has to be put in place.
#[derive(Default)]
pub(crate) struct NewWeights<'a> {
    pub(crate) parts: Vec<Stepped<'a>>,
    /// In the compute type, on every rank. In a group, only CUDA cards have them besides the home.
    pub(crate) everywhere: Vec<Updated>,
    /// If that is another type, in their own too, at home.
    pub(crate) masters: Vec<Updated>,
    /// In place of both, if they are to arrive during the next call.
    pub(crate) late: Option<LateGather>,
}

impl<'a> ShardedUpdate<'_, 'a> {
    /// Takes the new values to every rank, unless a process has none since its gradients are not finite.
    pub(super) fn spread(
        &self,
        parts: Option<Vec<Stepped<'a>>>,
    ) -> Result<Option<NewWeights<'a>>, Error> {
        let Some(across) = &self.across else {
            return parts.map(|parts| self.spread_here(parts)).transpose();
        };
        let spans = parts
            .as_ref()
            .map(|parts| self.spans(across, parts))
            .transpose()?;
        let Some((all, parts)) = across.all_gather(spans, Content::Weights)?.zip(parts) else {
            return Ok(None);
        };
        let (indices, values): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        let copies = match self.is_on_cards() {
            true => {
                let owned = |(value, &index): (Flat, &usize)| {
                    (Owned::new(value, across.ports[index]), None)
                };
                self.owners.collective().copy_on_cards(
                    values.into_iter().zip(&indices).map(owned).collect(),
                    Content::Weights,
                )?
            }
            // The next call takes them from the home to the other ranks.
            false => Vec::from_iter(values.into_iter().map(|value| vec![value.into()])),
        };
        let masters = indices
            .into_iter()
            .zip(copies)
            .map(|(index, copies)| Updated { index, copies });
        Ok(Some(self.cast_where_they_are(masters.collect(), parts)))
    }

    /// The new weights, from `masters` that have travelled in their own type.
    pub(super) fn cast_where_they_are(
        &self,
        masters: Vec<Updated>,
        parts: Vec<Stepped<'a>>,
    ) -> NewWeights<'a> {
        let copies = |ranks: usize, dtype: Option<DType>| {
            let updated = |&Updated { index, ref copies }| {
                let cast = |copy: &AnyTensor| self.cast(index, &copy.clone().into_flat(), dtype);
                Updated {
                    index,
                    copies: copies.iter().take(ranks).map(cast).collect(),
                }
            };
            Vec::from_iter(masters.iter().map(updated))
        };
        NewWeights {
            everywhere: copies(usize::MAX, self.compute_dtype),
            masters: self
                .compute_dtype
                .map(|_| copies(1, None))
                .unwrap_or_default(),
            parts,
            late: None,
        }
    }

    /// The new value of each span that these parts make up, at its port.
    pub(super) fn spans(
        &self,
        across: &Across<'_>,
        parts: &[Stepped<'a>],
    ) -> Result<Vec<(usize, Flat)>, Error> {
        let spans = self
            .owners_of(parts)
            .gather_to(&across.ports, self.new_values(parts, None))?;
        let only = |mut span: Updated| (span.index, span.copies.remove(0).into_flat());
        Ok(spans.into_iter().map(only).collect())
    }

    pub(super) fn owners_of(&self, parts: &[Stepped<'a>]) -> Owners<'a> {
        Owners {
            parts: parts.iter().map(|stepped| stepped.part).collect(),
            ..self.owners
        }
    }

    pub(super) fn new_values(&self, parts: &[Stepped<'_>], dtype: Option<DType>) -> Vec<AnyTensor> {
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
        // An all-reduce takes the masters to every card as cheaply as to the home.
        if self.is_on_cards() {
            return Ok(
                self.cast_where_they_are(owners.all_gather(self.new_values(&parts, None))?, parts)
            );
        }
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
    pub(super) fn append(&mut self, other: Self) {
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
