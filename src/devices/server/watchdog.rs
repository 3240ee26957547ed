//! Ending the waits that have no deadline.
//!
//! The transport's own reads give up at the timeout, and leave the session open, so a server that was
//! only frozen can go on. But a read in the user's closure has no deadline, nor has a write once the
//! connection's buffers are full. So a thread looks out for both, and if the server has been silent
//! for the whole timeout, it closes the connection.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Server;
use super::pulse::{Pulse, ping, resolve};
use crate::compat::hang_up;
use crate::error::catch;

const TICK: Duration = Duration::from_millis(250);

/// How long after the timeout it acts, so that a wait with a deadline has ended first.
const GRACE: Duration = Duration::from_secs(1);

pub(super) fn start(server: Arc<Server>) {
    let writing = Arc::new(Mutex::new(None));
    let (writer, since) = (server.clone(), writing.clone());
    thread::spawn(move || write_now_and_then(&writer, &since));
    thread::spawn(move || watch(&server, &writing));
}

/// A write waits behind any that is stuck. `since` says when the one that is under way began.
fn write_now_and_then(server: &Server, since: &Mutex<Option<Instant>>) {
    while !server.is_replaced.load(Relaxed) {
        thread::sleep(TICK);
        let devices = server.devices.lock().clone();
        *since.lock() = Some(Instant::now());
        let _ = catch(|| devices.iter().try_for_each(|device| device.flush()));
        *since.lock() = None;
    }
}

fn watch(server: &Server, writing: &Mutex<Option<Instant>>) {
    let peers = resolve(&server.address);
    server.lifeline.attach(&peers, GRACE);
    let mut silent_since = None;
    while !server.is_replaced.load(Relaxed) {
        thread::sleep(TICK);
        let (users, timeout) = server.users.lock().clone();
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
            server.was_hung_up.store(true, Relaxed);
            hang_up(&peers);
            silent_since = None;
        }
    }
    server.lifeline.cut();
}
