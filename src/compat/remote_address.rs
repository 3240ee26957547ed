//! The address of a remote device, and making one that burn has never seen.
//!
//! burn keeps a session per address for the life of the process, and a server keeps a channel per
//! address to each of its peers. Both are kept when they have died or are stuck, so a worker that
//! has been restarted could never be reached again. But burn takes the user name in
//! `ws://name@host:port` for a part of the address, and ignores it when it dials. So each connection
//! is made under a random name.
//!
//! burn does not give a device's address, other than in its printed form.

use std::fmt;

use burn::tensor::Device;

/// Where a WebSocket server is. It prints without the name, where people may have put a secret.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Address {
    name: Option<String>,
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

    /// The server of `device`, and its number there.
    pub(crate) fn of(device: &Device) -> Option<(Self, usize)> {
        Self::in_printed(&format!("{device:?}"))
    }

    pub(crate) fn in_printed(device: &str) -> Option<(Self, usize)> {
        let field = |name, end| Some(device.split_once(name)?.1.split_once(end)?.0);
        let mut url = field("scheme: \"ws\", host: \"", '"')?.to_owned();
        url.extend(field("port: Some(", ')').map(|port| format!(":{port}")));
        let index = field("device_index: ", ',')?.parse().ok()?;
        Some((Self::parse(&url), index))
    }
}

#[cfg(feature = "remote")]
impl Address {
    /// The same server, under a name that no process has used.
    pub(crate) fn renamed(&self) -> Self {
        Self {
            name: Some(format!("{:x}", burn::module::ParamId::new().val())),
            ..self.clone()
        }
    }

    /// What burn is given.
    pub(crate) fn url(&self) -> String {
        match &self.name {
            Some(name) => format!("ws://{name}@{}", self.authority),
            None => self.to_string(),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ws://{}", self.authority)
    }
}
