//! Passing tensors between two sessions of one device.
//!
//! That copies nothing, but each one wakes a thread of burn's for both sessions, which then spins for a
//! while. So small tensors are joined, and passed as one.

use crate::devices::Endpoint;
use crate::error::Error;
use crate::tensor::AnyTensor;
use crate::transport::Transport;

/// To join a larger tensor to others would cost more than it saves.
const LARGEST_JOINED: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Parcel {
    /// What is passed.
    pub(super) tensors: Vec<AnyTensor>,
    /// For each tensor that was given, its length if it is in the last of those.
    joined: Vec<Option<usize>>,
}

impl Parcel {
    pub(super) fn new(given: Vec<AnyTensor>) -> Self {
        let is_small =
            |it: &AnyTensor| it.dtype().is_float() && (1..=LARGEST_JOINED).contains(&it.bytes());
        let dtype = given.iter().find(|it| is_small(it)).map(AnyTensor::dtype);
        let joins = |it: &AnyTensor| is_small(it) && Some(it.dtype()) == dtype;
        let joined = given.iter().map(|it| joins(it).then(|| it.len())).collect();
        let (mut small, mut tensors): (Vec<_>, Vec<_>) = given.into_iter().partition(joins);
        match small.len() {
            0 | 1 => tensors.append(&mut small),
            _ => tensors.push(AnyTensor::cat(small)),
        }
        Self { tensors, joined }
    }

    /// The given tensors on the second of `ends`. They may have been flattened.
    pub(super) fn pass(
        self,
        transport: &Transport,
        ends: [&Endpoint; 2],
    ) -> Result<Vec<AnyTensor>, Error> {
        let passed = self.tensors.into_iter().map(|it| transport.copy(it, ends));
        let passed: Vec<_> = passed.collect::<Result<_, _>>()?;
        let (mut alone, mut end) = (passed.iter().cloned(), 0);
        let unpack = |len: Option<usize>| {
            let Some(len) = len else { return alone.next() };
            end += len;
            Some(passed.last()?.clone().slice(end - len..end))
        };
        Ok(self.joined.into_iter().filter_map(unpack).collect())
    }
}
