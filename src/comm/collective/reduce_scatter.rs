//! The reduce-scatter, which adds up gradients over the devices of one process.
//!
//! Each device adds its own term to a chunk as the chunk passes through, so the schedule fixes the order of the
//! additions, which is the same in every run. A device's tensors are dropped as they are packed, so it holds one copy
//! of its gradients and a few chunks.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use burn::tensor::DType;

use super::chunks::{Chunk, ItemSpec, plan_chunks};
use super::copy::owners;
use super::partial::{Addends, DeviceSums, Partial};
use super::schedule::{Move, Schedule};
use super::unpack::{Unpacker, pack};
use super::{Buffers, Collective};
use crate::device::report::Content;
use crate::device::{Endpoint, HOME};
use crate::error::Error;
use crate::params::Values;
use crate::util::tensor::{AnyTensor, Flat, wide};

/// A slice of the gradient of the parameter at index `entry`, which the devices add up.
pub(super) struct Summand {
    pub(super) entry: usize,
    pub(super) range: Range<usize>,
    /// The type in which the elements travel between devices.
    pub(super) dtype: DType,
    /// The index of the device that receives the total.
    pub(super) owner: usize,
}

impl Collective<'_> {
    /// Reduces each gradient slice in `summands` from the replicas' `sums` onto the device that is to receive it, and
    /// returns each slice's addends there. At least one replica must have a gradient for each slice.
    pub(super) fn reduce_scatter(
        &self,
        sums: DeviceSums,
        summands: &[Summand],
    ) -> Result<Vec<Addends>, Error> {
        let mut involved = BTreeSet::from_iter(summands.iter().map(|summand| summand.owner));
        let mut by_device = vec![vec![Addends::default(); summands.len()]; self.devices.len()];
        let mut weights = vec![0.0; summands.len()];
        for (device, sums) in sums {
            involved.insert(device);
            for (at, summand) in summands.iter().enumerate() {
                let sum = sums.0.get(&summand.entry).cloned();
                let term = sum.map(|sum| sum.slice(summand.range.clone()));
                weights[at] += term.as_ref().map_or(0.0, |term| term.weight);
                by_device[device][at].terms.extend(term);
            }
        }
        if involved.len() <= 1 {
            return Ok(by_device.swap_remove(involved.pop_first().unwrap_or(HOME)));
        }
        let add = |own: Vec<Addends>| own.into_iter().map(Addends::sum).collect();
        let terms = by_device.into_iter().map(add).collect();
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

    /// Returns the total of each gradient slice in `summands`, on the device that is to receive it and widened if it is
    /// in half precision. `terms[device][summand]` is that device's contribution. An empty slice has no total.
    fn reduce_on_schedule(
        &self,
        terms: Vec<Vec<Option<Partial>>>,
        summands: &[Summand],
    ) -> Result<Values, Error> {
        let item = |summand: &Summand| ItemSpec {
            len: summand.range.len(),
            dtype: summand.dtype,
            owner: summand.owner,
            is_packable: true,
        };
        let items = Vec::from_iter(summands.iter().map(item));
        let (route, sizes) = self.choose(&items)?;
        let chunks = plan_chunks(&items, sizes);

        let own = |(parts, endpoint)| DeviceTerms {
            endpoint,
            parts,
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
        let flat = |total: Option<AnyTensor>| total.map(AnyTensor::into_flat);
        Ok(unpacker.tensors.into_iter().map(flat).collect())
    }
}

/// One device's own gradients and the partial sums that it has received, during a reduce-scatter.
struct DeviceTerms<'a> {
    endpoint: &'a Endpoint,
    /// The device's own contribution to each gradient slice, dropped once all its elements have been packed into
    /// chunks.
    parts: Vec<Option<Partial>>,
    /// How many elements of each gradient slice are still to be packed into chunks.
    unpacked: Vec<usize>,
    /// The partial sum of each chunk that has reached the device, including the device's own gradients.
    sums: HashMap<usize, Partial>,
}

impl DeviceTerms<'_> {
    /// Packs the device's own gradients for `chunk` into one tensor, with zeros for those that it lacks. Returns `None`
    /// if it lacks them all.
    fn pack(&mut self, chunk: &Chunk, items: &[ItemSpec]) -> Option<Partial> {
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
                Some(part) => part.slice(range).divide(weight, dtype),
                None => Flat::zeros([range.len()], (&self.endpoint.device, dtype)),
            })
        });
        Some(Partial::new(pack(parts.collect()).into_flat(), weight))
    }
}

struct Adder<'a> {
    items: &'a [ItemSpec],
    chunks: &'a [Chunk],
    devices: Vec<DeviceTerms<'a>>,
    /// The pending scale factor and the total weight of each weighted sum whose tensor is being transferred, by chunk
    /// and sending device.
    in_flight: HashMap<(usize, usize), Partial<()>>,
}

impl Adder<'_> {
    /// Removes and returns the partial sum of `chunk` on `device`: the device's own gradients plus any that have
    /// arrived.
    fn sum_at(&mut self, chunk: usize, device: usize) -> Option<Partial> {
        let terms = &mut self.devices[device];
        // A chunk never returns to a device that has sent it on, so the device's own gradients are packed only once.
        let so_far = terms.sums.remove(&chunk);
        so_far.or_else(|| terms.pack(&self.chunks[chunk], self.items))
    }
}

impl Buffers for Adder<'_> {
    fn send(&mut self, chunk: usize, from: usize, _: bool) -> Option<AnyTensor> {
        let dtype = self.items[self.chunks[chunk].segments[0].item].dtype;
        let sum = self.sum_at(chunk, from)?.narrow(dtype);
        self.in_flight.insert((chunk, from), sum.with(()));
        Some(sum.tensor.into())
    }

    fn receive(&mut self, Move { chunk, from, to }: Move, data: AnyTensor, _: bool) {
        let sent = self.in_flight.remove(&(chunk, from));
        let mut sum = sent.expect("what arrives was sent").with(data.into_flat());
        if let Some(own) = self.sum_at(chunk, to) {
            sum = sum.add(own);
        }
        self.devices[to].sums.insert(chunk, sum);
    }
}
