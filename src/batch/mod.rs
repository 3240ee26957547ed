//! Splitting inputs over the replicas, and joining their outputs.

#[macro_use]
mod tuples;

pub mod derive_support;
pub(crate) mod derives;
mod field_path;
mod gather;
mod markers;
mod scatter;
mod shard;

use field_path::FieldPath;
pub(crate) use gather::{Cut, Tracking, join};
pub use gather::{Gather, Join, gather};
pub use markers::{Along, Mean, Rows, Shared, Sum};
pub use scatter::{Measure, Scatter, Split, scatter};
pub(crate) use scatter::{Piece, plan_pieces, plan_shards, split};
pub use shard::Shard;
