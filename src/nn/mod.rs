//! Layers and operations that run inside a replica and know about the call that it belongs to.
//!
//! Each finds the current replica through `Member::current`. `all_reduce` and `SyncBatchNorm` then exchange values with
//! the other replicas, and `autocast` reads the trainer's compute type. Outside a replica, all three act as plain
//! single-device code, so the same model also runs unwrapped.

mod all_reduce;
mod autocast;
#[cfg(feature = "flex")]
mod sync_norm;

pub use all_reduce::all_reduce;
pub use autocast::autocast;
#[cfg(feature = "flex")]
pub use sync_norm::{SyncBatchNorm, SyncBatchNormConfig};
