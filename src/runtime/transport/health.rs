//! Waiting for devices, and finding the one that failed.

use std::time::Duration;

use burn::tensor::kind::Basic;
use burn::tensor::{Tensor, TensorData};

use super::driver::Pending;
use super::{Endpoint, Transport, distinct};
use crate::compat::Kind;
use crate::error::{Error, catch, is_out_of_memory};
use crate::params::{AnyTensor, Flat};

/// A read that has begun.
pub(crate) struct Read<'a> {
    pub(super) source: &'a Endpoint,
    pending: Pending,
}

impl Read<'_> {
    /// The data, or `None` once `patience` has passed.
    pub(crate) fn wait_for(&mut self, patience: Duration) -> Result<Option<TensorData>, Error> {
        on_device(self.source, || (self.pending)(patience))
    }
}

/// Runs `work`, which talks to `endpoint` alone, and blames that device for any failure.
fn on_device<T>(endpoint: &Endpoint, work: impl FnOnce() -> Result<T, String>) -> Result<T, Error> {
    catch(work)
        .flatten()
        .map_err(|message| Error::on_device(&endpoint.device, message))
}

impl Transport {
    /// Reads `tensor` to the host, within the timeout.
    pub(crate) fn read<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
    ) -> Result<TensorData, Error> {
        self.read_any(AnyTensor::new(tensor))
    }

    /// As `read`.
    pub(crate) fn read_any(&self, tensor: AnyTensor) -> Result<TensorData, Error> {
        let source = self.locate(&tensor.device());
        self.finish_read(self.start_read(tensor, &source)?)
    }

    /// As `read`, for a tensor that should be on `likely`.
    pub(crate) fn read_from<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        likely: &Endpoint,
    ) -> Result<TensorData, Error> {
        let source = self.locate_near(&tensor.device(), likely);
        self.finish_read(self.start_read(AnyTensor::new(tensor), &source)?)
    }

    /// Reads a tensor of one element, which should be on `likely`.
    pub(crate) fn read_number(&self, tensor: Flat, likely: &Endpoint) -> Result<f64, Error> {
        Ok(self.read_from(tensor, likely)?.iter::<f64>().sum())
    }

    /// Waits until each device has done the work of the current stream, and so checks that it answers.
    pub(crate) fn sync<'a>(
        &self,
        endpoints: impl IntoIterator<Item = &'a Endpoint>,
    ) -> Result<(), Error> {
        let mut endpoints = distinct(endpoints);
        endpoints.retain(|endpoint| !endpoint.kind.is_cpu());
        self.finish_reads(self.start_probes(endpoints)?)
    }

    /// Checks that tensors on one device were really computed, and waits for them.
    ///
    /// A GPU reports a failed allocation or launch only when a tensor that depends on it is read.
    /// Unchecked, such a tensor would reach the weights, or leave a peer waiting for its transfer.
    pub(crate) fn confirm(
        &self,
        endpoint: &Endpoint,
        tensors: impl IntoIterator<Item = impl Into<AnyTensor>>,
    ) -> Result<(), Error> {
        self.confirm_each(tensors.into_iter().map(|tensor| (endpoint, tensor.into())))
    }

    /// As `confirm`, with one read per device, and all of them at once.
    pub(crate) fn confirm_each<'a>(
        &self,
        tensors: impl Iterator<Item = (&'a Endpoint, AnyTensor)>,
    ) -> Result<(), Error> {
        let mut groups: Vec<(&Endpoint, Vec<Flat>)> = Vec::new();
        for (endpoint, tensor) in tensors.filter(|(endpoint, _)| endpoint.kind.has_streams()) {
            let Some(corner) = on_device(endpoint, || Ok(tensor.corner()))? else {
                continue;
            };
            match groups.iter_mut().find(|(known, _)| *known == endpoint) {
                Some((_, corners)) => corners.push(corner),
                None => groups.push((endpoint, vec![corner])),
            }
        }
        let read = |(endpoint, corners)| self.start_read(Tensor::cat(corners, 0).into(), endpoint);
        self.finish_reads(groups.into_iter().map(read).collect::<Result<_, _>>()?)
    }

    /// Makes the work of the current stream visible to other streams.
    ///
    /// CubeCL makes a reader wait for the stream that *allocated* a buffer, not for the one that
    /// last wrote it. On wgpu all streams feed one queue, so it is enough to submit the work. Where
    /// streams are real, as on CUDA, `flush` orders nothing and the work must be waited for.
    pub(crate) fn hand_over<'a>(
        &self,
        endpoints: impl IntoIterator<Item = &'a Endpoint>,
    ) -> Result<(), Error> {
        let mut endpoints = distinct(endpoints);
        endpoints.retain(|endpoint| endpoint.kind.has_streams());
        for endpoint in endpoints.extract_if(.., |endpoint| endpoint.kind == Kind::Wgpu) {
            on_device(endpoint, || self.driver.flush(endpoint))?;
        }
        self.sync(endpoints)
    }

    /// Ends a replica's work. A server is always waited for, so that its failure is put down to it.
    /// With `wait` a GPU is too, so that a clock read afterwards means something.
    pub(crate) fn finish(&self, endpoint: &Endpoint, wait: bool) -> Result<(), Error> {
        self.sync((wait || endpoint.kind == Kind::Remote).then_some(endpoint))
    }

    /// Replaces a panic by the failure of a device, if that is what caused it. A dead server makes
    /// burn panic wherever its tensors are next used, which may be in another replica.
    pub(crate) fn diagnose(&self, error: Error, endpoints: &[Endpoint]) -> Error {
        match &error {
            Error::Replica {
                device, message, ..
            } if is_out_of_memory(message) => Error::on_device(device, message),
            // The calling thread computes at home, which is first.
            Error::Panic { message, .. } if is_out_of_memory(message) && !endpoints.is_empty() => {
                Error::on_device(&endpoints[0].device, message)
            }
            Error::Panic { .. } | Error::Replica { .. } => {
                let servers = endpoints.iter().filter(|e| e.kind == Kind::Remote);
                self.sync(servers).err().unwrap_or(error)
            }
            _ => error,
        }
    }

    pub(crate) fn silence(&self, endpoint: &Endpoint) -> Error {
        let message = format!("it did not answer within {:?}", self.timeout);
        Error::on_device(&endpoint.device, message)
    }

    /// Starts to read a new number, which comes when the work before it is done.
    pub(crate) fn start_probe<'a>(&self, endpoint: &'a Endpoint) -> Result<Read<'a>, Error> {
        let pending = on_device(endpoint, || Ok(self.driver.probe(endpoint)))?;
        Ok(Read {
            source: endpoint,
            pending,
        })
    }

    pub(super) fn start_probes<'a>(
        &self,
        endpoints: impl IntoIterator<Item = &'a Endpoint>,
    ) -> Result<Vec<Read<'a>>, Error> {
        endpoints.into_iter().map(|e| self.start_probe(e)).collect()
    }

    pub(super) fn start_read<'a>(
        &self,
        tensor: AnyTensor,
        source: &'a Endpoint,
    ) -> Result<Read<'a>, Error> {
        let pending = on_device(source, || {
            Ok(self.driver.read(tensor.without_autodiff(), source))
        })?;
        Ok(Read { source, pending })
    }

    pub(super) fn finish_read(&self, mut read: Read<'_>) -> Result<TensorData, Error> {
        let data = read.wait_for(self.timeout)?;
        data.ok_or_else(|| self.silence(read.source))
    }

    pub(super) fn finish_reads(&self, reads: Vec<Read<'_>>) -> Result<(), Error> {
        (reads.into_iter()).try_for_each(|read| self.finish_read(read).map(drop))
    }

    pub(super) fn copy(
        &self,
        tensor: AnyTensor,
        source: &Endpoint,
        target: &Endpoint,
    ) -> Result<AnyTensor, Error> {
        let at_risk = if target.kind.is_cpu() { source } else { target };
        match at_risk.kind.is_cpu() {
            // A panic here is about the tensor, such as a type that the target lacks.
            true => Ok(self.driver.copy(tensor, source, target)),
            false => on_device(at_risk, || Ok(self.driver.copy(tensor, source, target))),
        }
    }

    pub(super) fn upload(&self, data: TensorData, target: &Endpoint) -> Result<AnyTensor, Error> {
        on_device(target, || Ok(self.driver.upload(data, target)))
    }

    pub(super) fn zero(&self, endpoint: &Endpoint) -> Result<AnyTensor, Error> {
        on_device(endpoint, || Ok(Flat::zeros([1], &endpoint.device).into()))
    }
}
