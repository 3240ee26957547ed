//! Devices: finding and checking them, moving a tensor between two, and telling their faults apart.
//!
//! The folders above this one name a device by an `Endpoint`, and the distinct devices of a call by their index in a
//! `Topology`. They move and read tensors through a `Transport`, which picks a safe route for each pair of back ends,
//! puts a deadline on each wait, and turns a failure into an error that names the device.
//!
//! | File or folder | Job |
//! |---|---|
//! | `available`, `gpus`, `list` | finding devices, and `parse_devices` |
//! | `endpoint`, `topology` | one device, and the distinct devices of a call |
//! | `transport`, `drivers` | moving a tensor, and waiting for a device |
//! | `remote` | the connections to workers |
//! | `report` | where the time goes |

mod available;
mod drivers;
mod endpoint;
mod gpus;
mod list;
#[cfg(feature = "remote")]
mod remote;
pub(crate) mod report;
mod topology;
pub(crate) mod transport;

use burn::tensor::Device;

pub use available::available_devices;
pub(crate) use available::{backends_of, torch_cpu};
pub(crate) use endpoint::{Endpoint, distinct};
pub(crate) use gpus::GPU_BACKENDS;
pub use list::parse_devices;
pub(crate) use topology::{HOME, Owner, Topology};

use crate::compat::{Label, refuse_opengl};
use crate::error::{Error, FaultKind, MAX_REPLICAS};
use crate::util::panics::catch;

/// The stack size of this crate's threads. It equals a main thread's on Linux and macOS, so a model that runs on the
/// main thread does not overflow the stack on a replica's thread.
pub(crate) const STACK_BYTES: usize = 8 << 20;

/// The cores that this process may use.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Collects the replicas' devices from an iterator that may be endless. Refuses none, too many, and OpenGL devices.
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

/// Returns an error unless all `devices` have the same default float type.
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
