//! The communicator among the devices of one process.

use std::collections::BTreeSet;
use std::sync::Arc;

use burn::tensor::DType;

use super::Collective;
use super::communicator::{Communicator, Handle, NewWeights, Share, Updated};
use super::copy::{Owned, Way};
use super::partial::{Addends, DeviceSums};
use super::partition::{Part, Partition};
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
    ) -> Result<Handle<'_, Vec<Share<Addends>>>, Error> {
        let used = BTreeSet::from_iter(bucket.iter().flat_map(|(_, sums)| sums.entries()));
        let parts = Vec::from_iter(used.into_iter().flat_map(|entry| self.own_parts(entry)));
        let summands = Vec::from_iter(parts.iter().map(|part| Summand {
            entry: part.entry,
            range: part.range.clone(),
            dtype: dtype.unwrap_or(self.entries[part.entry].dtype),
            owner: self.device_of(part),
        }));
        let terms = self.collective.reduce_scatter(bucket, &summands)?;
        Ok(Box::new(|| Ok(Share::zip(parts, terms))))
    }

    fn all_gather(
        &self,
        buckets: Vec<Vec<Share<Flat>>>,
        dtype: Option<DType>,
    ) -> Result<NewWeights, Error> {
        let (shares, entries) = (buckets.concat(), self.entries);
        let all_gather = |dtype| {
            let owned = shares.iter().map(|Share { part, value }| {
                let value = cast(value.clone(), entries[part.entry].type_under(dtype));
                Owned::new(value, self.device_of(part))
            });
            let copies = self
                .collective
                .all_gather(owned.collect(), Content::Weights);
            copies.map(|copies| join(&shares, copies))
        };
        if dtype.is_none() {
            return Ok(NewWeights::from_masters(all_gather(None)?, entries, dtype));
        }
        Ok(NewWeights {
            computed: all_gather(dtype)?,
            masters: self.gather(shares, Content::Weights)?()?,
            ..NewWeights::default()
        })
    }

    fn gather(
        &self,
        shares: Vec<Share<Flat>>,
        content: Content,
    ) -> Result<Handle<'_, Vec<Updated>>, Error> {
        let owned =
            |share: &Share<Flat>| Owned::new(share.value.clone(), self.device_of(&share.part));
        let owned = shares.iter().map(owned).collect();
        let at_home = self.collective.deliver(owned, Way::FromOwners, content)?;
        let copies = at_home.into_iter().map(|value| vec![value]).collect();
        Ok(Box::new(move || Ok(join(&shares, copies))))
    }
}

impl Local<'_> {
    /// Cuts `values`, which are whole on the model's own device, and sends each slice to the device of this process
    /// that updates that slice of the parameter.
    pub(crate) fn scatter(
        &self,
        values: Values,
        content: Content,
    ) -> Result<Vec<Share<Flat>>, Error> {
        let (mut parts, mut owned) = (Vec::new(), Vec::new());
        for (entry, value) in values.into_iter().enumerate() {
            let Some(whole) = value else { continue };
            for part in self.own_parts(entry) {
                let value = AnyTensor::from(whole.clone()).slice(part.range.clone());
                owned.push(Owned::new(value, self.device_of(part)));
                parts.push(part);
            }
        }
        let arrived = self.collective.deliver(owned, Way::ToOwners, content)?;
        let arrived = arrived.into_iter().map(AnyTensor::into_flat);
        Ok(Share::zip(parts, arrived))
    }

    pub(super) fn own_parts(&self, entry: usize) -> &[Part] {
        self.partition.parts_in(entry, self.process)
    }

    /// Returns the index of the device that updates the parameter slice `part`, which must belong to this process.
    pub(super) fn device_of(&self, part: &Part) -> usize {
        self.owner_devices[part.owner]
    }
}

/// Concatenates the slices of each parameter, on each device. `copies[i][device]` is that device's copy of the slice
/// `shares[i]`.
fn join(shares: &[Share<Flat>], copies: Vec<Vec<AnyTensor>>) -> Vec<Updated> {
    let mut copies = copies.into_iter();
    let join = |shares: &[Share<Flat>]| {
        let parts = Vec::from_iter(copies.by_ref().take(shares.len()));
        let on_device = |device: usize| {
            let parts = parts.iter().map(|all| all[device].clone().into_flat());
            cat(parts.collect()).into()
        };
        Updated {
            index: shares[0].part.entry,
            copies: (0..parts[0].len()).map(on_device).collect(),
        }
    };
    shares
        .chunk_by(|a, b| a.part.entry == b.part.entry)
        .map(join)
        .collect()
}
