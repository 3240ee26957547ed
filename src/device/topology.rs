//! The distinct devices of a call.

use itertools::Itertools;

use crate::compat::Kind;
use crate::device::{Endpoint, distinct};

/// The index of the model's own device, which is always first in a `Topology`'s list of devices.
pub(crate) const HOME: usize = 0;

/// The distinct devices of a data-parallel call: the model's own device, and then the replicas' devices. Other code
/// names a device by its index in this list. Replicas on one device, such as a CPU, share an index.
#[derive(Debug)]
pub(crate) struct Topology {
    pub(crate) devices: Vec<Endpoint>,
    /// For each replica, the index of its device in `devices`.
    pub(crate) device_of: Vec<usize>,
}

/// A device, or one replica of a CPU, that keeps a shard of the optimizer state and updates those weights.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Owner {
    pub(crate) device: usize,
    /// The replica whose thread runs the optimizer's update. `None` means the calling thread, which updates on the
    /// model's own device if no replica is there.
    pub(crate) replica: Option<usize>,
}

impl Topology {
    pub(crate) fn new(home: Endpoint, replicas: &[Endpoint]) -> Self {
        let all = distinct([&home].into_iter().chain(replicas));
        let index_of = |replica| all.iter().position(|endpoint| *endpoint == replica);
        let device_of = replicas.iter().filter_map(index_of).collect();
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
        self.devices.iter().all(|it| it.kind == Kind::Cuda)
    }

    /// Returns the index of every device.
    pub(crate) fn all(&self) -> Vec<usize> {
        (0..self.devices.len()).collect()
    }

    /// Returns the indices of the model's own device and of the devices of `replicas`, sorted and without duplicates.
    pub(crate) fn devices_of(&self, replicas: &[usize]) -> Vec<usize> {
        let devices = replicas.iter().map(|&replica| self.device_of[replica]);
        devices.chain([HOME]).sorted().dedup().collect()
    }

    pub(crate) fn endpoints(&self, devices: &[usize]) -> Vec<Endpoint> {
        devices.iter().map(|&at| self.devices[at].clone()).collect()
    }

    /// Returns the devices and CPU replicas among which the optimizer's state is sharded. A remote worker is left out
    /// unless the model itself is on it, so that losing a worker loses no state. With `only_home`, only the model's own
    /// device is used.
    pub(crate) fn owners(&self, only_home: bool) -> Vec<Owner> {
        let is_remote = |device: usize| self.devices[device].kind == Kind::Remote;
        let may_own = |&device: &usize| device == HOME || !(only_home || is_remote(device));
        let devices = (0..self.devices.len()).filter(may_own);
        let mut owners = Vec::from_iter(devices.flat_map(|device| self.owners_at(device)));
        if owners.is_empty() {
            owners.push(Owner {
                device: HOME,
                replica: None,
            });
        }
        owners
    }

    /// Returns the replicas on `device` that each keep a shard of the optimizer's state: every replica of a CPU, since
    /// each has cores of its own, and only the first replica of any other device.
    pub(crate) fn owners_at(&self, device: usize) -> Vec<Owner> {
        let is_cpu = self.devices[device].kind.is_cpu();
        let most = if is_cpu { usize::MAX } else { 1 };
        let replicas = self.replicas_at(device).into_iter().take(most).map(Some);
        replicas.map(|replica| Owner { device, replica }).collect()
    }

    pub(crate) fn replicas_at(&self, device: usize) -> Vec<usize> {
        Vec::from_iter(self.device_of.iter().positions(|&own| own == device))
    }
}
