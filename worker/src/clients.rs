//! Knowing when the trainers that a server has had are all gone.
//!
//! burn numbers the tensors that pass between two sessions from 0 in each trainer, but matches the numbers
//! across the whole server. A killed trainer can leave a session that waits for one of them for ever, and that
//! session would take a later trainer's tensor. So a trainer knocks before it connects, and if nobody else is
//! connected, it gets a new server.

use std::collections::HashSet;
use std::sync::Mutex;

/// The ports from which one server's sessions have been opened.
#[derive(Default)]
pub(crate) struct Clients(Mutex<HashSet<u16>>);

impl Clients {
    pub(crate) fn add(&self, port: u16) {
        self.0.lock().unwrap().insert(port);
    }

    /// Whether this server has had clients, and none of them is still connected to its port `own`.
    ///
    /// A stuck session never notices that its connection has closed, so the system is asked. Only Linux tells.
    pub(crate) fn have_all_left(&self, own: u16) -> bool {
        let ports = self.0.lock().unwrap();
        let is_connected = |line: &str| {
            const ESTABLISHED: &str = "01";
            let port = |address: &str| u16::from_str_radix(address.rsplit(':').next()?, 16).ok();
            let fields = Vec::from_iter(line.split_whitespace());
            matches!(fields[..], [_, local, peer, ESTABLISHED, ..]
                if port(local) == Some(own) && port(peer).is_some_and(|peer| ports.contains(&peer)))
        };
        // A table that changes while it is read can skip a line, so each is read twice.
        let tables = ["tcp", "tcp6", "tcp", "tcp6"]
            .map(|name| std::fs::read_to_string(format!("/proc/net/{name}")));
        let is_known = tables[0].is_ok() && !ports.is_empty();
        is_known
            && !tables
                .iter()
                .flatten()
                .flat_map(|table| table.lines())
                .any(is_connected)
    }
}

#[cfg(target_os = "linux")]
#[test]
fn clients_have_left_when_the_last_has_closed_its_end() {
    use std::net::{TcpListener, TcpStream};
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (own, clients) = (listener.local_addr().unwrap(), Clients::default());
    assert!(!clients.have_all_left(own.port()));
    let theirs = [(); 2].map(|()| TcpStream::connect(own).unwrap());
    let ours = [(); 2].map(|()| listener.accept().unwrap());
    ours.iter().for_each(|(_, peer)| clients.add(peer.port()));
    for (theirs, (ours, _)) in theirs.into_iter().zip(&ours) {
        assert!(!clients.have_all_left(own.port()));
        drop(theirs);
        // This end stays open, as a stuck session's does.
        assert_eq!(ours.peek(&mut [0]).unwrap(), 0);
    }
    assert!(clients.have_all_left(own.port()));
}
