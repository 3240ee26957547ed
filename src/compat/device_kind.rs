//! Telling which back end a device belongs to.
//!
//! The variants of burn's device enum exist only under burn's features, which a user can turn on
//! without this crate's. Their printed names are there whatever the features, so those are read.

use burn::tensor::Device;

/// What a device needs from the code that drives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Computes on the calling thread and its rayon pool.
    Cpu,
    /// Computes on the calling thread and LibTorch's own threads.
    TorchCpu,
    /// A GPU under LibTorch, which orders its own work and transfers, and fails by panicking.
    TorchGpu,
    /// A CubeCL device with one queue, to which each stream submits its work in batches.
    Wgpu,
    /// A CubeCL device with real streams, which sends to others of its kind through NCCL.
    Cuda,
    /// A CUDA card on a machine where NCCL cannot be loaded.
    CudaWithoutNccl,
    /// Any other CubeCL device, such as a ROCm card. It has real streams, and no transfers of its own.
    OtherGpu,
    /// Queues work on a worker, which can vanish.
    Remote,
}

impl Kind {
    /// This opens a CUDA card, to ask it about NCCL.
    pub(crate) fn of(device: &Device) -> Self {
        let device = device.clone().without_autodiff();
        let kind = Self::printed(&device);
        #[cfg(feature = "cuda")]
        if let (Self::Cuda, burn::backend::DispatchDevice::Cube(card)) = (kind, device.as_dispatch())
            // A card that cannot be opened says so where it is first used.
            && crate::panics::catch(|| card.client().has_device_transport()) == Ok(false)
        {
            return Self::CudaWithoutNccl;
        }
        kind
    }

    /// As `of`, but it takes every CUDA card to have NCCL.
    pub(super) fn printed(device: &Device) -> Self {
        Self::named(&format!(
            "{:?}",
            device.clone().without_autodiff().as_dispatch()
        ))
    }

    fn named(name: &str) -> Self {
        let mut words = name.split('(');
        match (words.next(), words.next()) {
            (Some("Flex" | "NdArray"), _) => Self::Cpu,
            (Some("LibTorch"), _) if name.contains("Cpu") => Self::TorchCpu,
            (Some("LibTorch"), _) => Self::TorchGpu,
            (Some("Remote"), _) => Self::Remote,
            (Some("Cube"), Some("Wgpu")) => Self::Wgpu,
            (Some("Cube"), Some("Cuda")) => Self::Cuda,
            _ => Self::OtherGpu,
        }
    }

    pub(crate) fn is_cpu(self) -> bool {
        matches!(self, Self::Cpu | Self::TorchCpu)
    }

    pub(crate) fn is_torch(self) -> bool {
        matches!(self, Self::TorchCpu | Self::TorchGpu)
    }

    /// Whether it is a local device of CubeCL.
    pub(crate) fn is_cube(self) -> bool {
        !(self.is_cpu() || self.is_torch() || self == Self::Remote)
    }

    /// Whether work is queued on the caller's stream, and a failure shows only when a result is read.
    pub(crate) fn has_streams(self) -> bool {
        self.is_cube() || self == Self::Remote
    }
}

/// The CPU back end, if there is one: what tensors pass through on their way between two devices.
pub(crate) fn host() -> Option<Device> {
    cfg_select! {
        feature = "flex" => Some(Device::flex()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::Kind;

    #[test]
    fn each_back_end_is_known_by_its_printed_name() {
        for (name, kind) in [
            ("Flex(Cpu)", Kind::Cpu),
            ("LibTorch(Cpu)", Kind::TorchCpu),
            ("LibTorch(Cuda(1))", Kind::TorchGpu),
            ("Cube(Cuda(CudaDevice { index: 0 }))", Kind::Cuda),
            ("Cube(Hip(AmdDevice { index: 0 }))", Kind::OtherGpu),
            ("Cube(Wgpu(WgpuDevice { kind: Cpu }))", Kind::Wgpu),
        ] {
            assert_eq!(Kind::named(name), kind);
        }
    }
}
