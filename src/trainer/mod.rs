//! Updating weights where the replicas are.

mod owners;
mod sharded;
mod state;

pub use sharded::ShardedOptimizer;
