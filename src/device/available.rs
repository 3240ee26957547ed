//! The devices that a machine offers.

use burn::tensor::Device;

use super::cores;
use super::gpus::{GPU_BACKENDS, GpuBackend};
use crate::compat::host;
use crate::error::MAX_REPLICAS;

/// Every GPU of the best enabled back end, or else one CPU replica per core.
///
/// The order of preference is `cuda`, `rocm`, `metal`, `vulkan`, `wgpu`, `tch`, then the CPU. Each
/// card is listed once. Software renderers are left out, and so are integrated GPUs beside a discrete
/// one. With `tch`, the CPU is LibTorch's. `BURN_DEVICE` picks the back end, as it does for burn: one
/// of those six, or `flex` for the CPU.
///
/// `CUDA_VISIBLE_DEVICES` narrows the cards of `cuda` and `tch`, and `HIP_VISIBLE_DEVICES` or
/// `ROCR_VISIBLE_DEVICES` those of `rocm`. The graphics drivers behind the others do not read these,
/// so they never stand in for a back end that has been narrowed.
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
    let is_set = |variable: &&str| std::env::var_os(variable).is_some();
    let is_narrowed = |backend: &GpuBackend| backend.visibility.iter().any(is_set);
    let enabled = || GPU_BACKENDS.iter().filter(|b| b.cards.is_some());
    let narrowed = enabled().any(is_narrowed);
    enabled()
        .filter(|backend| !(narrowed && backend.visibility.is_empty()))
        .filter_map(|backend| Some(backend.cards?()))
        .find(|cards| !cards.is_empty())
        .unwrap_or_else(|| {
            let cpu = torch_cpu().or_else(host);
            per_core(cpu.unwrap_or(default))
        })
}

/// Returns the GPU back ends whose devices can have this printed name, the most specific first.
pub(crate) fn backends_of(device_name: &str) -> impl Iterator<Item = &GpuBackend> {
    (GPU_BACKENDS.iter()).filter(|backend| device_name.contains(backend.marker))
}

/// Returns advice on which feature to enable, if the device's back end is enabled on burn but not on this crate.
fn missing_feature(device_name: &str) -> Option<String> {
    let feature = backends_of(device_name).next()?.feature;
    (backends_of(device_name).all(|backend| backend.cards.is_none())).then(|| {
        format!("burn-data-parallel needs its own `{feature}` feature to list such devices")
    })
}

/// Lists all devices of the back end that `default` belongs to. `name` is the `Debug` text of `default`.
fn devices_like(default: Device, name: &str) -> Vec<Device> {
    let cards = backends_of(name).find_map(|backend| backend.cards);
    let cards = cards.map_or_else(Vec::new, |cards| cards());
    // Back ends other than CUDA and ROCm can run without a card, on the CPU or a software renderer.
    let needs_card = name.contains("Cube(Cuda") || name.contains("Cube(Hip");
    match cards.is_empty() && !needs_card {
        true => per_core(default),
        false => cards,
    }
}

/// Repeats a CPU device once per core. Any other device spreads its work by itself, and is listed once.
fn per_core(device: Device) -> Vec<Device> {
    let is_cpu = crate::compat::Kind::of(&device).is_cpu();
    vec![device; if is_cpu { cores().min(MAX_REPLICAS) } else { 1 }]
}

#[allow(deprecated, reason = "burn deprecates its whole LibTorch back end")]
pub(crate) fn torch_cpu() -> Option<Device> {
    cfg_select! {
        feature = "tch" => Some(Device::libtorch()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::missing_feature;

    #[test]
    fn a_back_end_enabled_on_burn_alone_is_named_with_its_feature() {
        for (device, feature, is_enabled) in [
            (
                "Cube(Cuda(CudaDevice { index: 0 }))",
                "`cuda`",
                cfg!(feature = "cuda"),
            ),
            (
                "Cube(Hip(AmdDevice { index: 0 }))",
                "`rocm`",
                cfg!(feature = "rocm"),
            ),
            (
                "Cube(Wgpu(WgpuDevice { backend: Metal }))",
                "`metal`",
                cfg!(feature = "wgpu"),
            ),
            (
                "Cube(Wgpu(WgpuDevice { backend: Auto }))",
                "`wgpu`",
                cfg!(feature = "wgpu"),
            ),
        ] {
            let cure = missing_feature(device);
            assert_eq!(cure.is_some_and(|cure| cure.contains(feature)), !is_enabled);
        }
        assert_eq!(missing_feature("Device<Flex(Cpu)>"), None);
    }
}
