//! Looking into a module: what tensors it has, and reading and replacing them by position.

mod isolate;
mod layout;
mod path;
mod walk;

pub(crate) use isolate::isolate;
#[cfg(feature = "flex")]
pub(crate) use layout::SYNC_MARKER;
pub(crate) use layout::{Entry, Layout, Role};
pub(crate) use path::{Place, places};
pub(crate) use walk::{
    Edit, Values, collect_gradients, edit, overwrite, read, register_gradients, take_gradients,
};
