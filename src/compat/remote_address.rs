//! The address of a remote device, which burn gives only in the device's printed form.

use std::fmt;

use super::unknown_text::unknown_text;

/// The address of a WebSocket worker. It prints without the URL's user name, where people may have put a secret.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Address {
    pub(crate) name: Option<String>,
    /// The host, and the port if there is one.
    pub(crate) authority: String,
}

impl Address {
    /// Parses `url` as burn does, keeping only the user name, the host and the port.
    pub(crate) fn parse(url: &str) -> Self {
        let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
        let rest = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let (name, authority) = rest.rsplit_once('@').unzip();
        Self {
            name: name.map(str::to_owned),
            authority: authority.unwrap_or(rest).to_owned(),
        }
    }

    /// Parses the `Debug` text of a device into its worker's address and its index on that worker. Returns `None`
    /// unless the device is reached by WebSocket.
    pub(crate) fn in_printed(device: &str) -> Option<(Self, usize)> {
        // The device's text is left out of the panic message, since it may hold a secret.
        let read =
            || Self::read(device).unwrap_or_else(|| unknown_text("the address", "Remote(..)"));
        (device.contains("Remote(") && !device.contains("Iroh")).then(read)
    }

    fn read(device: &str) -> Option<(Self, usize)> {
        let field = |name, end| Some(device.split_once(name)?.1.split_once(end)?.0);
        let mut url = field("host: \"", '"')?.to_owned();
        url.extend(field("port: Some(", ')').map(|port| format!(":{port}")));
        let index = field("device_index: ", ',')?.parse().ok()?;
        Some((Self::parse(&url), index))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ws://{}", self.authority)
    }
}
