//! What the collectives need to know of the links between devices.

use super::Transport;
use super::path::Path;
use super::workers::Inbox;
use crate::compat::Kind;
use crate::device::Endpoint;
use crate::error::Error;

impl Transport {
    /// Whether at least one pair of neighbours in `devices` can exchange tensors without going through host memory, as
    /// a ring needs. The first device is the model's own, and is not counted.
    pub(crate) fn joins_neighbours(&self, devices: &[Endpoint]) -> Result<bool, Error> {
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
        Ok(devices[1..].windows(2).any(is_link))
    }
}
