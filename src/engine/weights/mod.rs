//! What each device holds of a module, and the replicas that are made from it.
//!
//! There are three layers. The *store* keeps untracked copies of the module's tensors on every device, and outlasts
//! changes to the module. A *template* is the module assembled on one device from those tensors and the module's other
//! fields. A *replica* is made from a template for one call, with autodiff leaves and running statistics of its own.

mod cache;
mod param_store;
mod placement;
mod replicate;
mod shared;
mod template;

pub(crate) use cache::{Compared, WeightCache};
pub(crate) use param_store::ParamStore;
pub(crate) use placement::Placement;
pub use replicate::replicate;
pub(crate) use shared::SharedStores;
pub(crate) use template::{Leaves, own_statistics};
