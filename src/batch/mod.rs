//! Splitting inputs over the replicas, and joining their outputs.

#[macro_use]
mod tuples;

mod burn_types;
pub mod derive_support;
pub(crate) mod derives;
mod field_path;
mod gather;
mod kept;
mod markers;
mod scatter;
mod shard;

use field_path::FieldPath;
pub(crate) use gather::{Cut, Leaf, Meaning, Tracking, join, leaves};
pub use gather::{Gather, Join, gather};
pub use kept::Kept;
pub(crate) use kept::KeptShard;
pub use markers::{Along, Apart, Mean, Rows, Samples, Shared, Sum};
pub use scatter::{Measure, Scatter, Split, scatter};
pub(crate) use scatter::{Piece, by_share, plan_pieces, plan_shards};
pub use shard::Shard;
