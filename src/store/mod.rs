//! What each device holds of a module, and the replicas that are made from it.
//!
//! There are three layers. The *store* has plain tensors on every rank, and outlasts changes to the
//! module. A *template* is the module put together on one rank from those tensors, and is kept until
//! the module can have changed. A *replica* is made from a template for one call, without a transfer,
//! because tracked tensors do not survive a backward pass.

mod param_store;
mod placement;
mod replicas;
mod replicate;
mod shared;
mod template;

pub(crate) use param_store::{ParamStore, Wanted};
pub(crate) use placement::Placement;
pub(crate) use replicas::Replicas;
pub use replicate::replicate;
pub(crate) use shared::{SharedKey, SharedStores};
pub(crate) use template::{Leaves, Templates};
