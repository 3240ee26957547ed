//! The devices that a machine offers.

use burn::tensor::Device;

use super::{MAX_REPLICAS, cores};

/// Every GPU of the best enabled back end, or else one CPU replica per core.
///
/// The order of preference is `cuda`, `wgpu`, `tch`, then the CPU. Each card is listed once.
/// Software renderers are left out, and so are integrated GPUs beside a discrete one. With `tch`,
/// the CPU is LibTorch's. `BURN_DEVICE` picks the back end, as it does for burn: `cuda`, `wgpu`,
/// `tch`, or `flex` for the CPU.
///
/// `CUDA_VISIBLE_DEVICES` narrows the cards of `cuda` and `tch`; the graphics drivers behind `wgpu`
/// do not read it, so `wgpu` never stands in for those two while it is set.
///
/// ```
/// assert!(!burn_data_parallel::available_devices().is_empty());
/// ```
///
/// # Panics
///
/// Rather than quietly use less than the machine has:
///
/// - if burn's default back end is a GPU one that is enabled on burn but not on this crate;
/// - if `BURN_DEVICE` names a back end that is not enabled, or that finds no device.
pub fn available_devices() -> Vec<Device> {
    let default = Device::default();
    let name = format!("{default:?}");
    if let Some(cure) = missing_feature(&name) {
        panic!("burn's default device is {name}, but {cure}");
    }
    if let Ok(chosen) = std::env::var("BURN_DEVICE") {
        let devices = devices_like(default, &name);
        assert!(
            !devices.is_empty(),
            "BURN_DEVICE={chosen} finds no device; check the driver and CUDA_VISIBLE_DEVICES, or \
             unset BURN_DEVICE"
        );
        return devices;
    }
    let narrowed = cfg!(any(feature = "cuda", feature = "tch"))
        && std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
    let portable_gpus = if narrowed { Vec::new } else { wgpu_gpus };
    [cuda_gpus, portable_gpus, torch_gpus]
        .into_iter()
        .map(|gpus| gpus())
        .find(|gpus| !gpus.is_empty())
        .unwrap_or_else(|| {
            let cpu = torch_cpu().or_else(flex);
            per_core(cpu.unwrap_or(default))
        })
}

/// What to do about a back end that burn has and this crate cannot list.
fn missing_feature(device_name: &str) -> Option<String> {
    let features = [
        ("Cuda", "cuda", cfg!(feature = "cuda")),
        ("Wgpu", "wgpu", cfg!(feature = "wgpu")),
        ("LibTorch", "tch", cfg!(feature = "tch")),
    ];
    if device_name.contains("Cube(Hip") {
        return Some("its cards cannot be listed here; use `Device::enumerate`".to_owned());
    }
    features
        .into_iter()
        .find(|(name, _, enabled)| device_name.contains(name) && !enabled)
        .map(|(_, feature, _)| {
            format!("burn-data-parallel needs its own `{feature}` feature to list such devices")
        })
}

/// All the devices of the back end that `default` belongs to.
fn devices_like(default: Device, name: &str) -> Vec<Device> {
    let or = |gpus: Vec<Device>, fallback| if gpus.is_empty() { fallback } else { gpus };
    if name.contains("Cube(Cuda") {
        cuda_gpus()
    } else if name.contains("Cube(Wgpu") {
        or(wgpu_gpus(), vec![default])
    } else if name.contains("LibTorch") {
        or(torch_gpus(), per_core(default))
    } else {
        per_core(default)
    }
}

/// One replica per core, unless the device spreads its work by itself.
fn per_core(device: Device) -> Vec<Device> {
    let is_cpu = crate::compat::Kind::of(&device).is_cpu();
    vec![device; if is_cpu { cores().min(MAX_REPLICAS) } else { 1 }]
}

pub(crate) fn flex() -> Option<Device> {
    cfg_select! {
        feature = "flex" => Some(Device::flex()),
        _ => None,
    }
}

pub(super) fn cuda_gpus() -> Vec<Device> {
    cfg_select! {
        feature = "cuda" => Device::enumerate(burn::tensor::DeviceType::Cuda).into_vec(),
        _ => Vec::new(),
    }
}

#[cfg(not(feature = "wgpu"))]
pub(super) fn wgpu_gpus() -> Vec<Device> {
    Vec::new()
}

#[cfg(feature = "wgpu")]
pub(super) fn wgpu_gpus() -> Vec<Device> {
    let mut gpus = Device::enumerate(burn::tensor::DeviceType::Wgpu).into_vec();
    let is = |device: &Device, kind| format!("{device:?}").contains(kind);
    gpus.retain(|device| is(device, "Gpu("));
    // An integrated GPU would hold back the discrete cards that it shared a batch with.
    if gpus.iter().any(|device| is(device, "DiscreteGpu")) {
        gpus.retain(|device| is(device, "DiscreteGpu"));
    }
    // Two drivers can offer one card.
    let mut cards: Vec<burn::tensor::PhysicalDevice> = Vec::new();
    gpus.retain(|device| {
        let Some(card) = device.identity().and_then(|identity| identity.physical) else {
            return true;
        };
        let is_new = !cards.iter().any(|seen| seen.is_same_card(&card));
        cards.push(card);
        is_new
    });
    gpus
}

#[allow(deprecated, reason = "burn deprecates its whole LibTorch back end")]
pub(super) fn torch_cpu() -> Option<Device> {
    cfg_select! {
        feature = "tch" => Some(Device::libtorch()),
        _ => None,
    }
}

#[allow(deprecated, reason = "burn deprecates its whole LibTorch back end")]
pub(super) fn torch_gpus() -> Vec<Device> {
    cfg_select! {
        feature = "tch" => {
            let cards = (0..tch::Cuda::device_count()).map(Device::libtorch_cuda);
            cards.chain(tch::utils::has_mps().then(Device::libtorch_mps)).collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::missing_feature;

    #[test]
    fn a_back_end_enabled_on_burn_alone_is_named_with_its_feature() {
        let cure = missing_feature("Device<Cube(Cuda(CudaDevice { index: 0 }))>");
        assert_eq!(
            cure.is_some_and(|cure| cure.contains("`cuda` feature")),
            !cfg!(feature = "cuda")
        );
        assert!(missing_feature("Device<Cube(Hip(AmdDevice { index: 0 }))>").is_some());
        assert_eq!(missing_feature("Device<Flex(Cpu)>"), None);
    }
}
