//! Tests that need emulated cards, since they set the cards' memory, take NCCL away or read the driver's counters.

mod budget;
mod digits;
#[cfg(feature = "mpi")]
mod faults;
#[cfg(feature = "mpi")]
mod group;
mod memory;
mod routes;

use std::collections::HashMap;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

/// The setting without which a process has no counters.
const COUNTING: (&str, &str) = ("EMULATED_COUNTERS", "1");

/// The emulator's counters for one card, by name.
type Counters = HashMap<String, u64>;

/// The counters of each card that this process has opened.
fn counters() -> Vec<Counters> {
    let name = format!("emulated-cards-{}", std::process::id());
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).unwrap());
    let text = std::io::read_to_string(socket.unwrap()).unwrap();
    let counter = |word: &str| {
        word.split_once('=')
            .map(|(name, value)| (name.to_owned(), value.parse().unwrap()))
    };
    let card = |line: &str| line.split(' ').filter_map(counter).collect();
    text.lines().map(card).collect()
}

/// What `work` adds to the counters of each card.
fn cost_of(work: impl FnOnce()) -> Vec<Counters> {
    let before = counters();
    work();
    let mut after = counters();
    for (after, before) in after.iter_mut().zip(before) {
        for (name, value) in after {
            *value = value.saturating_sub(before[name]);
        }
    }
    after
}
