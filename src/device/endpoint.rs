//! A device as the transport sees it.

use std::sync::Arc;

use burn::tensor::Device;

use crate::compat::{Kind, Label};
use crate::error::{Error, FaultKind};

/// A device without autodiff, with the class of its back end (such as CPU, CUDA or remote) and its name in errors.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Endpoint {
    pub(crate) device: Device,
    pub(crate) kind: Kind,
    /// The device's name in errors. A restarted worker keeps its name, though it is another `Device`.
    pub(crate) name: Arc<str>,
}

impl Endpoint {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            device: device.clone().without_autodiff(),
            kind: Kind::of(device),
            name: Label(device).to_string().into(),
        }
    }

    pub(crate) fn fault(&self, kind: FaultKind, message: impl Into<String>) -> Error {
        Error::Device {
            device: Box::new(self.device.clone()),
            name: self.name.to_string(),
            kind,
            message: message.into(),
        }
    }

    /// Whether `error` is a fault of this device.
    pub(crate) fn is_blamed_by(&self, error: &Error) -> bool {
        matches!(error, Error::Device { device, name, .. } if **device == self.device && **name == *self.name)
    }
}

/// Removes duplicates from `endpoints`, keeping the order of first appearance.
pub(crate) fn distinct<'a>(endpoints: impl IntoIterator<Item = &'a Endpoint>) -> Vec<&'a Endpoint> {
    let mut seen = Vec::new();
    for endpoint in endpoints {
        if !seen.contains(&endpoint) {
            seen.push(endpoint);
        }
    }
    seen
}
