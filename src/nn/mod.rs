//! Layers that know about the other replicas.

mod sync_norm;

pub use sync_norm::SyncBatchNorm;
