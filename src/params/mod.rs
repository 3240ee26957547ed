//! Looking into a module: what tensors it has, and reading and replacing them by position.

mod any_tensor;
mod layout;
mod path;
mod record;
mod tensor;
mod visited;
mod walk;

pub(crate) use any_tensor::{AnyTensor, with_rank};
#[cfg(feature = "flex")]
pub(crate) use layout::SYNC_MARKER;
pub(crate) use layout::{Entry, Layout, Role};
pub(crate) use path::{Place, places};
pub(crate) use record::{Recorded, load_recorded, recorded};
pub(crate) use tensor::{
    Flat, cast, corner, flatten, is_checkpointing, is_half, rename_kind, tracked, wide, widen,
    with_context,
};
pub(crate) use visited::{Replacement, Visited, read_state, replace_tensors, visited_tensors};
pub(crate) use walk::{
    Edit, Values, cast_values, collect_gradients, edit, overwrite, read, register_gradients,
    take_gradients,
};
