//! The ways in which a tensor gets from one device to another.

use crate::compat::{Kind, host, needs_bool_conversion};
use crate::device::Endpoint;
use crate::error::Error;
use crate::util::tensor::AnyTensor;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Path {
    /// burn's own `to_device` is safe, because the tensor starts in host memory, or stays within LibTorch or one
    /// device.
    Direct,
    /// The tensor is read into host memory, with a deadline, and uploaded from there.
    Host,
    /// The target worker fetches the tensor directly from the source worker.
    Fetch,
    /// burn's own `to_device` moves the tensor, by way of the CPU where a direct move is unsafe. This is for tensors in
    /// an autodiff graph, whose gradients burn sends back by itself, and for quantized ones, which only burn can take
    /// apart.
    Detour,
}

impl Path {
    /// Returns the route that an f32 tensor outside any autodiff graph takes from `source` to `target`.
    pub(crate) fn between(source: &Endpoint, target: &Endpoint) -> Self {
        match (source.kind, target.kind) {
            (from, to) if from.is_cpu() || (from.is_torch() && to.is_torch()) => Self::Direct,
            _ if source == target => Self::Direct,
            (Kind::Remote, Kind::Remote) => Self::Fetch,
            _ => Self::Host,
        }
    }

    /// Returns the CPU device through which a tensor must pass if burn moves it by itself: in a backward pass, in an
    /// optimizer, or as a constant of a module. Returns `None` if burn's direct move between the two devices is safe.
    ///
    /// # Errors
    ///
    /// If the direct way could give wrong values, and there is no CPU back end to go through.
    pub(crate) fn detour(source: &Endpoint, target: &Endpoint) -> Result<Option<Endpoint>, Error> {
        let are_cards = [source.kind, target.kind] == [Kind::Cuda; 2];
        if source == target || !(are_cards || Self::between(source, target) == Self::Fetch) {
            return Ok(None);
        }
        let host = host().ok_or_else(|| {
            Error::config(
                "this call has burn move tensors between CUDA cards or workers by itself, which is not \
                 safe; train with `par_backward`, or turn on the `flex` feature of burn-data-parallel, \
                 so that they can go through the host",
            )
        })?;
        Ok(Some(Endpoint::new(&host)))
    }

    pub(super) fn of(tensor: &AnyTensor, source: &Endpoint, target: &Endpoint) -> Self {
        let dtype = tensor.dtype();
        match Self::between(source, target) {
            _ if needs_bool_conversion(dtype, &target.device) => Self::Host,
            Self::Direct => Self::Direct,
            _ if tensor.is_tracked() || tensor.is_quantized() => Self::Detour,
            path => path,
        }
    }
}

/// One tensor on its way to one device.
pub(crate) struct Hop {
    /// The index of the tensor among those that are sent together. The copies of one tensor for several targets share
    /// it and are listed next to each other, so that the tensor is read only once.
    pub(super) transfer: usize,
    pub(crate) tensor: AnyTensor,
    pub(crate) source: Endpoint,
    pub(crate) target: Endpoint,
    pub(crate) path: Path,
    pub(crate) arrived: Option<AnyTensor>,
}

impl Hop {
    /// Whether this tensor travels by the route `path` and has not reached its target device yet.
    pub(super) fn takes(&self, path: Path) -> bool {
        self.path == path && self.arrived.is_none()
    }
}
