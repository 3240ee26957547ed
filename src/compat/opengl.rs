//! Keeping wgpu off OpenGL.
//!
//! Where it finds no Vulkan, Metal or DX12 driver, burn silently falls back on OpenGL. OpenGL has one context, which
//! wgpu locks: using it from two threads panics inside wgpu, and can hang.

use burn::tensor::Device;

/// Returns an error that names the driver to install if `device` would run on OpenGL. It does not open the device.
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

    // The answer is cached, because asking wgpu for its default API starts every graphics driver.
    static FALLS_BACK: LazyLock<bool> =
        LazyLock::new(|| AutoGraphicsApi::backend() == OpenGl::backend());
    let device = device.clone().without_autodiff();
    let DispatchDevice::Cube(CubeDevice::Wgpu(adapter)) = device.as_dispatch() else {
        return false;
    };
    match adapter.backend {
        // A device that the user has set up has the graphics API that the user chose, so it is not refused.
        _ if matches!(adapter.kind, WgpuDeviceKind::Existing(_)) => false,
        WgpuBackend::Auto => *FALLS_BACK,
        backend => backend == WgpuBackend::Gl,
    }
}

#[cfg(not(feature = "wgpu"))]
fn runs_on_opengl(_: &Device) -> bool {
    false
}
