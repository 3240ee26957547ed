//! The state of the fake devices, and how time, faults and reads change it.
//!
//! A card has a stream per thread. A worker works in order, is
//! blocked while it fetches, and loses its session if it uses a tensor whose fetch has failed.

use std::collections::{BTreeSet, HashSet};

use std::time::{Duration, Instant};

use burn::tensor::StreamId;

use super::Call;

const NO_MEMORY: &str = "can't allocate buffer of size: 512";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    OutOfMemory,
    /// One more read succeeds, and then the device is out of memory.
    OutOfMemoryAfterOneRead,
    /// A read of more than one number takes this long, and then fails for lack of memory.
    NoRoomForLargeReads(Duration),
    Dead,
    Silent,
    /// An operation has panicked on the worker, which closes the session.
    Panicked,
    /// Each read takes this long.
    Slow(Duration),
    /// The worker misses the next request for one of its tensors, until it offers another.
    LostWakeup,
}

#[derive(Debug, Default)]
pub(super) struct FakeDevice {
    pub(super) fault: Option<Fault>,
    /// The streams with work that has not been waited for.
    pub(super) queued: HashSet<StreamId>,
    /// The queued streams that ran a replica's closure.
    pub(super) computing: HashSet<StreamId>,
    /// The worker that this device is blocked on.
    pub(super) fetching_from: Option<usize>,
    /// Whether this device tried to fetch a tensor from a worker that had died. The tensor then has no data, so any
    /// further use of the device is recorded as a broken rule.
    pub(super) fetch_failed: bool,
    /// Whether a read from this device has succeeded since its last computation or fetch. Only such a read proves that
    /// a fetched tensor has arrived, so a worker must not take the tensor before it.
    pub(super) has_answered: bool,
    /// The worker on which this device is an additional session, if it is one.
    pub(super) worker: Option<usize>,
    /// For an inbox: the session that has yet to answer after a hand-over.
    pub(super) taker: Option<usize>,
    /// For a dead worker: whether a new process listens in its place.
    pub(super) is_restarted: bool,
}

/// A read that has begun.
pub(super) struct Request {
    pub(super) device: usize,
    pub(super) stream: StreamId,
    pub(super) start: Instant,
    pub(super) bytes: usize,
    pub(super) is_behind_fetch: bool,
    pub(super) is_probe: bool,
}

#[derive(Debug, Default)]
pub(crate) struct World {
    pub(super) devices: Vec<FakeDevice>,
    /// After so many more moments, this device gets this fault.
    pub(crate) countdown: Option<(usize, usize, Fault)>,
    pub(crate) calls: Vec<Call>,
    pub(crate) reads_by_replicas: usize,
    pub(crate) refuses_inboxes: bool,
    pub(crate) message_bytes: Option<usize>,
    pub(super) breaches: BTreeSet<&'static str>,
}

impl World {
    pub(super) fn tick(&mut self) {
        match &mut self.countdown {
            Some((0, device, fault)) => {
                self.devices[*device].fault = Some(*fault);
                self.countdown = None;
            }
            Some((moments, ..)) => *moments -= 1,
            None => {}
        }
    }

    pub(super) fn use_device(&mut self, id: usize) {
        if self.devices[id].fetch_failed {
            self.breaches
                .insert("a worker uses a tensor whose fetch has failed");
        }
    }

    /// The device that `id` is a session of.
    pub(super) fn host(&self, id: usize) -> usize {
        self.devices[id].worker.unwrap_or(id)
    }

    pub(super) fn hand_over(&mut self, inbox: usize, taker: usize) {
        if !self.devices[inbox].has_answered {
            (self.breaches).insert("a worker takes over what may never have come to its inbox");
        }
        self.devices[inbox].taker = Some(taker);
    }

    pub(super) fn fetch(&mut self, from: usize, to: usize) {
        let host = self.host(from);
        let was_blocked = self.devices[to]
            .fetching_from
            .take_if(|source| *source == host)
            .is_some();
        if self.devices[to].worker.is_none() {
            (self.breaches).insert("a session that is no inbox fetches, so a peer can end it");
        }
        if self.devices[to].taker.is_some() {
            (self.breaches).insert("an inbox may close before its worker has taken over");
        }
        self.devices[to].has_answered = false;
        let from = self.host(from);
        match self.devices[from].fault {
            Some(Fault::LostWakeup) if was_blocked => self.devices[from].fault = None,
            Some(Fault::LostWakeup | Fault::Silent | Fault::Panicked) => {
                self.devices[to].fetching_from = Some(from);
            }
            _ => {}
        }
        // The source may die with the transfer under way.
        self.tick();
        if self.devices[from].fault == Some(Fault::Dead) {
            self.devices[to].fetch_failed = true;
        }
    }

    /// Whether a read has ended.
    pub(super) fn answers(&mut self, read: &Request) -> Result<bool, String> {
        let (id, stream, start) = (read.device, read.stream, read.start);

        let fault = self.devices[self.host(id)].fault;
        let device = &mut self.devices[id];
        match fault {
            _ if device.worker.is_some() && device.fetch_failed => {
                return Err("the inbox has closed".to_owned());
            }
            Some(Fault::Dead | Fault::Panicked) => return Err("no answer".to_owned()),
            Some(Fault::OutOfMemory) if !read.is_probe => {
                return Err(NO_MEMORY.to_owned());
            }
            Some(Fault::OutOfMemoryAfterOneRead) => device.fault = Some(Fault::OutOfMemory),
            Some(Fault::NoRoomForLargeReads(delay)) if read.bytes > 8 => {
                return match start.elapsed() < delay {
                    true => Ok(false),
                    false => Err(NO_MEMORY.to_owned()),
                };
            }
            Some(Fault::Silent) => return Ok(false),
            Some(Fault::Slow(delay)) if start.elapsed() < delay => return Ok(false),
            _ if read.is_behind_fetch && device.fetching_from.is_some() => return Ok(false),
            _ => {}
        }
        device.has_answered = true;
        device.queued.remove(&stream);
        device.computing.remove(&stream);
        for inbox in &mut self.devices {
            inbox.taker.take_if(|taker| *taker == id);
        }
        Ok(true)
    }
}
