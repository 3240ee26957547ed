//! Reading from devices with a deadline, and saying what kind of fault it is when that fails.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use burn::tensor::kind::Basic;
use burn::tensor::{Tensor, TensorData};
use itertools::Itertools;

use super::Transport;
use super::driver::Pending;
#[cfg(feature = "flex")]
use crate::compat::view_data;
use crate::compat::{Kind, cat};
use crate::device::{Endpoint, distinct};
use crate::error::{Error, FaultKind};
use crate::util::bytes::copy_out;
use crate::util::panics::catch;
use crate::util::tensor::{AnyTensor, Flat};

/// How long a tiny test read waits on a device after a failure, to find out whether the device is gone.
const LAST_WORD: Duration = Duration::from_secs(1);

/// A read of a tensor from a device that has been started and can be waited for.
pub(crate) struct Read<'a> {
    transport: &'a Transport,
    source: Endpoint,
    pending: Pending,
}

impl<'a> Read<'a> {
    fn start(
        transport: &'a Transport,
        source: &Endpoint,
        read: impl FnOnce() -> Pending,
    ) -> Result<Self, Error> {
        Ok(Self {
            transport,
            source: source.clone(),
            pending: transport.on_device(source, || Ok(read()))?,
        })
    }

    /// Waits for the data, and returns `None` if it has not come within `patience`.
    pub(crate) fn wait_for(&mut self, patience: Duration) -> Result<Option<TensorData>, Error> {
        self.transport
            .on_device(&self.source, || (self.pending)(patience))
    }

    /// Waits for the tensor's data. A device that does not answer within the model's timeout is reported as lost.
    pub(crate) fn wait(self) -> Result<TensorData, Error> {
        let timeout = self.transport.timeout;
        self.wait_within(timeout)
    }

    /// Waits for the data for `left`, the rest of the timeout, and then reports the device as lost.
    fn wait_within(mut self, left: Duration) -> Result<TensorData, Error> {
        self.wait_for(left)?
            .ok_or_else(|| self.transport.silence(&self.source))
    }
}

impl Transport {
    /// Reads `tensor` to the host, within the timeout.
    pub(crate) fn read(&self, tensor: impl Into<AnyTensor>) -> Result<TensorData, Error> {
        let tensor: AnyTensor = tensor.into();
        let source = self.locate(&tensor.device());
        self.start_read(tensor, &source)?.wait()
    }

