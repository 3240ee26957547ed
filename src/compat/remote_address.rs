//! The address of a remote device, which burn gives only in the device's printed form.

use std::fmt;

/// Where a WebSocket worker is. It prints without the name, where people may have put a secret.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Address {
    pub(crate) name: Option<String>,
    /// The host, and the port if there is one.
    pub(crate) authority: String,
}

impl Address {
    /// `url` as burn reads it.
    pub(crate) fn parse(url: &str) -> Self {
        let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
        let rest = rest.split(['/', '?', '#']).next().unwrap_or_default();
        let (name, authority) = rest.rsplit_once('@').unzip();
        Self {
            name: name.map(str::to_owned),
            authority: authority.unwrap_or(rest).to_owned(),
        }
    }

    pub(crate) fn in_printed(device: &str) -> Option<(Self, usize)> {
        let field = |name, end| Some(device.split_once(name)?.1.split_once(end)?.0);
        let mut url = field("scheme: \"ws\", host: \"", '"')?.to_owned();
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
