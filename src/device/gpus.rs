//! The GPU back ends, and how each lists its cards.

use burn::tensor::Device;
#[cfg(any(feature = "cuda", feature = "rocm", feature = "wgpu"))]
use burn::tensor::DeviceType;

pub(crate) struct GpuBackend {
    /// The back end's name in `parse_devices`, such as `cuda`.
    pub(crate) name: &'static str,
    pub(crate) feature: &'static str,
    /// A substring of the `Debug` text of every device of this back end.
    pub(crate) marker: &'static str,
    /// The environment variables that hide cards from this back end. If several are set, each selects among the cards
    /// that the next one in the list leaves visible.
    pub(crate) visibility: &'static [&'static str],
    /// Lists the back end's cards. This is `None` if the back end's feature is off.
    pub(crate) cards: Option<fn() -> Vec<Device>>,
}

macro_rules! if_enabled {
    ($feature:literal, $cards:expr) => {
        cfg_select! {
            feature = $feature => Some(|| $cards),
            _ => None,
        }
    };
}

/// The GPU back ends, in the order in which `available_devices` prefers them.
pub(crate) const GPU_BACKENDS: [GpuBackend; 6] = [
    GpuBackend {
        name: "cuda",
        feature: "cuda",
        marker: "Cube(Cuda",
        visibility: &["CUDA_VISIBLE_DEVICES"],
        cards: if_enabled!("cuda", Device::enumerate(DeviceType::Cuda).into_vec()),
    },
    GpuBackend {
        name: "rocm",
        feature: "rocm",
        marker: "Cube(Hip",
        visibility: &["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"],
        cards: if_enabled!("rocm", Device::enumerate(DeviceType::Rocm).into_vec()),
    },
    GpuBackend {
        name: "metal",
        feature: "metal",
        marker: "backend: Metal",
        visibility: &[],
        cards: if_enabled!("metal", wgpu_cards(DeviceType::Metal)),
    },
    GpuBackend {
        name: "vulkan",
        feature: "vulkan",
        marker: "backend: Vulkan",
        visibility: &[],
        cards: if_enabled!("vulkan", wgpu_cards(DeviceType::Vulkan)),
    },
    GpuBackend {
        name: "wgpu",
        feature: "wgpu",
        marker: "Cube(Wgpu",
        visibility: &[],
        cards: if_enabled!("wgpu", wgpu_cards(DeviceType::Wgpu)),
    },
    GpuBackend {
        name: "tch-gpu",
        feature: "tch",
        marker: "LibTorch",
        visibility: &["CUDA_VISIBLE_DEVICES"],
        cards: if_enabled!("tch", torch_cards()),
    },
];

#[cfg(feature = "wgpu")]
fn wgpu_cards(api: DeviceType) -> Vec<Device> {
    use burn::backend::WgpuDeviceKind::{DiscreteGpu, IntegratedGpu, VirtualGpu};
    use burn::backend::{CubeDevice, DispatchDevice};

    let kind = |device: &Device| match device.as_dispatch() {
        DispatchDevice::Cube(CubeDevice::Wgpu(adapter)) => Some(adapter.kind.clone()),
        _ => None,
    };
    let is_discrete = |device: &Device| matches!(kind(device), Some(DiscreteGpu(_)));
    let mut gpus = Device::enumerate(api).into_vec();
    gpus.retain(|gpu| {
        matches!(
            kind(gpu),
            Some(DiscreteGpu(_) | IntegratedGpu(_) | VirtualGpu(_))
        )
    });
    // An integrated GPU would hold back the discrete cards that it shared a batch with.
    if gpus.iter().any(is_discrete) {
        gpus.retain(is_discrete);
    }
    // Two drivers can offer the same physical card, which must be listed only once.
    let mut cards: Vec<burn::tensor::PhysicalDevice> = Vec::new();
    gpus.retain(|device| {
        // Opening an OpenGL device to identify it could hang. It is kept here, and refused with advice when it is used.
        if crate::compat::refuse_opengl(device).is_err() {
            return true;
        }
        let Some(card) = device.identity().and_then(|identity| identity.physical) else {
            return true;
        };
        let is_new = !cards.iter().any(|seen| seen.is_same_card(&card));
        cards.push(card);
        is_new
    });
    gpus
}

#[cfg(feature = "tch")]
#[allow(deprecated, reason = "burn deprecates its whole LibTorch back end")]
fn torch_cards() -> Vec<Device> {
    let cards = (0..tch::Cuda::device_count()).map(Device::libtorch_cuda);
    let mps = tch::utils::has_mps().then(Device::libtorch_mps);
    cards.chain(mps).collect()
}
