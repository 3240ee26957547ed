//! Waiting for devices, and finding the one that failed.

use std::time::Duration;

use burn::tensor::kind::Basic;
use burn::tensor::{Tensor, TensorData};

use super::driver::Pending;
use super::{Endpoint, Transport, distinct};
use crate::compat::Kind;
use crate::error::{Error, catch, is_out_of_memory};
use crate::params::{AnyTensor, Flat};

const SILENT: &str = "it did not answer within";

/// A read that has begun.
pub(crate) struct Read<'a> {
    transport: &'a Transport,
    pub(super) source: Endpoint,
    pending: Pending,
}

impl Read<'_> {
    /// The data, or `None` once `patience` has passed.
    pub(crate) fn wait_for(&mut self, patience: Duration) -> Result<Option<TensorData>, Error> {
        (self.transport).on_device(&self.source, || (self.pending)(patience))
    }
}

impl Transport {
    /// Runs `work`, which talks to `endpoint` alone, and blames that device for any failure.
    fn on_device<T>(
        &self,
        endpoint: &Endpoint,
        work: impl FnOnce() -> Result<T, String>,
    ) -> Result<T, Error> {
        (catch(work).flatten()).map_err(|message| self.blame(endpoint, message))
    }

    pub(super) fn blame(&self, endpoint: &Endpoint, message: String) -> Error {
        self.suspect(endpoint);
        let (mut failed, endpoint) = (self.failed.lock(), endpoint.server());
        failed.retain(|known| known != endpoint);
        failed.push(endpoint.clone());
        Error::on_device(&endpoint.device, message)
    }

    /// Whether `endpoint`, which has failed with `message`, has died or stopped. If it still answers,
    /// the fault lay in what it was asked to do.
    pub(crate) fn is_gone(&self, endpoint: &Endpoint, message: &str) -> bool {
        let patience = Duration::from_secs(1).min(self.timeout);
        message.starts_with(SILENT) || self.sync_within([endpoint], patience).is_err()
    }

    /// The devices that have failed since this was last asked.
    pub(crate) fn take_failed(&self) -> Vec<Endpoint> {
        std::mem::take(&mut self.failed.lock())
    }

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
        self.sync_within(endpoints, self.timeout)
    }

    /// As `sync`, for a wait that has used up a part of the timeout.
    pub(super) fn sync_within<'a>(
        &self,
        endpoints: impl IntoIterator<Item = &'a Endpoint>,
        patience: Duration,
    ) -> Result<(), Error> {
        let mut endpoints = distinct(endpoints);
        endpoints.retain(|endpoint| !endpoint.kind.is_cpu());
        let probes = endpoints
            .into_iter()
            .map(|endpoint| self.start_probe(endpoint));
        for mut probe in probes.collect::<Result<Vec<_>, _>>()? {
            (probe.wait_for(patience)?).ok_or_else(|| self.silence(&probe.source))?;
        }
        Ok(())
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
            let Some(corner) = self.on_device(endpoint, || Ok(tensor.corner()))? else {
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
            self.on_device(endpoint, || self.driver.flush(endpoint))?;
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
        self.blame(endpoint, format!("{SILENT} {:?}", self.timeout))
    }

    /// Starts to read a new number, which comes when the work before it is done.
    pub(crate) fn start_probe(&self, endpoint: &Endpoint) -> Result<Read<'_>, Error> {
        let pending = self.on_device(endpoint, || Ok(self.driver.probe(endpoint)))?;
        Ok(Read {
            transport: self,
            source: endpoint.clone(),
            pending,
        })
    }

    pub(super) fn start_read(
        &self,
        tensor: AnyTensor,
        source: &Endpoint,
    ) -> Result<Read<'_>, Error> {
        let pending = self.on_device(source, || {
            Ok(self.driver.read(tensor.without_autodiff(), source))
        })?;
        Ok(Read {
            transport: self,
            source: source.clone(),
            pending,
        })
    }

    pub(super) fn finish_read(&self, mut read: Read<'_>) -> Result<TensorData, Error> {
        let data = read.wait_for(self.timeout)?;
        data.ok_or_else(|| self.silence(&read.source))
    }

    pub(crate) fn finish_reads(&self, reads: Vec<Read<'_>>) -> Result<(), Error> {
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
            false => self.on_device(at_risk, || Ok(self.driver.copy(tensor, source, target))),
        }
    }

    pub(super) fn upload(&self, data: TensorData, target: &Endpoint) -> Result<AnyTensor, Error> {
        self.on_device(target, || Ok(self.driver.upload(data, target)))
    }

    pub(super) fn zero(&self, endpoint: &Endpoint) -> Result<AnyTensor, Error> {
        self.on_device(endpoint, || Ok(Flat::zeros([1], &endpoint.device).into()))
    }
}
