//! Reconnecting to a worker under an address that burn has never seen.
//!
//! burn keeps a session per address for the life of the process, and a worker keeps a channel per
//! address to each of its peers. Both are kept when they have died or are stuck, so a worker that
//! has been restarted could never be reached again. But burn takes the user name in
//! `ws://name@host:port` for a part of the address, and ignores it when it dials. So each connection
//! is made under a random name.

use burn::tensor::Device;

use crate::compat::Address;

impl Address {
    /// Returns the address of the worker that has `device`, and the device's index on that worker.
    pub(super) fn of(device: &Device) -> Option<(Self, usize)> {
        Self::in_printed(&format!("{device:?}"))
    }

    /// Returns this address with a new random user name, so that burn opens a fresh connection to the same worker.
    pub(super) fn renamed(&self) -> Self {
        Self {
            name: Some(format!("{:x}", burn::module::ParamId::new().val())),
            ..self.clone()
        }
    }

    /// Returns the URL by which burn connects to this worker. Unlike the `Display` text, it includes the user name.
    pub(super) fn url(&self) -> String {
        match &self.name {
            Some(name) => format!("ws://{name}@{}", self.authority),
            None => self.to_string(),
        }
    }
}
