//! What the collectives need to know of the links between devices.

use super::Transport;
use super::path::Path;
use super::workers::Inbox;
use crate::compat::Kind;
use crate::device::Endpoint;
use crate::error::Error;

/// The bytes that the network could carry in the fixed latency of one step of a collective among remote workers. It was
/// measured at 200 Mbit/s.
const NETWORK_ROUND: usize = 160 << 10;
/// The bytes that a local bus could carry in the fixed latency of one step of a collective. It is estimated as 100 µs
/// of fences at 10 GB/s.
const BUS_ROUND: usize = 1 << 20;

pub(crate) struct Links {
    /// The latency of one step of a collective, as the bytes that could be sent between two devices in that time.
    pub(crate) round_bytes: usize,
    /// Whether at least one pair of neighbours in the device list can exchange tensors without going through host
    /// memory, as a ring needs. The model's own device is not counted.
    pub(crate) join_neighbours: bool,
}

impl Transport {
    /// Describes the latency and the direct routes among `devices`, so that a collective can choose between a star and
    /// a ring. The first device is the model's own.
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
