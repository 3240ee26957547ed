//! Closing the connections to a worker that has stopped.
//!
//! burn has no deadline on a write to a worker, on a read in the user's closure, or on the notice that
//! a dropped tensor sends. Nor has it a way to close a session. But when the socket closes, every
//! such wait ends. So the sockets are looked up among the open files of this process.

use std::net::SocketAddr;

/// Shuts down this process's connections to these addresses.
#[cfg(unix)]
pub(super) fn hang_up(peers: &[SocketAddr]) {
    use nix::sys::socket::{Shutdown, SockaddrStorage, getpeername, shutdown};

    let peer_of = |socket| {
        let peer: SockaddrStorage = getpeername(socket).ok()?;
        let v4 = peer.as_sockaddr_in().map(|peer| SocketAddr::from(*peer));
        v4.or_else(|| peer.as_sockaddr_in6().map(|peer| SocketAddr::from(*peer)))
    };
    let files = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    for socket in files.filter_map(|file| file.file_name().to_str()?.parse().ok()) {
        if peer_of(socket).is_some_and(|peer| peers.contains(&peer)) {
            let _ = shutdown(socket, Shutdown::Both);
        }
    }
}

/// Does nothing, because only Unix lets a process list its open sockets.
#[cfg(not(unix))]
pub(super) fn hang_up(_: &[SocketAddr]) {}
