//! The ways in which a tensor gets from one device to another.

use burn::tensor::DType;

use super::Endpoint;
use crate::compat::{Kind, needs_bool_conversion};
use crate::params::AnyTensor;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Path {
    /// burn's transfer needs no care: it starts in host memory, or stays within LibTorch or one device.
    Direct,
    /// The tensor is read into host memory, with a deadline, and uploaded from there.
    Host,
    /// One CUDA card sends it to another.
    Nccl,
    /// One server fetches it from another.
    Fetch,
    /// The target's inbox fetches it from another server.
    Inbox,
    /// burn moves it by way of the CPU. This is for tracked tensors, whose gradients burn sends
    /// back by itself, and for quantized ones, which only burn can take apart.
    Detour,
    /// It is too large for one message to or from a server, and goes as several transfers.
    InParts,
}

impl Path {
    /// The path of a plain f32 tensor.
    pub(crate) fn between(source: &Endpoint, target: &Endpoint) -> Self {
        match (source.kind, target.kind) {
            (from, to) if from.is_cpu() || (from.is_torch() && to.is_torch()) => Self::Direct,
            (Kind::Cuda, Kind::Cuda) => Self::Nccl,
            _ if source.server() == target.server() => Self::Direct,
            (Kind::Remote, Kind::Remote) => Self::Fetch,
            _ => Self::Host,
        }
    }

    pub(super) fn of(tensor: &AnyTensor, source: &Endpoint, target: &Endpoint) -> Self {
        let dtype = tensor.dtype();
        let nccl_refuses = matches!(dtype, DType::I16 | DType::U16 | DType::Flex32);
        match Self::between(source, target) {
            _ if needs_bool_conversion(dtype, &target.device) => Self::Host,
            Self::Direct => Self::Direct,
            _ if tensor.is_tracked() || tensor.is_quantized() => Self::Detour,
            Self::Nccl if nccl_refuses || tensor.len() == 0 => Self::Host,
            path => path,
        }
    }
}
