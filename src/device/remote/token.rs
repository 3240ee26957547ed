//! The token that a worker is sent.

use super::pulse::resolve;
use crate::compat::Address;

pub(super) const VARIABLE: &str = "BURN_REMOTE_TOKEN";

/// The token file in the user's home folder. `burn-data-parallel-worker` creates it when it is given no token.
const FILE: &str = ".burn-data-parallel-token";

/// Returns the token in `BURN_REMOTE_TOKEN`. If that is unset, returns the token in the user's token file, but only for
/// a loopback `address`, so that the file's token never leaves this machine.
pub(super) fn token_for(address: &Address) -> Option<String> {
    let of_user = || {
        let peers = resolve(address);
        let is_local = !peers.is_empty() && peers.iter().all(|peer| peer.ip().is_loopback());
        let text = std::fs::read_to_string(std::env::home_dir().filter(|_| is_local)?.join(FILE));
        Some(text.ok()?.trim().to_owned())
    };
    std::env::var(VARIABLE).ok().or_else(of_user)
}
