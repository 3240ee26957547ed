//! Layers and operations that know about the other replicas.

mod all_reduce;
#[cfg(feature = "flex")]
mod sync_norm;

pub use all_reduce::all_reduce;
#[cfg(feature = "flex")]
pub use sync_norm::SyncBatchNorm;
