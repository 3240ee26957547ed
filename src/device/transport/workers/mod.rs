//! Transfers to, from and between remote workers.
//!
//! burn opens a *session* with a worker's device, which does its work in order and closes for good when
//! anything in it fails. Each device gets two kinds:
//!
//! | Session | Does | File |
//! |---|---|---|
//! | main | runs the replica, and is the `Device` that users have | `device/remote/` |
//! | inbox | fetches tensors from other workers | `inbox` |
//!
//! `sessions` keeps the inboxes, and `round` starts the transfers that need them.

mod inbox;
mod round;
mod sessions;

pub(super) use inbox::Inbox;
pub(super) use round::start_on_workers;
pub(crate) use sessions::Sessions;
