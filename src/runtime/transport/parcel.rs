//! Passing tensors between two sessions of one device.
//!
//! That copies nothing, but each one wakes a thread of burn's for both sessions, which then spins for a
//! while. So small tensors are joined, and passed as one.

use super::{Endpoint, Transport};
use crate::error::Error;
use crate::params::AnyTensor;

/// To join a larger tensor to others would cost more than it saves.
const LARGEST_JOINED: usize = 1 << 20;

pub(super) struct Parcel {
    /// The tensors that go by themselves. For each of the others, its length.
    items: Vec<Result<AnyTensor, usize>>,
    joined: Option<AnyTensor>,
}

impl Parcel {
    pub(super) fn new(tensors: Vec<AnyTensor>) -> Self {
        let is_small = |tensor: &AnyTensor| {
            tensor.dtype().is_float() && (1..=LARGEST_JOINED).contains(&tensor.bytes())
        };
        let dtype = tensors
            .iter()
            .find(|tensor| is_small(tensor))
            .map(AnyTensor::dtype);
        let is_joined = |tensor: &AnyTensor| is_small(tensor) && Some(tensor.dtype()) == dtype;
        let (mut parts, is_worth_it) = (
            Vec::new(),
            tensors.iter().filter(|t| is_joined(t)).count() > 1,
        );
        let item = |tensor: AnyTensor| match is_worth_it && is_joined(&tensor) {
            true => Err(parts.push_mut(tensor.flatten()).len()),
            false => Ok(tensor),
        };
        let items = tensors.into_iter().map(item).collect();
        let joined = is_worth_it.then(|| AnyTensor::cat(parts));
        Self { items, joined }
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &AnyTensor> {
        self.items.iter().flatten().chain(&self.joined)
    }

    /// The tensors on `target`. They may have been flattened.
    pub(super) fn pass(
        self,
        transport: &Transport,
        [source, target]: [&Endpoint; 2],
    ) -> Result<Vec<AnyTensor>, Error> {
        let pass = |tensor| transport.copy(tensor, source, target);
        let (joined, mut end) = (self.joined.map(pass).transpose()?, 0);
        let unpack = |item| match (item, &joined) {
            (Ok(tensor), _) => pass(tensor),
            (Err(len), joined) => {
                end += len;
                Ok(joined.clone().expect("it was joined").slice(end - len..end))
            }
        };
        self.items.into_iter().map(unpack).collect()
    }
}

impl Transport {
    /// Takes plain `tensors` from one session of a device to another, which may be the same. They may
    /// arrive flattened.
    pub(crate) fn pass(
        &self,
        tensors: Vec<AnyTensor>,
        source: &Endpoint,
        target: &Endpoint,
    ) -> Result<Vec<AnyTensor>, Error> {
        match source == target {
            true => Ok(tensors),
            false => Parcel::new(tensors).pass(self, [source, target]),
        }
    }

    /// As `pass`, for tensors that are on different ranks. Each comes with its own.
    pub(crate) fn pass_each(
        &self,
        tensors: Vec<(usize, &mut AnyTensor)>,
        [sources, targets]: [&[Endpoint]; 2],
    ) -> Result<(), Error> {
        let mut by_rank = Vec::from_iter(sources.iter().map(|_| Vec::new()));
        tensors
            .into_iter()
            .for_each(|(rank, tensor)| by_rank[rank].push(tensor));
        for (own, (source, target)) in by_rank.into_iter().zip(sources.iter().zip(targets)) {
            let passed = self.pass(
                own.iter().map(|tensor| (*tensor).clone()).collect(),
                source,
                target,
            )?;
            own.into_iter()
                .zip(passed)
                .for_each(|(old, new)| *old = new);
        }
        Ok(())
    }
}
