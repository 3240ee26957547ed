//! A module as a flat list of tensors, which are read and replaced by their index.
//!
//! burn reaches a module's tensors only through visitors and mappers, which meet them in a fixed order. `layout` lists
//! the float tensors in that order, with their roles, and `walk` reads and edits them by index. `visited` adds the int
//! and bool tensors, `path` names each tensor, and `record` sees the tensors as burn saves them.

mod layout;
mod path;
mod record;
mod visited;
mod walk;

#[cfg(feature = "flex")]
pub(crate) use layout::SYNC_MARKER;
pub(crate) use layout::{Entry, Layer, Layout, Role};
#[cfg(feature = "train")]
pub(crate) use path::flags;
pub(crate) use path::{Place, places};
pub(crate) use record::{Key, Recorded, load_recorded, recorded};
pub(crate) use visited::{Visited, read_state, replace_tensors, visited_tensors};
pub(crate) use walk::{
    Edit, Values, cast_weights, collect_gradients, edit, overwrite, proxies, read,
    register_gradients, take_gradients,
};
