//! Tracking which replicas' devices are lost, and searching for them until they return.
//!
//! Inference skips lost replicas. A training call never does, since it has to report a missing device, and recovery
//! uses only the search. A restarted worker is another endpoint, so its return begins a new *epoch*, and a call uses
//! only the replicas that were known in the call's own epoch.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::RwLock;

use super::Transport;
use super::driver::Pending;
use crate::device::{Endpoint, distinct};
use crate::util::panics::catch;

const BETWEEN_LOOKS: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct Health(RwLock<Vec<ReplicaHealth>>);

#[derive(Debug)]
struct ReplicaHealth {
    endpoint: Endpoint,
    /// The number of worker restarts that had been seen when the replica got this device. A call that began at a lower
    /// number does not know the device, and must not use this replica.
    since: u64,
    status: Status,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Well,
    Lost,
    /// The replica's device is lost, and a thread is searching for it.
    Sought,
}

impl Health {
    pub(super) fn new(replicas: &[Endpoint]) -> Self {
        let replica = |endpoint: &Endpoint| ReplicaHealth {
            endpoint: endpoint.clone(),
            since: 0,
            status: Status::Well,
        };
        Self(RwLock::new(replicas.iter().map(replica).collect()))
    }

    pub(crate) fn epoch(&self) -> u64 {
        latest_epoch(&self.0.read())
    }

    /// Returns the current device of each replica, and the version of that list, which grows each time that a restarted
    /// worker rejoins.
    pub(crate) fn endpoints(&self) -> (Vec<Endpoint>, u64) {
        let all = self.0.read();
        let endpoints = all.iter().map(|replica| replica.endpoint.clone());
        (endpoints.collect(), latest_epoch(&all))
    }

    pub(crate) fn since(&self, replica: usize) -> u64 {
        self.0.read()[replica].since
    }

    pub(crate) fn is_usable(&self, replica: usize, epoch: u64) -> bool {
        let ReplicaHealth { since, status, .. } = self.0.read()[replica];
        status == Status::Well && since <= epoch
    }

    /// Returns the device of `replica`, or `None` if that device is lost.
    pub(crate) fn present(&self, replica: usize) -> Option<Endpoint> {
        let replica = &self.0.read()[replica];
        (replica.status == Status::Well).then(|| replica.endpoint.clone())
    }

    pub(super) fn has(&self, endpoint: &Endpoint) -> bool {
        self.any(|replica| replica.endpoint == *endpoint)
    }

    fn any(&self, is_meant: impl Fn(&ReplicaHealth) -> bool) -> bool {
        self.0.read().iter().any(is_meant)
    }

    pub(crate) fn mark_lost(&self, endpoint: &Endpoint) {
        self.change(endpoint, Status::Well, Status::Lost);
    }

    /// Changes the status of the replicas on `endpoint` from `from` to `to`, and returns whether any replica changed.
    fn change(&self, endpoint: &Endpoint, from: Status, to: Status) -> bool {
        let mut all = self.0.write();
        let there = all
            .iter_mut()
            .filter(|replica| replica.endpoint == *endpoint && replica.status == from);
        there.map(|replica| replica.status = to).count() > 0
    }

    fn lost(&self) -> Vec<Endpoint> {
        let all = self.0.read();
        let lost = all.iter().filter(|replica| replica.status != Status::Well);
        let lost = distinct(lost.map(|replica| &replica.endpoint));
        lost.into_iter().cloned().collect()
    }

    fn take_back(&self, lost: &Endpoint, found: &Endpoint) {
        let mut all = self.0.write();
        let next = latest_epoch(&all) + 1;
        for replica in all.iter_mut().filter(|replica| replica.endpoint == *lost) {
            replica.status = Status::Well;
            if found != lost {
                (replica.endpoint, replica.since) = (found.clone(), next);
            }
        }
    }
}

fn latest_epoch(all: &[ReplicaHealth]) -> u64 {
    all.iter().map(|replica| replica.since).max().unwrap_or(0)
}

impl Transport {
    /// Starts a thread that searches for each newly lost device. If all devices are lost, also tries once to reconnect
    /// to each before it returns.
    pub(crate) fn look_for_lost(self: &Arc<Self>) {
        let is_none_left = !self.health.any(|replica| replica.status == Status::Well);
        for lost in self.health.lost() {
            if self.health.change(&lost, Status::Lost, Status::Sought) {
                let (transport, lost) = (Arc::downgrade(self), lost.clone());
                thread::spawn(move || search(&transport, &lost));
            }
            if is_none_left {
                self.redial(&lost);
            }
        }
    }

    fn redial(&self, lost: &Endpoint) {
        if let Ok(Some(found)) = catch(|| self.network_of(lost)?.connector.reconnect(lost)) {
            self.watch(&found);
            self.health.take_back(lost, &found);
        }
    }
}

/// Polls the device `lost` until it answers, a restarted worker has replaced it, or the model is dropped.
fn search(transport: &Weak<Transport>, lost: &Endpoint) {
    // One tiny test read is started and then polled, since further reads would pile up in a silent device's queue.
    let start = |transport: Arc<Transport>| catch(|| transport.drivers.devices.probe(lost)).ok();
    let mut probe = transport.upgrade().and_then(start);
    let is_sought = |it: &ReplicaHealth| it.endpoint == *lost && it.status == Status::Sought;
    while let Some(transport) = transport.upgrade().filter(|it| it.health.any(is_sought)) {
        let poll = |probe: &mut Pending| catch(|| probe(Duration::ZERO)).flatten();
        match probe.as_mut().map(poll) {
            Some(Ok(Some(_))) => return transport.health.take_back(lost, lost),
            Some(Ok(None)) => {}
            // A local card does not come back without a new process.
            _ if !lost.name.starts_with("ws://") => return,
            _ => probe = None,
        }
        transport.redial(lost);
        drop(transport);
        thread::sleep(BETWEEN_LOOKS);
    }
}
