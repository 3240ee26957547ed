//! Waiting for devices, and finding the one that failed.

use std::time::Duration;

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor, TensorData};

use super::{Wire, on_device};
use crate::deadline;
use crate::devices::Class;
use crate::error::Error;
use crate::tensor::{Flat, corner};

/// Makes what this thread has queued on `device` visible to other threads.
///
/// Each thread has its own GPU stream. CubeCL makes a reader wait for the stream that *allocated* a
/// buffer, so a kernel that another thread has queued in place on it may not have run yet.
pub(crate) fn flush(device: &Device, class: Class) -> Result<(), Error> {
    match class {
        Class::Gpu => on_device(device, || device.flush().map_err(|error| error.to_string())),
        _ => Ok(()),
    }
}

fn zero(device: &Device) -> Result<Flat, Error> {
    let plain = device.clone().without_autodiff();
    on_device(device, || Ok(Flat::zeros([1], &plain)))
}

/// Reads a tensor from a server, or gives `None` once `patience` has passed.
fn read_within<const D: usize, K: Basic>(
    tensor: Tensor<D, K>,
    patience: Duration,
) -> Result<Option<TensorData>, Error> {
    on_device(&tensor.device(), || {
        let answer = deadline::wait(tensor.into_data_async(), patience);
        answer.transpose().map_err(|error| error.to_string())
    })
}

impl Wire {
    /// Reads `tensor` to the host. A server is given no longer than the timeout to answer.
    pub(crate) fn read<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
    ) -> Result<TensorData, Error> {
        let device = tensor.device();
        match Class::of(&device) {
            Class::Remote => {
                read_within(tensor, self.timeout)?.ok_or_else(|| self.silence(&device))
            }
            _ => on_device(&device, || {
                tensor.try_into_data().map_err(|e| e.to_string())
            }),
        }
    }

    /// Reads a tensor of one element.
    pub(crate) fn read_number(&self, tensor: Flat) -> Result<f64, Error> {
        Ok(self.read(tensor)?.iter::<f64>().sum())
    }

    /// Checks that `device` still answers, and has finished what this thread queued on a server.
    pub(crate) fn probe(&self, device: &Device) -> Result<(), Error> {
        self.read(zero(device)?).map(drop)
    }

    /// Waits until the server `target` has fetched what the server `source` holds out to it.
    ///
    /// burn's WebSocket server misses a request that comes at the very moment when the tensor is
    /// put out, about one in ten thousand, and looks again only when another is put out. So a
    /// target that stays silent is sent one more number.
    pub(super) fn await_arrival(&self, source: &Device, target: &Device) -> Result<(), Error> {
        let (mut left, mut patience) = (self.timeout, Duration::from_secs(1));
        while !left.is_zero() {
            if read_within(zero(target)?, patience.min(left))?.is_some() {
                return Ok(());
            }
            self.probe(source)?;
            let nudge = zero(source)?;
            on_device(target, || Ok(nudge.to_device(target)))?;
            (left, patience) = (left.saturating_sub(patience), patience.saturating_mul(2));
        }
        Err(self.silence(target))
    }

    fn silence(&self, device: &Device) -> Error {
        let message = format!("it did not answer within {:?}", self.timeout);
        Error::on_device(device, message)
    }

    /// Checks that tensors on one device were really computed.
    ///
    /// A GPU reports a failed allocation or launch only when a tensor that depends on it is read.
    /// Unchecked, such a tensor would reach the weights, or leave a peer waiting for its transfer.
    pub(crate) fn confirm<'a>(&self, tensors: impl Iterator<Item = &'a Flat>) -> Result<(), Error> {
        let mut tensors = tensors.peekable();
        let on_cpu = |first: &&Flat| Class::of(&first.device()).is_cpu();
        if tensors.peek().is_none_or(on_cpu) {
            return Ok(());
        }
        let corners = tensors.cloned().filter_map(corner).collect();
        self.read(Tensor::cat(corners, 0)).map(drop)
    }

    /// Ends this thread's work on `device`. A server is always waited for, so that its failure is
    /// put down to it. With `wait` a GPU is too, so that a clock read afterwards means something.
    pub(crate) fn finish(&self, device: &Device, class: Class, wait: bool) -> Result<(), Error> {
        match class {
            Class::Cpu | Class::TorchCpu => Ok(()),
            Class::Remote => self.probe(device),
            Class::Gpu if wait => on_device(device, || device.sync().map_err(|e| e.to_string())),
            Class::Gpu => Ok(()),
        }
    }

    /// Replaces a panic by the failure of a server, if one is gone. A dead server makes burn panic
    /// wherever its tensors are next used, which may be in another replica.
    pub(crate) fn diagnose(&self, error: Error, devices: &[Device]) -> Error {
        if !matches!(error, Error::Panic { .. } | Error::Replica { .. }) {
            return error;
        }
        devices
            .iter()
            .filter(|device| Class::of(device) == Class::Remote)
            .find_map(|device| self.probe(device).err())
            .unwrap_or(error)
    }
}
