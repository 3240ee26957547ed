//! Waiting for the work that devices have been given.
//!
//! A GPU or a worker only queues what it is told, each thread's work in a *stream* of its own. Two
//! things follow, and this file takes care of both:
//!
//! - A failed allocation or launch shows only when a tensor that depends on it is read. Unchecked,
//!   such a tensor would reach the weights, or leave a peer waiting for its transfer.
//! - CubeCL makes a reader wait for the stream that *allocated* a buffer, and not for the one that
//!   last wrote it. So one thread can read what another's stream has yet to write.

use burn::tensor::StreamId;

use super::Transport;
use crate::compat::Kind;
use crate::device::{Endpoint, distinct};
use crate::error::Error;
use crate::util::tensor::{AnyTensor, Flat, Tensors};

impl Transport {
    /// Runs `work`, whose result is tensors on the device `on`, and waits until they have been computed.
    pub(crate) fn compute<T: Tensors>(
        &self,
        on: &Endpoint,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let result = work()?;
        if on.kind.has_streams() {
            self.confirm(result.tensors().into_iter().map(|tensor| (on, tensor)))?;
        }
        Ok(result)
    }

    /// Waits until `tensors` are computed, and reports any failure, by reading the first element of each. There is one
    /// read per device, and the reads overlap.
    pub(super) fn confirm<'a>(
        &self,
        tensors: impl IntoIterator<Item = (&'a Endpoint, AnyTensor)>,
    ) -> Result<(), Error> {
        // The elements of one device are summed and not concatenated, because `cat` can hide a failed tensor.
        let mut groups: Vec<(&Endpoint, Flat)> = Vec::new();
        for (endpoint, tensor) in tensors.into_iter().filter(|(on, _)| on.kind.has_streams()) {
            let Some(corner) = self.on_device(endpoint, || Ok(tensor.corner()))? else {
                continue;
            };
            match groups.iter_mut().find(|(known, _)| *known == endpoint) {
                Some((_, sum)) => *sum = self.on_device(endpoint, || Ok(sum.clone() + corner))?,
                None => groups.push((endpoint, corner)),
            }
        }
        let read = |(endpoint, sum): (_, Flat)| self.start_read(sum.into(), endpoint);
        let reads: Vec<_> = groups.into_iter().map(read).collect::<Result<_, _>>()?;
        reads.into_iter().try_for_each(|read| read.wait().map(drop))
    }

    /// Lets any thread use the work that the current stream has queued `on` these devices. On wgpu all streams feed one
    /// queue, so it is enough to submit the work. Where streams are real, as on CUDA, it must be waited for.
    pub(crate) fn publish<'a>(
        &self,
        on: impl IntoIterator<Item = &'a Endpoint>,
    ) -> Result<(), Error> {
        let with_streams = distinct(on).into_iter().filter(|on| on.kind.has_streams());
        let (wgpu, others): (Vec<_>, Vec<_>) = with_streams.partition(|on| on.kind == Kind::Wgpu);
        for endpoint in wgpu {
            self.flush(endpoint)?;
        }
        self.sync(others)
    }

    /// Lets the current stream use the work that another thread has queued in `stream`.
    pub(crate) fn follow<'a>(
        &self,
        stream: StreamId,
        on: impl IntoIterator<Item = &'a Endpoint>,
    ) -> Result<(), Error> {
        match stream == StreamId::current() {
            true => Ok(()),
            false => stream.executes(|| self.publish(on)),
        }
    }
}
