//! What the collectives need to know of the links between some devices, the home first.

use super::Transport;
use super::path::Path;
use super::workers::Inbox;
use crate::compat::Kind;
use crate::device::Endpoint;
use crate::error::Error;

/// The bytes that a link could carry in the fixed time of one round. The first is measured on
/// 200 Mbit/s links, and the second is an estimate: 100 µs of fences on a 10 GB/s bus.
const NETWORK_ROUND: usize = 160 << 10;
const BUS_ROUND: usize = 1 << 20;

pub(crate) struct Links {
    /// The bytes that one could carry in the fixed time of a round.
    pub(crate) round_bytes: usize,
    /// Whether some pair of neighbours after the home reach each other without the host.
    pub(crate) join_neighbours: bool,
}

impl Transport {
    pub(crate) fn links(&self, devices: &[Endpoint]) -> Result<Links, Error> {
        let workers = Vec::from_iter(devices.iter().filter(|rank| rank.kind == Kind::Remote));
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
