//! Ending the waits that have no deadline.
//!
//! The transport's own reads give up at the timeout, and leave the session open, so a worker that was
//! only frozen can go on. But a read in the user's closure has no deadline, nor has a write once the
//! connection's buffers are full. So a thread looks out for both, and if the worker has been silent
//! for the whole timeout, it closes the connection.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use burn::tensor::Device;
use parking_lot::Mutex;

use super::hang_up::hang_up;
use super::pulse::{Lifeline, is_silent, resolve};
use super::worker::answers;
use crate::compat::Address;
use crate::device::transport::{Calls, DEFAULT_TIMEOUT};
use crate::error::FaultKind;
use crate::util::panics::catch;

const TICK: Duration = Duration::from_millis(250);

/// How long after the timeout the watchdog thread disconnects a silent remote worker. The delay lets waits that have
/// their own deadline end first.
const GRACE: Duration = Duration::from_secs(1);

/// How often the watchdog thread pings an idle remote worker. burn drops a connection whose keep-alives go unanswered
/// for 15 s or more, and pings at this interval notice the silence before that.
const BETWEEN_IDLE_LOOKS: Duration = Duration::from_secs(3);
const LONG_SILENCE: Duration = Duration::from_secs(8);

/// What the watchdog threads know of one remote worker. They disconnect it if it stays silent past the timeout.
#[derive(Default)]
pub(super) struct Watched {
    /// The worker's devices that users hold, each a connection of its own. The list is empty until connecting succeeds.
    pub(super) devices: Mutex<Vec<Device>>,
    /// Set once a connection to the worker has been found closed, and the worker is dialled afresh. It stops the
    /// threads that watch the old connections.
    pub(super) is_replaced: AtomicBool,
    lifeline: Lifeline,
    /// For each `DataParallel` that uses this worker, its timeout and the start times of its calls in progress.
    users: Mutex<Vec<Weak<Calls>>>,
    /// The timeout of the `DataParallel` that most recently began to use this worker.
    timeout: Mutex<Option<Duration>>,
    /// When the periodic flush that detects a stuck connection to the worker began, or `None` between flushes.
    writing: Mutex<Option<Instant>>,
    was_hung_up: AtomicBool,
    /// Whether the worker has ignored pings for longer than `LONG_SILENCE` since its devices last answered a read. If a
    /// connection then closes, the network is blamed.
    was_cut_off: AtomicBool,
}

impl Watched {
    /// Adds `new` to the watched devices of the worker at `address`. The first call starts the two threads that detect
    /// a stuck or silent worker.
    pub(super) fn add_devices(self: &Arc<Self>, address: &Address, new: &[Device]) {
        let mut devices = self.devices.lock();
        if devices.is_empty() {
            let (writer, watcher, address) = (self.clone(), self.clone(), address.clone());
            thread::spawn(move || write_now_and_then(&writer));
            thread::spawn(move || watch(&watcher, &address));
        }
        let new = Vec::from_iter(new.iter().filter(|new| !devices.contains(new)).cloned());
        devices.extend(new);
    }

    /// Applies a `DataParallel`'s timeout to this worker, so that neither that model's `calls` in progress nor the drop
    /// of a tensor can wait for the worker for ever.
    pub(super) fn add_calls(&self, calls: &Arc<Calls>) {
        *self.timeout.lock() = Some(calls.timeout);
        let mut all = self.users.lock();
        all.retain(|calls| calls.strong_count() > 0);
        all.push(Arc::downgrade(calls));
    }

    /// Returns why a connection to this worker has closed, or `None` if the worker's process has simply died.
    pub(super) fn why_closed(&self) -> Option<(FaultKind, String)> {
        if self.was_hung_up.load(Relaxed) {
            let timeout = self.timeout.lock().unwrap_or(DEFAULT_TIMEOUT);
            let message = format!("it did not answer within {timeout:?}, so it was disconnected");
            return Some((FaultKind::Lost, message));
        }
        if self.was_cut_off.load(Relaxed) {
            let message = "it was cut off for so long that its connection has closed".to_owned();
            return Some((FaultKind::Lost, message));
        }
        let message = "an operation panicked there, which closed its session".to_owned();
        (self.lifeline.holds()).then_some((FaultKind::Panicked, message))
    }
}

/// Periodically flushes the worker's connections. A flush waits behind any stuck write, so its duration reveals one.
fn write_now_and_then(worker: &Watched) {
    while !worker.is_replaced.load(Relaxed) {
        thread::sleep(TICK);
        let devices = worker.devices.lock().clone();
        *worker.writing.lock() = Some(Instant::now());
        let _ = catch(|| devices.iter().try_for_each(|device| device.flush()));
        *worker.writing.lock() = None;
    }
}

fn watch(worker: &Watched, address: &Address) {
    let peers = resolve(address);
    worker.lifeline.attach(&peers, GRACE);
    let (mut silent_since, mut looked) = (None, Instant::now());
    while !worker.is_replaced.load(Relaxed) {
        thread::sleep(TICK);
        let users = worker.users.lock().clone();
        let timeout = worker.timeout.lock().unwrap_or(DEFAULT_TIMEOUT);
        // For each model that uses this worker, find how long its oldest running call has lasted, and its timeout.
        let calls = users.iter().filter_map(Weak::upgrade);
        let calls = calls.filter_map(|calls| {
            let oldest = calls.starts.lock().iter().find_map(Weak::upgrade)?;
            Some((oldest.elapsed(), calls.timeout))
        });
        let write = worker.writing.lock().map(|since| since.elapsed());
        let waits = Vec::from_iter(calls);
        let mut lengths = waits.iter().map(|(length, _)| *length).chain(write);
        if silent_since.is_none()
            && looked.elapsed() < BETWEEN_IDLE_LOOKS
            && !lengths.any(|length| length > TICK)
        {
            continue;
        }

        looked = Instant::now();
        if !is_silent(&peers, GRACE / 2) {
            silent_since = None;
            let devices = || worker.devices.lock().clone();
            if worker.was_cut_off.load(Relaxed)
                && waits.is_empty()
                && devices().iter().all(|device| answers(device) == Ok(true))
            {
                worker.was_cut_off.store(false, Relaxed);
            }
            continue;
        }
        let silence = silent_since.get_or_insert(looked).elapsed();
        worker.was_cut_off.fetch_or(silence > LONG_SILENCE, Relaxed);
        let is_due = |timeout: Duration| silence > timeout;
        let is_overdue = |&(length, timeout): &(Duration, Duration)| {
            is_due(timeout) && length > timeout.saturating_add(GRACE)
        };
        if waits.iter().any(is_overdue) || (write > Some(GRACE) && is_due(timeout)) {
            worker.was_hung_up.store(true, Relaxed);
            hang_up(&peers);
            silent_since = None;
        }
    }
    worker.lifeline.cut();
}
