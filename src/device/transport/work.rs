//! Waiting for the work that devices have been given.
//!
//! A GPU or a worker only queues what it is told, each thread's work in a *stream* of its own. Two
//! things follow, and this file takes care of both:
//!
//! - A failed allocation or launch shows only when a tensor that depends on it is read. Unchecked,
//!   such a tensor would reach the weights, or leave a peer waiting for its transfer.
//! - CubeCL makes a reader wait for the stream that *allocated* a buffer, and not for the one that
//!   last wrote it. So one thread can read what another's stream has yet to write.

use std::ops::Add;

use burn::tensor::StreamId;

use super::Transport;
use crate::compat::Kind;
use crate::device::{Endpoint, distinct};
use crate::error::Error;
use crate::util::tensor::{AnyTensor, Tensors};

impl Transport {
    /// Runs `work`, whose result is tensors on the device `on`, and waits until they have been computed. One small
    /// read does that, and reports any failure.
    pub(crate) fn compute<T: Tensors>(
        &self,
        on: &Endpoint,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let result = work()?;
        if on.kind.has_streams()
            && let Some(sum) = self.on_device(on, || Ok(sum_of_corners(result.tensors())))?
        {
            self.start_read(sum, on)?.wait()?;
        }
        Ok(result)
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

    /// Makes the results of the work that another thread has queued in `stream`, on the devices `on`, safe to use in
    /// the current thread's stream.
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

/// Returns one element that depends on all `tensors`, so that reading it waits for them and reveals any failure.
/// Returns `None` if they are all empty. Their first elements are summed, since `cat` can hide a failed tensor.
pub(super) fn sum_of_corners(tensors: impl IntoIterator<Item = AnyTensor>) -> Option<AnyTensor> {
    // All corners are cut before the first addition, since burn may not fuse additions that alternate with cuts.
    let corners = Vec::from_iter(tensors.into_iter().filter_map(AnyTensor::corner));
    corners.into_iter().reduce(Add::add).map(Into::into)
}
