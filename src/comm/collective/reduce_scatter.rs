//! The collective that adds.
//!
//! Each rank adds its own part to a chunk as that passes through, so the order of the terms is that
//! of the schedule, and the same in every run. A rank's tensors are dropped as they are packed, so it
//! holds one copy of its gradients and a few chunks.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use burn::tensor::DType;

use super::chunks::{Chunk, Item, plan_chunks};
use super::copy::owners;
use super::partial::{Addends, Partial, RankedSums};
use super::schedule::{Move, Schedule};
use super::unpack::{Unpacker, pack};
use super::{Buffers, Collective};
use crate::device::report::Content;
use crate::device::{Endpoint, HOME};
use crate::error::Error;
use crate::params::Values;
use crate::util::tensor::{AnyTensor, Flat, wide};

/// Some elements of one entry, which the devices add up.
pub(super) struct Summand {
    pub(super) entry: usize,
    pub(super) range: Range<usize>,
    /// The type that it travels in.
    pub(super) dtype: DType,
    /// The rank that gets its total.
    pub(super) owner: usize,
}

impl Collective<'_> {
    /// Brings the terms of each summand to its owner. Some replica has a term of each.
    pub(super) fn reduce_scatter(
        &self,
        sums: RankedSums,
        summands: &[Summand],
    ) -> Result<Vec<Addends>, Error> {
        let mut involved = BTreeSet::from_iter(summands.iter().map(|summand| summand.owner));
        let mut by_rank = vec![vec![Addends::default(); summands.len()]; self.devices.len()];
        let mut weights = vec![0.0; summands.len()];
        for (rank, sums) in sums {
            involved.insert(rank);
            for (at, summand) in summands.iter().enumerate() {
                let term = sums.slice(summand.entry, summand.range.clone());
                weights[at] += term.as_ref().map_or(0.0, |term| term.weight);
                by_rank[rank][at].terms.extend(term);
            }
        }
        if involved.len() <= 1 {
            return Ok(by_rank.swap_remove(involved.pop_first().unwrap_or(HOME)));
        }
        let add = |own: Vec<Addends>| own.into_iter().map(Addends::sum).collect();
        let terms = by_rank.into_iter().map(add).collect();
        let totals = self.reduce_on_schedule(terms, summands)?;
        let addends = |(total, weight): (Option<Flat>, f64)| {
            Addends::new(total.map(|tensor| Partial {
                tensor,
                scale: 1.0,
                weight,
            }))
        };
        Ok(totals.into_iter().zip(weights).map(addends).collect())
    }

    /// The total of each summand, on its owner and in a type that can hold sums. `terms` has each rank's term of each.
    fn reduce_on_schedule(
        &self,
        terms: Vec<Vec<Option<Partial>>>,
        summands: &[Summand],
    ) -> Result<Values, Error> {
        let item = |index: usize| {
            let Summand { dtype, owner, .. } = summands[index];
            let len = summands[index].range.len();
            let item = Item {
                len,
                dtype,
                owner,
                is_packable: true,
            };
            (len > 0).then_some((index, item))
        };
        let (indices, items): (Vec<_>, Vec<_>) = (0..summands.len()).filter_map(item).unzip();
        let (route, sizes) = self.choose(&items)?;
        let chunks = plan_chunks(&items, sizes);

        let own = |(mut own, endpoint): (Vec<Option<Partial>>, _)| Terms {
            endpoint,
            parts: indices.iter().map(|&index| own[index].take()).collect(),
            unpacked: items.iter().map(|item| item.len).collect(),
            sums: HashMap::new(),
        };
        let mut adder = Adder {
            items: &items,
            chunks: &chunks,
            devices: terms.into_iter().zip(self.devices).map(own).collect(),
            in_flight: HashMap::new(),
        };
        let schedule = Schedule::reduce_scatter(&owners(&chunks), self.devices.len(), route);
        self.run(&schedule, Content::Gradients, &mut adder)?;

        let mut unpacker = Unpacker::new(&items);
        for (index, chunk) in chunks.iter().enumerate() {
            if let Some(total) = adder.sum_at(index, chunk.owner) {
                let total = total.divide(1.0, wide(items[chunk.segments[0].item].dtype));
                unpacker.add(chunk, total.into(), |_| false);
            }
        }
        let mut totals = vec![None; summands.len()];
        for (index, total) in indices.into_iter().zip(unpacker.tensors) {
            totals[index] = total.map(AnyTensor::into_flat);
        }
        Ok(totals)
    }
}

/// One rank's part in the sums.
struct Terms<'a> {
    endpoint: &'a Endpoint,
    /// Its own term of each item, until all of that has been packed.
    parts: Vec<Option<Partial>>,
    /// The elements of each item that are still to be packed.
    unpacked: Vec<usize>,
    /// The sum so far of each chunk that has reached it, with its own terms in it.
    sums: HashMap<usize, Partial>,
}

impl Terms<'_> {
    /// The rank's own terms of `chunk`, with zeros for those that it lacks.
    fn pack(&mut self, chunk: &Chunk, items: &[Item]) -> Option<Partial> {
        let present = chunk.segments.iter().flat_map(|s| &self.parts[s.item]);
        let weight = present.map(|part| part.weight).reduce(f64::max)?;
        let parts = chunk.segments.iter().map(|segment| {
            let (item, range) = (segment.item, segment.range.clone());
            let dtype = wide(items[item].dtype);
            self.unpacked[item] -= range.len();
            let part = match self.unpacked[item] {
                0 => self.parts[item].take(),
                _ => self.parts[item].clone(),
            };
            AnyTensor::Float(match part {
                Some(part) => part
                    .map(|all| AnyTensor::from(all).slice(range).into_flat())
                    .divide(weight, dtype),
                None => Flat::zeros([range.len()], (&self.endpoint.device, dtype)),
            })
        });
        Some(Partial::new(pack(parts.collect()).into_flat(), weight))
    }
}

struct Adder<'a> {
    items: &'a [Item],
    chunks: &'a [Chunk],
    devices: Vec<Terms<'a>>,
    /// The scale and the weight of each sum whose tensor is in a transfer, by chunk and sending rank.
    in_flight: HashMap<(usize, usize), (f64, f64)>,
}

impl Adder<'_> {
    /// Takes all that `rank` has of the chunk: its own terms, and those that have arrived.
    fn sum_at(&mut self, chunk: usize, rank: usize) -> Option<Partial> {
        let terms = &mut self.devices[rank];
        // Nothing of a chunk reaches a rank after that has sent it on, so its terms are packed once.
        let so_far = terms.sums.remove(&chunk);
        so_far.or_else(|| terms.pack(&self.chunks[chunk], self.items))
    }
}

impl Buffers for Adder<'_> {
    fn send(&mut self, chunk: usize, from: usize, _: bool) -> Option<AnyTensor> {
        let dtype = self.items[self.chunks[chunk].segments[0].item].dtype;
        let sum = self.sum_at(chunk, from)?.narrow(dtype);
        (self.in_flight).insert((chunk, from), (sum.scale, sum.weight));
        Some(sum.tensor.into())
    }

    fn receive(&mut self, Move { chunk, from, to }: Move, data: AnyTensor, _: bool) {
        let factors = self.in_flight.remove(&(chunk, from));
        let (scale, weight) = factors.expect("what arrives was sent");
        let mut sum = Partial {
            tensor: data.into_flat(),
            scale,
            weight,
        };
        if let Some(own) = self.sum_at(chunk, to) {
            sum = sum.add(own);
        }
        self.devices[to].sums.insert(chunk, sum);
    }
}
