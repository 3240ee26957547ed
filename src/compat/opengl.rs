//! Keeping wgpu off OpenGL.
//!
//! Where it finds no Vulkan, Metal or DX12 driver, burn falls back on OpenGL without a word. That has
//! one context, which wgpu locks: used from two threads it panics inside wgpu, and can hang.

use burn::tensor::Device;

/// Fails, with the cure, for a device that would run on OpenGL. It does not open the device.
pub(crate) fn refuse_opengl(device: &Device) -> Result<(), String> {
    if !runs_on_opengl(device) {
        return Ok(());
    }
    let driver = match cfg!(windows) {
        true => "Vulkan or DX12 driver; install the one from your card's maker",
        false => {
            "Vulkan driver; install the one for your card, and the loader (on Debian and Ubuntu, \
             `libvulkan1` with `mesa-vulkan-drivers` or NVIDIA's driver)"
        }
    };
    Err(format!(
        "it would run on OpenGL, which cannot serve several threads, because wgpu finds no {driver}"
    ))
}

#[cfg(feature = "wgpu")]
fn runs_on_opengl(device: &Device) -> bool {
    use std::sync::LazyLock;

    use burn::backend::wgpu::graphics::{AutoGraphicsApi, GraphicsApi, OpenGl};
    use burn::backend::{CubeDevice, DispatchDevice, WgpuBackend, WgpuDeviceKind};

    // Asking starts every driver.
    static FALLS_BACK: LazyLock<bool> =
        LazyLock::new(|| AutoGraphicsApi::backend() == OpenGl::backend());
    let device = device.clone().without_autodiff();
    let DispatchDevice::Cube(CubeDevice::Wgpu(adapter)) = device.as_dispatch() else {
        return false;
    };
    match adapter.backend {
        // The user's own set-up has chosen its API.
        _ if matches!(adapter.kind, WgpuDeviceKind::Existing(_)) => false,
        WgpuBackend::Auto => *FALLS_BACK,
        backend => backend == WgpuBackend::Gl,
    }
}

#[cfg(not(feature = "wgpu"))]
fn runs_on_opengl(_: &Device) -> bool {
    false
}
