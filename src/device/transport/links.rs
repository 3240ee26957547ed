//! What the collectives need to know of the links between devices.

use super::Transport;
use super::path::Path;
use super::workers::Inbox;
use crate::compat::Kind;
use crate::device::Endpoint;
use crate::error::Error;

/// The bytes that a network link could carry during the fixed latency of one round, measured on 200 Mbit/s links.
const NETWORK_ROUND: usize = 160 << 10;
/// The bytes that a local bus could carry during one round, estimated from 100 µs of fences at 10 GB/s.
const BUS_ROUND: usize = 1 << 20;

pub(crate) struct Links {
    /// The bytes that a link could carry during the fixed latency of one round of transfers.
    pub(crate) round_bytes: usize,
    /// Whether any two adjacent devices in the list, the home apart, can exchange tensors without going through the
    /// host.
    pub(crate) join_neighbours: bool,
}

impl Transport {
    /// Describes the links between `devices`, of which the first is the home.
    pub(crate) fn links(&self, devices: &[Endpoint]) -> Result<Links, Error> {
        let workers = Vec::from_iter(devices.iter().filter(|it| it.kind == Kind::Remote));
        let mut can_fetch = true;
        for worker in workers.iter().filter(|_| workers.len() > 1) {
            can_fetch &= Inbox::new(self, worker)?.is_some();
        }
        let is_link = |pair: &[Endpoint]| match Path::between(&pair[0], &pair[1]) {
            Path::Host => false,
            Path::Fetch => can_fetch,
            _ => !pair[0].kind.is_cpu(),
        };
        Ok(Links {
            round_bytes: if workers.is_empty() {
                BUS_ROUND
            } else {
                NETWORK_ROUND
            },
            join_neighbours: devices[1..].windows(2).any(is_link),
        })
    }
}
