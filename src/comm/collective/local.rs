//! The communicator among the devices of one process.

use std::collections::BTreeSet;
use std::iter::zip;
use std::sync::Arc;

use burn::tensor::DType;

use super::Collective;
use super::communicator::{Communicator, Handle, NewWeights, Sliced, Updated};
use super::copy::{Owned, Way};
use super::partial::{Addends, DeviceSums};
use super::partition::{Partition, Slice};
use super::reduce_scatter::Summand;
use crate::compat::cat;
use crate::device::report::Content;
use crate::error::Error;
use crate::params::{Entry, Values};
use crate::util::tensor::{AnyTensor, Flat, cast};

#[derive(Clone)]
pub(crate) struct Local<'a> {
    pub(crate) collective: Collective<'a>,
    pub(crate) entries: &'a [Entry],
    pub(crate) partition: Arc<Partition>,
    /// This process's rank among the processes that divide the parameters.
    pub(crate) process: usize,
    /// The device index of each of this process's owners (the devices or CPU replicas that update parameters).
    pub(crate) owner_devices: Vec<usize>,
}

impl Communicator for Local<'_> {
    fn reduce_scatter(
        &self,
        bucket: DeviceSums,
        dtype: Option<DType>,
    ) -> Result<Handle<'_, Vec<Sliced<Addends>>>, Error> {
        let used = BTreeSet::from_iter(bucket.iter().flat_map(|(_, sums)| sums.entries()));
        let slices = Vec::from_iter(used.into_iter().flat_map(|entry| self.own_slices(entry)));
        let summands = Vec::from_iter(slices.iter().map(|slice| Summand {
            entry: slice.entry,
            range: slice.range.clone(),
            dtype: dtype.unwrap_or(self.entries[slice.entry].dtype),
            owner: self.device_of(slice),
        }));
        let terms = self.collective.reduce_scatter(bucket, &summands)?;
        let totals = zip(slices, terms).map(|(slice, terms)| Sliced::new(slice, terms));
        Ok(Box::new(|| Ok(totals.collect())))
    }

    fn all_gather(
        &self,
        buckets: Vec<Vec<Sliced<Flat>>>,
        dtype: Option<DType>,
    ) -> Result<NewWeights, Error> {
        let (slices, entries) = (buckets.concat(), self.entries);
        let all_gather = |dtype| {
            let owned = slices.iter().map(|Sliced { slice, value }| {
                let value = cast(value.clone(), entries[slice.entry].type_under(dtype));
                Owned::new(value, self.device_of(slice))
            });
            let copies = self
                .collective
                .all_gather(owned.collect(), Content::Weights);
            copies.map(|copies| join(&slices, copies))
        };
        if dtype.is_none() {
            return Ok(NewWeights::from_masters(all_gather(None)?, entries, dtype));
        }
        Ok(NewWeights {
            computed: all_gather(dtype)?,
            masters: self.gather(slices, Content::Weights)?()?,
            ..NewWeights::default()
        })
    }

    fn gather(
        &self,
        slices: Vec<Sliced<Flat>>,
        content: Content,
    ) -> Result<Handle<'_, Vec<Updated>>, Error> {
        let owned =
            |sliced: &Sliced<Flat>| Owned::new(sliced.value.clone(), self.device_of(&sliced.slice));
        let owned = slices.iter().map(owned).collect();
        let at_home = self.collective.deliver(owned, Way::FromOwners, content)?;
        let copies = at_home.into_iter().map(|value| vec![value]).collect();
        Ok(Box::new(move || Ok(join(&slices, copies))))
    }
}

impl Local<'_> {
    /// Cuts `values`, which are whole on the model's own device, and sends each slice to the device of this process
    /// that updates that slice of the parameter.
    pub(crate) fn scatter(
        &self,
        values: Values,
        content: Content,
    ) -> Result<Vec<Sliced<Flat>>, Error> {
        let (mut slices, mut owned) = (Vec::new(), Vec::new());
        for (entry, value) in values.into_iter().enumerate() {
            let Some(whole) = value else { continue };
            for slice in self.own_slices(entry) {
                let value = AnyTensor::from(whole.clone()).slice(slice.range.clone());
                owned.push(Owned::new(value, self.device_of(slice)));
                slices.push(slice);
            }
        }
        let arrived = self.collective.deliver(owned, Way::ToOwners, content)?;
        let label = |(slice, value): (_, AnyTensor)| Sliced::new(slice, value.into_flat());
        Ok(zip(slices, arrived).map(label).collect())
    }

    pub(super) fn own_slices(&self, entry: usize) -> &[Slice] {
        self.partition.slices_in(entry, self.process)
    }

    /// Returns the index of the device that updates `slice`, which must belong to this process.
    pub(super) fn device_of(&self, slice: &Slice) -> usize {
        self.owner_devices[slice.owner]
    }
}

/// Concatenates the slices of each parameter, on each device. `copies[i][device]` is that device's copy of the slice
/// `slices[i]`.
fn join(slices: &[Sliced<Flat>], copies: Vec<Vec<AnyTensor>>) -> Vec<Updated> {
    let mut copies = copies.into_iter();
    let join = |slices: &[Sliced<Flat>]| {
        let own = Vec::from_iter(copies.by_ref().take(slices.len()));
        let on_device = |device: usize| {
            let there = own.iter().map(|all| all[device].clone().into_flat());
            cat(there.collect()).into()
        };
        Updated {
            index: slices[0].slice.entry,
            copies: (0..own[0].len()).map(on_device).collect(),
        }
    };
    slices
        .chunk_by(|a, b| a.slice.entry == b.slice.entry)
        .map(join)
        .collect()
}
