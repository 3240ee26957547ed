//! The transport's entry points for sending tensors and modules between devices.

use burn::module::Module;
use burn::tensor::Tensor;
use burn::tensor::kind::Basic;

use super::Transport;
use super::path::{Hop, Path};
use crate::compat::{Kind, host};
use crate::device::Endpoint;
use crate::device::report::Content;
use crate::error::Error;
use crate::util::tensor::AnyTensor;

/// A tensor and the devices that it is to be sent to. No target may be the source.
pub(crate) struct Transfer<'a> {
    pub(crate) tensor: AnyTensor,
    pub(crate) source: &'a Endpoint,
    pub(crate) targets: Vec<&'a Endpoint>,
}

impl Transport {
    /// Sends `tensor` to `target`, keeping its autodiff state. If `content` is `None`, the report does not count the
    /// bytes.
    pub(crate) fn send<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        target: &Endpoint,
        content: Option<Content>,
    ) -> Result<Tensor<D, K>, Error> {
        let source = self.locate(&tensor.device());
        self.send_from(tensor, &source, target, content)
    }

    /// Sends `tensor`, which the caller knows to be on `source`, to the device `target`, keeping its autodiff state.
    pub(crate) fn send_from<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        source: &Endpoint,
        target: &Endpoint,
        content: Option<Content>,
    ) -> Result<Tensor<D, K>, Error> {
        if source == target {
            return Ok(tensor);
        }
        let shape = tensor.shape();
        let transfer = Transfer {
            tensor: AnyTensor::from(tensor),
            source,
            targets: vec![target],
        };
        let arrived = self.round(vec![transfer], content)?.remove(0);
        Ok(arrived.into_tensor(shape))
    }

    /// Copies a CUDA tensor to the host once, if its slices would otherwise pass through the host separately on their
    /// way to several `targets`. Returns the copy and the CPU device that it is on, or `None` if a copy would not help.
    pub(crate) fn read_once<'a, const D: usize, K: Basic>(
        &self,
        tensor: &Tensor<D, K>,
        targets: impl Iterator<Item = &'a Endpoint>,
    ) -> Result<Option<(Tensor<D, K>, Endpoint)>, Error> {
        let source = self.locate(&tensor.device());
        let any = AnyTensor::from(tensor.clone());
        let staged =
            targets.filter(|to| **to != source && Path::of(&any, &source, to) == Path::Host);
        let helps = source.kind == Kind::Cuda && staged.count() > 1;
        let host = host().filter(|_| helps);
        let read = |host| Ok((self.send_from(tensor.clone(), &source, &host, None)?, host));
        host.as_ref().map(Endpoint::new).map(read).transpose()
    }

    /// Runs `transfers` at the same time, as one round of a collective. Returns a tensor for each target of each
    /// transfer, in order. A returned tensor keeps its autodiff state, but may have been flattened.
    pub(crate) fn round(
        &self,
        transfers: Vec<Transfer<'_>>,
        content: Option<Content>,
    ) -> Result<Vec<AnyTensor>, Error> {
        let mut hops = Vec::new();
        for (index, transfer) in transfers.into_iter().enumerate() {
            let (tensor, source) = (transfer.tensor, transfer.source);
            for target in transfer.targets {
                self.drivers.devices.expect_transfer(source, target);
                if let Some(content) = content {
                    self.meter
                        .transfer([source, target], content, tensor.bytes());
                }
                hops.push(Hop {
                    transfer: index,
                    tensor: tensor.clone(),
                    source: source.clone(),
                    target: target.clone(),
                    path: Path::of(&tensor, source, target),
                    arrived: None,
                });
            }
        }
        self.carry(hops)
    }

    /// Moves `module` with burn's `to_device`, which also moves the plain `Tensor` fields that a `ModuleVisitor` skips,
    /// and makes the result usable from any thread. The two devices must not both be CUDA cards or both be workers.
    pub(crate) fn send_constants<M: Module>(
        &self,
        module: M,
        source: &Endpoint,
        target: &Endpoint,
    ) -> Result<M, Error> {
        // Wait for the source first, because burn's own read has no deadline, and may happen later in another stream.
        self.sync([source])?;
        let moved = module.to_device(&target.device);
        self.publish([target]).map(|()| moved)
    }
}

/// Moves `tensor` to or from the CPU inside a replica, within its autodiff graph. The report does not count the bytes.
#[cfg(feature = "flex")]
pub(crate) fn cpu_hop(tensor: Tensor<2>, target: &burn::tensor::Device) -> Tensor<2> {
    use crate::compat::read_tracked_now;
    use burn::tensor::Device;
    match (tensor.device() == *target, *target == Device::flex()) {
        (true, _) => tensor,
        (false, true) => read_tracked_now(tensor.to_device(target)),
        (false, false) => read_tracked_now(tensor).to_device(target),
    }
}
