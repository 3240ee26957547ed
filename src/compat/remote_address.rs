//! The address of a remote device, which burn gives only in the device's printed form.

use derive_more::Display;

use super::unknown_text::unknown_text;

/// The address of a WebSocket worker. It prints without the URL's user name, where people may have put a secret.
#[derive(Clone, Debug, Display, PartialEq)]
#[display("ws://{authority}")]
pub(crate) struct Address {
    pub(crate) name: Option<String>,
    /// The host, and the port if there is one.
    pub(crate) authority: String,
}

impl Address {
    /// Splits `url`, as burn does, into the address and whatever follows the port.
    pub(crate) fn split(url: &str) -> (Self, &str) {
        let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
        let (host, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (name, authority) = host.rsplit_once('@').unzip();
        let name = name.map(str::to_owned);
        let authority = authority.unwrap_or(host).to_owned();
        (Self { name, authority }, path)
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
        Some((Self::split(&url).0, index))
    }
}
