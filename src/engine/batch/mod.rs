//! Splits inputs over the replicas, and joins their outputs.
//!
//! `scatter/` walks an input twice: `Measure` counts its rows, and `Split` cuts it into one `Shard` per replica and
//! sends each to its device. `gather/` walks the replicas' outputs side by side, and `Join` combines them on the home
//! device. Tensors are split and joined by rows, unless a wrapper from `markers.rs` or `kept.rs` says otherwise.

#[macro_use]
mod tuples;

mod burn_types;
pub(crate) mod derive_support;

mod gather;
mod kept;
mod markers;
mod scatter;
mod shard;

pub(crate) use gather::{Cut, Meaning, Tracking, join_processes, leaves};
pub use gather::{Gather, Join, gather};
pub use kept::Kept;
pub(crate) use kept::KeptShard;
pub use markers::{Along, Apart, Mean, Rows, Samples, Shared, Sum};
pub use scatter::{Measure, Scatter, Split, scatter};
pub(crate) use scatter::{by_share, plan_pieces, plan_shards};
pub(crate) use shard::Piece;
pub use shard::Shard;
