//! Collectives through NCCL, among the CUDA cards of one process or of a whole group. NCCL is loaded at run time.
//! Each communicator has a thread, to which callers submit *jobs*, which are lists of NCCL calls.
//!
//! | File | Job |
//! |---|---|
//! | `vote`, `trial` | whether the cards use NCCL |
//! | `comm`, `driver` | one communicator, and the thread that drives it |
//! | `operation` | a call to NCCL, and the addresses of burn's tensors |
//! | `ffi` | the calls into NCCL's library, which are the crate's only `unsafe` code |
//!
//! Breaking one of NCCL's rules causes a hang or wrong numbers, not an error:
//!
//! 1. Calls have no tags, and match by their order. So each communicator has one thread and one queue.
//! 2. NCCL runs in a stream of its own, and CubeCL does not expose its streams. So the communicator's thread waits
//!    until the operands have been computed, and whoever uses the results waits for that thread.
//! 3. A card waits for ever for a card that does not join a call. So the thread never blocks in NCCL. It watches the
//!    clock and the group, and on any failure it aborts the communicator, which the next call makes anew.
//! 4. Two communicators that run on a card at once can deadlock. So they take turns.

mod comm;
mod driver;
#[allow(unsafe_code, reason = "it calls NCCL and the CUDA driver")]
mod ffi;
mod operation;
mod trial;
mod vote;

pub(crate) use comm::{GpuJob, NcclComm};
pub(crate) use operation::{CardBuffer, NcclOp, Operation};
pub(crate) use vote::connect;

use crate::error::Error;

/// Returns the error for a failure of NCCL for which no card is to blame.
fn failure(reason: impl Into<String>) -> Error {
    let reason = reason.into();
    Error::Nccl { reason }
}

/// The advice that ends the error message of a failure inside NCCL.
const CURE: &str =
    "set NCCL_DEBUG=INFO to see why, or BURN_DATA_PARALLEL_NO_NCCL=1 to go through the host";
