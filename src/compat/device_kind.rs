//! Telling which back end a device belongs to.
//!
//! The variants of burn's device enum exist only under burn's features, which a user can turn on without this crate's.
//! A device's `Debug` text is available whatever the features, so the back end is read from that text.

use burn::tensor::Device;

use super::unknown_text::unknown_text;

/// The class of a device's back end, which decides how tensors are moved to the device and how its work is awaited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A CPU back end that computes on the calling thread and its rayon pool.
    Cpu,
    /// LibTorch on the CPU, which computes on the calling thread and LibTorch's own threads.
    TorchCpu,
    /// A GPU under LibTorch, which orders its own work and transfers, and fails by panicking.
    TorchGpu,
    /// A wgpu device. It has one queue, to which each thread's stream submits its work in batches.
    Wgpu,
    /// A CUDA card under CubeCL, whose collectives go through NCCL. Single tensors pass through the host: burn's own
    /// transfer between two cards has no fences, and leaves an unmatched send if the receiver is out of memory.
    Cuda,
    /// Any other device of CubeCL, burn's GPU runtime, such as a ROCm card. Its streams run independently, and it has
    /// no direct transfer to another device.
    OtherGpu,
    /// A device of a remote worker. Its work is queued over a connection, which can be lost at any time.
    Remote,
}

impl Kind {
    /// Classifies `device` by its printed name, without initialising the device.
    pub(crate) fn of(device: &Device) -> Self {
        Self::named(&printed_name(device))
    }

    fn named(name: &str) -> Self {
        let mut words = name.split(['(', ')']);
        match (words.next(), words.next()) {
            (Some("Flex" | "NdArray"), _) => Self::Cpu,
            (Some("LibTorch"), Some("Cpu")) => Self::TorchCpu,
            (Some("LibTorch"), Some("Cuda" | "Mps" | "Vulkan")) => Self::TorchGpu,
            (Some("Remote"), _) => Self::Remote,
            (Some("Cube"), Some("Wgpu")) => Self::Wgpu,
            (Some("Cube"), Some("Cuda")) => Self::Cuda,
            (Some("Cube"), Some("Hip" | "Metal" | "Cpu")) => Self::OtherGpu,
            _ => unknown_text("the back end of a device", name),
        }
    }

    pub(crate) fn is_cpu(self) -> bool {
        matches!(self, Self::Cpu | Self::TorchCpu)
    }

    pub(crate) fn is_torch(self) -> bool {
        matches!(self, Self::TorchCpu | Self::TorchGpu)
    }

    /// Whether this is a local device of CubeCL, burn's GPU runtime.
    pub(crate) fn is_cube(self) -> bool {
        !(self.is_cpu() || self.is_torch() || self == Self::Remote)
    }

    /// Whether work is queued on the caller's stream, and a failure shows only when a result is read.
    pub(crate) fn has_streams(self) -> bool {
        self.is_cube() || self == Self::Remote
    }
}

/// burn's own name for `device`, such as `Cube(Cuda(CudaDevice { index: 0 }))`.
pub(super) fn printed_name(device: &Device) -> String {
    format!("{:?}", device.clone().without_autodiff().as_dispatch())
}

/// Returns the CPU device through which tensors pass between two other devices, or `None` without the `flex` feature.
pub(crate) fn host() -> Option<Device> {
    cfg_select! {
        feature = "flex" => Some(Device::flex()),
        _ => None,
    }
}

#[cfg(test)]
#[allow(deprecated, reason = "burn deprecates ndarray and LibTorch")]
mod tests {
    use super::*;
    use crate::compat::Label;
    use crate::compat::unknown_text::assert_stops;

    /// Naming a device does not open it, so this needs no hardware. The tests of workers check their devices' names.
    #[test]
    fn each_enabled_back_end_has_its_kind_and_prints_as_it_is_typed() {
        let check = |device: Device, kind, typed: &str| {
            for device in [device.clone().autodiff(), device] {
                assert_eq!(Kind::of(&device), kind);
                assert_eq!(Label(&device).to_string(), typed);
            }
        };
        check(Device::ndarray(), Kind::Cpu, "NdArray(Cpu)");
        #[cfg(feature = "flex")]
        check(Device::flex(), Kind::Cpu, "cpu (Flex)");
        #[cfg(feature = "cuda")]
        check(Device::cuda(1), Kind::Cuda, "cuda:1");
        #[cfg(feature = "rocm")]
        check(Device::rocm(12), Kind::OtherGpu, "rocm:12");
        #[cfg(feature = "tch")]
        {
            check(Device::libtorch(), Kind::TorchCpu, "tch-cpu");
            check(Device::libtorch_cuda(2), Kind::TorchGpu, "tch-gpu:2");
            check(Device::libtorch_mps(), Kind::TorchGpu, "tch-gpu");
        }
        #[cfg(feature = "wgpu")]
        {
            use burn::tensor::DeviceKind::{Cpu, DefaultDevice, DiscreteGpu};
            check(Device::wgpu(DiscreteGpu(1)), Kind::Wgpu, "wgpu:1");
            check(Device::wgpu(DefaultDevice), Kind::Wgpu, "wgpu:default");
            check(Device::wgpu(Cpu), Kind::Wgpu, "wgpu:cpu");
            #[cfg(feature = "vulkan")]
            check(Device::vulkan(Cpu), Kind::Wgpu, "vulkan:cpu");
        }
    }

    #[test]
    fn an_unknown_back_end_is_not_taken_for_a_known_one() {
        assert_stops(|| Kind::named("Cube(Tpu(TpuDevice { index: 0 }))"));
        assert_stops(|| Kind::named("Flex { cpu: 0 }"));
    }
}
