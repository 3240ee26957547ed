//! The distinct devices of a call.

use std::collections::BTreeSet;

use crate::compat::Kind;
use crate::device::{Endpoint, distinct};

/// The rank of the module's own device.
pub(crate) const HOME: usize = 0;

/// The home and the replicas' devices, each once. A device's place in that list is its *rank*.
/// Replicas that share a device, such as the cores of a CPU, share a rank.
#[derive(Debug)]
pub(crate) struct Topology {
    pub(crate) devices: Vec<Endpoint>,
    /// The rank of each replica.
    pub(crate) device_of: Vec<usize>,
}

/// Where a part of an update is made: on a device, or on one replica of a CPU.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Owner {
    pub(crate) device: usize,
    /// The replica whose thread does the work. For a home that has no replica, the calling thread does it.
    pub(crate) replica: Option<usize>,
}

impl Topology {
    pub(crate) fn new(home: Endpoint, replicas: &[Endpoint]) -> Self {
        let all = distinct([&home].into_iter().chain(replicas));
        let rank = |replica| all.iter().position(|rank| *rank == replica);
        let device_of = replicas.iter().filter_map(rank).collect();
        let devices = all.into_iter().cloned().collect();
        Self { devices, device_of }
    }

    pub(crate) fn home(&self) -> &Endpoint {
        &self.devices[HOME]
    }

    pub(crate) fn endpoint_of(&self, replica: usize) -> &Endpoint {
        &self.devices[self.device_of[replica]]
    }

    /// Whether the module's own device and all replicas' devices are CUDA cards.
    pub(crate) fn is_on_cards(&self) -> bool {
        self.devices.iter().all(|rank| rank.kind == Kind::Cuda)
    }

    /// Every rank.
    pub(crate) fn all(&self) -> Vec<usize> {
        (0..self.devices.len()).collect()
    }

    /// The home and the devices of `replicas`, in order.
    pub(crate) fn devices_of(&self, replicas: &[usize]) -> Vec<usize> {
        let devices = replicas.iter().map(|&replica| self.device_of[replica]);
        Vec::from_iter(BTreeSet::from_iter(devices.chain([HOME])))
    }

    pub(crate) fn endpoints(&self, devices: &[usize]) -> Vec<Endpoint> {
        devices
            .iter()
            .map(|&rank| self.devices[rank].clone())
            .collect()
    }

    /// The owners of the optimizer's state. A worker is none unless it is the home, so that its loss takes no state
    /// with it. With `only_home`, neither is any other device.
    pub(crate) fn owners(&self, only_home: bool) -> Vec<Owner> {
        let may_own =
            |&rank: &usize| rank == HOME || !(only_home || self.devices[rank].kind == Kind::Remote);
        let devices = (0..self.devices.len()).filter(may_own);
        let mut owners = Vec::from_iter(devices.flat_map(|rank| self.owners_at(rank)));
        if owners.is_empty() {
            owners.push(Owner {
                device: HOME,
                replica: None,
            });
        }
        owners
    }

    /// Each replica of a CPU has cores of its own. On any other device, the first replica works for all.
    pub(crate) fn owners_at(&self, rank: usize) -> Vec<Owner> {
        let most = if self.devices[rank].kind.is_cpu() {
            usize::MAX
        } else {
            1
        };
        let replicas = self.replicas_at(rank).into_iter().take(most);
        replicas
            .map(|replica| Owner {
                device: rank,
                replica: Some(replica),
            })
            .collect()
    }

    pub(crate) fn replicas_at(&self, rank: usize) -> Vec<usize> {
        let replicas = 0..self.device_of.len();
        replicas.filter(|&r| self.device_of[r] == rank).collect()
    }
}
