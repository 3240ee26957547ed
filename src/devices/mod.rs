//! Finding and checking devices.

mod available;
mod endpoint;
mod gpus;

use burn::tensor::Device;

pub use available::available_devices;
pub(crate) use available::{backends_of, torch_cpu};
pub(crate) use endpoint::{Endpoint, distinct};
pub(crate) use gpus::GPU_BACKENDS;

use crate::compat::{Label, refuse_opengl};
use crate::error::{Error, FaultKind, MAX_REPLICAS};
use crate::panics::catch;

/// What a main thread has on Linux and macOS, so that a model which runs bare runs here too.
pub(crate) const STACK_BYTES: usize = 8 << 20;

/// The cores that this process may use.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Collects a list of replica devices, which may be endless, and checks it.
pub(crate) fn collect(devices: impl IntoIterator<Item = Device>) -> Result<Vec<Device>, Error> {
    let devices: Vec<_> = devices.into_iter().take(MAX_REPLICAS + 1).collect();
    for device in &devices {
        refuse_opengl(device)
            .map_err(|reason| Error::config(format!("cannot use {}: {reason}", Label(device))))?;
    }
    match devices.len() {
        0 => Err(Error::NoDevices),
        1..=MAX_REPLICAS => Ok(devices),
        _ => Err(Error::TooManyDevices),
    }
}

/// Refuses devices on which `Tensor::zeros` and its like would give different types.
pub(crate) fn check_float_types(devices: &[Device]) -> Result<(), Error> {
    let float_type = |device: &Device| {
        catch(|| device.settings().float_dtype)
            .map_err(|text| Endpoint::new(device).fault(FaultKind::Lost, text))
    };
    for pair in devices.windows(2) {
        let (first, second) = (float_type(&pair[0])?, float_type(&pair[1])?);
        if first != second {
            return Err(Error::config(format!(
                "the default float type is {first:?} on {} but {second:?} on {}; give every \
                 device the same one with `Device::configure`",
                Label(&pair[0]),
                Label(&pair[1]),
            )));
        }
    }
    Ok(())
}
