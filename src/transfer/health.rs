//! Waiting for devices, and finding the one that failed.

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

impl Wire {
    /// Reads `tensor` to the host. A server is given no longer than the timeout to answer.
    pub(crate) fn read<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
    ) -> Result<TensorData, Error> {
        let device = tensor.device();
        on_device(&device, || {
            let data = match Class::of(&device) {
                Class::Remote => deadline::wait(tensor.into_data_async(), self.timeout)
                    .ok_or_else(|| format!("it did not answer within {:?}", self.timeout))?,
                _ => tensor.try_into_data(),
            };
            data.map_err(|error| error.to_string())
        })
    }

    /// Reads a tensor of one element.
    pub(crate) fn read_number(&self, tensor: Flat) -> Result<f64, Error> {
        Ok(self.read(tensor)?.iter::<f64>().sum())
    }

    /// Checks that `device` still answers, and has finished what this thread queued on a server.
    pub(crate) fn probe(&self, device: &Device) -> Result<(), Error> {
        let plain = device.clone().without_autodiff();
        let zero = on_device(device, || Ok(Flat::zeros([1], &plain)))?;
        self.read(zero).map(drop)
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