    /// Reads `tensor` to the host, within the timeout. `likely` is the device that it is expected to be on, which saves
    /// looking that device up.
    pub(crate) fn read_from<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        likely: &Endpoint,
    ) -> Result<TensorData, Error> {
        let source = self.locate_near(&tensor.device(), likely);
        self.start_read(AnyTensor::from(tensor), &source)?.wait()
    }

    /// Reads each tensor from its device. The reads overlap, and tensors of one dtype on one GPU are joined into one
    /// read. The data of a CPU tensor may be a view, which keeps all of that tensor's memory alive.
    pub(crate) fn read_all(
        &self,
        tensors: Vec<(Flat, &Endpoint)>,
    ) -> Result<Vec<TensorData>, Error> {
        let mut left = VecDeque::from_iter(tensors.into_iter().enumerate());
        let mut reads = Vec::new();
        let mut all = BTreeMap::new();
        while let Some((at, (first, on))) = left.pop_front() {
            #[cfg(feature = "flex")]
            if let Some(view) = (on.kind == Kind::Cpu).then(|| view_data(&first)).flatten() {
                all.insert(at, view);
                continue;
            }
            let (dtype, mut places, mut parts) =
                (first.dtype(), vec![(at, first.dims()[0])], vec![first]);
            if on.kind.is_cube() && places[0].1 > 0 {
                left.retain(|(at, (tensor, other))| {
                    let joins = *other == on && tensor.dtype() == dtype && tensor.dims() != [0];
                    places.extend(joins.then(|| (*at, tensor.dims()[0])));
                    parts.extend(joins.then(|| tensor.clone()));
                    !joins
                });
            }
            let joined = cat(parts);
            reads.push((places, self.start_read(joined.into(), on)?));
        }
        for (places, read) in reads {
            let data = read.wait()?;
            if let [(at, _)] = places[..] {
                all.insert(at, data);
                continue;
            }
            let mut start = 0;
            for (at, len) in places {
                all.insert(at, copy_out(&data, start, [len]));
                start += len;
            }
        }
        Ok(all.into_values().collect())
    }

    /// Reads a one-element tensor to the host as a number. `likely` is the device that it is expected to be on.
    pub(crate) fn read_number(&self, tensor: Flat, likely: &Endpoint) -> Result<f64, Error> {
        Ok(self.read_from(tensor, likely)?.iter::<f64>().sum())
    }

    pub(crate) fn start_read(
        &self,
        tensor: AnyTensor,
        source: &Endpoint,
    ) -> Result<Read<'_>, Error> {
        let read = || self.drivers.devices.read(tensor.without_autodiff(), source);
        Read::start(self, source, read)
    }

    /// Starts to read a fresh one-element tensor, which arrives once the current stream's earlier work is done.
    pub(crate) fn start_probe(&self, endpoint: &Endpoint) -> Result<Read<'_>, Error> {
        Read::start(self, endpoint, || self.drivers.devices.probe(endpoint))
    }

    /// Waits until each device has done the work of the current stream, and so checks that it answers.
    pub(crate) fn sync<'a>(
        &self,
        endpoints: impl IntoIterator<Item = &'a Endpoint>,
    ) -> Result<(), Error> {
        self.sync_within(endpoints, self.timeout)
    }

    /// Waits until each device has done the work of the current stream, for at most `patience` each.
    pub(crate) fn sync_within<'a>(
        &self,
        endpoints: impl IntoIterator<Item = &'a Endpoint>,
        patience: Duration,
    ) -> Result<(), Error> {
        let queued = distinct(endpoints.into_iter().filter(|on| !on.kind.is_cpu()));
        let probes: Vec<_> = queued.iter().map(|on| self.start_probe(on)).try_collect()?;
        for probe in probes {
            probe.wait_within(patience)?;
        }
        Ok(())
    }

    /// After a failure, runs the operations that are still queued in the current stream of each GPU. They would
    /// otherwise hold their memory until the stream is next used.
    pub(crate) fn drain<'a>(&self, endpoints: impl IntoIterator<Item = &'a Endpoint>) {
        let gpus = endpoints.into_iter().filter(|on| on.kind.is_cube());
        // A tiny read makes each GPU run its queued operations. The caller already has an error to report, so the
        // read's own error or timeout is ignored.
        for mut probe in Vec::from_iter(gpus.flat_map(|gpu| self.start_probe(gpu))) {
            let _ = probe.wait_for(LAST_WORD.min(self.timeout));
        }
    }

    /// Submits the work of the current stream, and does not wait for it.
    pub(crate) fn flush(&self, endpoint: &Endpoint) -> Result<(), Error> {
        self.on_device(endpoint, || self.drivers.devices.flush(endpoint))
    }

    /// Whether even reading a fresh one-element tensor fails on this device. A device that is only busy does not count.
    pub(crate) fn has_closed(&self, endpoint: &Endpoint) -> bool {
        let probe = || self.drivers.devices.probe(endpoint)(LAST_WORD.min(self.timeout));
        catch(probe).flatten().is_err()
    }

    /// Runs burn's own `to_device`, without the waits or the staging in host memory that the two devices may need.
    pub(crate) fn copy(
        &self,
        tensor: AnyTensor,
        source: &Endpoint,
        target: &Endpoint,
    ) -> Result<AnyTensor, Error> {
        let at_risk = if target.kind.is_cpu() { source } else { target };
        let copy = || self.drivers.devices.copy(tensor, source, target);
        match at_risk.kind.is_cpu() {
            // Between CPUs, a panic is about the tensor, such as a type that the target lacks, so no device is blamed.
            true => Ok(copy()),
            false => self.on_device(at_risk, || Ok(copy())),
        }
    }

    /// Runs `work`, which talks to `endpoint` alone, and blames that device for any failure.
    pub(crate) fn on_device<T>(
        &self,
        endpoint: &Endpoint,
        work: impl FnOnce() -> Result<T, String>,
    ) -> Result<T, Error> {
        (catch(work).flatten()).map_err(|message| self.blame(endpoint, message))
    }

    /// Classifies a failure of the device `endpoint` as a lack of memory, a panic or a lost device.
    fn blame(&self, endpoint: &Endpoint, message: String) -> Error {
        if is_out_of_memory(&message) {
            return endpoint.fault(FaultKind::OutOfMemory, message);
        } else if !self.has_closed(endpoint) {
            return endpoint.fault(FaultKind::Panicked, message);
        }
        self.health.mark_lost(endpoint);
        let Some(network) = self.network_of(endpoint) else {
            return endpoint.fault(FaultKind::Lost, message);
        };
        // burn's message for a worker's closed connection says only that a channel gave no answer, so it is replaced.
        match network.connector.why_closed(endpoint) {
            Some((kind, why)) => endpoint.fault(kind, why),
            None => endpoint.fault(FaultKind::Lost, "the connection is closed"),
        }
    }

    /// Marks `endpoint` as lost, and returns the error for a device that has not answered within the timeout.
    pub(crate) fn silence(&self, endpoint: &Endpoint) -> Error {
        self.health.mark_lost(endpoint);
        let message = format!("it did not answer within {:?}", self.timeout);
        endpoint.fault(FaultKind::Lost, message)
    }

    /// Replaces a panic by the fault of a device, if that is what caused it. A dead worker makes
    /// burn panic wherever its tensors are next used, which may be in another replica.
    pub(crate) fn diagnose(&self, error: Error, devices: &[Endpoint]) -> Error {
        let (device, message) = match &error {
            Error::Replica {
                device, message, ..
            } => (Some(self.locate(device)), message),
            // A panic on the calling thread is attributed to the model's own device, which is first in `devices`.
            Error::Panic { message, .. } => (devices.first().cloned(), message),
            _ => return error,
        };
        if let Some(full) = device.filter(|_| is_out_of_memory(message)) {
            return full.fault(FaultKind::OutOfMemory, message);
        }
        let workers = devices.iter().filter(|it| it.kind == Kind::Remote);
        self.sync(workers).err().unwrap_or(error)
    }
}

/// Whether `message` is an out-of-memory error of CubeCL, CUDA, wgpu or LibTorch, which report it only as text.
fn is_out_of_memory(message: &str) -> bool {
    let letters = message.to_ascii_lowercase().replace([' ', '_'], "");
    let signs = [
        "outofmemory",
        "outofdevicememory",
        "can'tallocate",
        "buffertoobig",
        // CubeCL reports this when one output of a kernel did not fit in memory, and another output is read.
        "memorylocationwasneverinitialized",
    ];
    signs.iter().any(|sign| letters.contains(sign))
}
