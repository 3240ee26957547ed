//! Ending the waits that have no deadline.
//!
//! The transport's own reads give up at the timeout, and leave the session open, so a worker that was
//! only frozen can go on. But a read in the user's closure has no deadline, nor has a write once the
//! connection's buffers are full. So a thread looks out for both, and if the worker has been silent
//! for the whole timeout, it closes the connection.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::hang_up::hang_up;
use super::pulse::{Pulse, ping, resolve};
use super::worker::Worker;
use crate::error::catch;

const TICK: Duration = Duration::from_millis(250);

/// How long after the timeout it acts, so that a wait with a deadline has ended first.
const GRACE: Duration = Duration::from_secs(1);

pub(super) fn start(worker: Arc<Worker>) {
    let writing = Arc::new(Mutex::new(None));
    let (writer, since) = (worker.clone(), writing.clone());
    thread::spawn(move || write_now_and_then(&writer, &since));
    thread::spawn(move || watch(&worker, &writing));
}

/// A write waits behind any that is stuck. `since` says when the one that is under way began.
fn write_now_and_then(worker: &Worker, since: &Mutex<Option<Instant>>) {
    while !worker.is_replaced.load(Relaxed) {
        thread::sleep(TICK);
        let devices = worker.devices.lock().clone();
        *since.lock() = Some(Instant::now());
        let _ = catch(|| devices.iter().try_for_each(|device| device.flush()));
        *since.lock() = None;
    }
}

fn watch(worker: &Worker, writing: &Mutex<Option<Instant>>) {
    let peers = resolve(&worker.address);
    worker.lifeline.attach(&peers, GRACE);
    let mut silent_since = None;
    while !worker.is_replaced.load(Relaxed) {
        thread::sleep(TICK);
        let (users, timeout) = worker.users.lock().clone();
        // Each wait, with how long it has lasted and how long it may.
        let calls = users.iter().filter_map(Weak::upgrade);
        let calls = calls.filter_map(|calls| Some((calls.longest()?, calls.timeout)));
        let write = writing.lock().map(|since| since.elapsed());
        let waits = Vec::from_iter(calls);
        let mut lengths = waits.iter().map(|(length, _)| *length).chain(write);
        if silent_since.is_none() && !lengths.any(|length| length > TICK) {
            continue;
        }

        let start = Instant::now();
        if ping(&peers, GRACE / 2) != Pulse::Silent {
            silent_since = None;
            continue;
        }
        let silence = silent_since.get_or_insert(start).elapsed();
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
