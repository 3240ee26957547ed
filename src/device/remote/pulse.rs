//! Asking whether a worker's process runs.
//!
//! A session cannot show whether its worker runs: it is silent while it computes, and closes when an operation panics.
//! But the worker's process is also an HTTP server, which turns down any request at once.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use parking_lot::Mutex;

use crate::compat::Address;

const REQUEST: &[u8] = b"HEAD / HTTP/1.1\r\nHost: worker\r\n\r\n";

pub(super) fn resolve(address: &Address) -> Vec<SocketAddr> {
    let host = &address.authority;
    let on_default_port = |_| format!("{host}:80").to_socket_addrs();
    let found = host.to_socket_addrs().or_else(on_default_port);
    found.into_iter().flatten().collect()
}

/// Whether the worker at `peers` is frozen or unreachable. A refused connection does not count, since it shows that the
/// worker's machine answers.
pub(super) fn is_silent(peers: &[SocketAddr], patience: Duration) -> bool {
    let refusals = [ErrorKind::ConnectionRefused, ErrorKind::ConnectionReset];
    ask(peers, patience).is_err_and(|failure| !refusals.contains(&failure))
}

/// Sends an HTTP request to each of a worker's addresses in turn, and returns the first connection that answers a byte.
pub(super) fn ask(peers: &[SocketAddr], patience: Duration) -> Result<TcpStream, ErrorKind> {
    let ask = |peer| {
        let mut stream = TcpStream::connect_timeout(peer, patience)?;
        stream.set_read_timeout(Some(patience))?;
        stream.write_all(REQUEST)?;
        stream.read_exact(&mut [0]).map(|()| stream)
    };
    let mut failure = ErrorKind::ConnectionRefused;
    for peer in peers {
        match ask(peer).map_err(|error: std::io::Error| error.kind()) {
            Ok(stream) => return Ok(stream),
            Err(ErrorKind::ConnectionRefused) => {}
            Err(other) => failure = other,
        }
    }
    Err(failure)
}

/// An idle connection to a worker. It stays open as long as the worker's process runs, so it reveals a death or
/// restart.
#[derive(Default)]
pub(super) struct Lifeline(Mutex<Option<TcpStream>>);

impl Lifeline {
    pub(super) fn attach(&self, peers: &[SocketAddr], patience: Duration) {
        *self.0.lock() = ask(peers, patience).ok();
    }

    pub(super) fn cut(&self) {
        *self.0.lock() = None;
    }

    /// Whether the worker process that this connection was made to still runs. A process that is exiting may still
    /// answer, so this waits briefly to see whether the connection closes.
    pub(super) fn holds(&self) -> bool {
        const PATIENCE: Duration = Duration::from_millis(200);
        let mut line = self.0.lock();
        let Some(stream) = &mut *line else {
            return false;
        };
        let mut answers = Vec::new();
        let end = (stream.set_read_timeout(Some(PATIENCE)))
            .and_then(|()| stream.write_all(REQUEST))
            .and_then(|()| stream.read_to_end(&mut answers));
        let is_open =
            end.is_err_and(|e| matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut));
        // The worker runs only if it has answered again. The first byte of its first HTTP response was read when the
        // connection was made, so a whole `HTTP/` can only come from a later response.
        let holds = is_open && answers.windows(5).any(|start| start == b"HTTP/");
        line.take_if(|_| !holds);
        holds
    }
}
