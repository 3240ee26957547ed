//! Keeping the mark of a failure on a buffer that is written in parts.
//!
//! CubeCL reports a lack of memory by marking the buffer, and each kernel that reads a marked one marks its own
//! output. But a write that succeeds clears the mark on its whole buffer. So after `cat` or several `slice_assign`s,
//! a part that failed would be stale memory with no error. Here a last write reads every part, and changes nothing.

use burn::tensor::{Bool, Tensor};

use super::device_kind::Kind;
use crate::util::tensor::Flat;

/// Returns a one-element tensor whose read fails if any of `parts` has failed, as from a lack of GPU memory. CubeCL
/// marks a failed buffer, and passes the mark on to whatever is computed from it. The parts must have one dtype.
/// Returns `None` if they are all empty, or are not on a CubeCL device.
pub(crate) fn witness<'a>(parts: impl IntoIterator<Item = &'a Flat>) -> Option<Flat> {
    let mut parts = parts.into_iter().filter(|part| part.dims() != [0]);
    let first = (parts.next()).filter(|first| Kind::of(&first.device()).is_cube())?;
    let corner = |part: &Flat| part.clone().without_autodiff().slice(0..1);
    // Multiplying makes a new tensor. A view of a part would keep that part from being written in place.
    Some(parts.fold(corner(first), |sum, part| sum + corner(part)) * 1.0)
}

/// Returns `buffer` with its values unchanged, but made to depend on the one-element tensor `witness`. So if that comes
/// from a failed GPU allocation, reading the buffer reports the error and gives no stale memory.
pub(crate) fn failing_with(buffer: Flat, witness: Option<Flat>) -> Flat {
    let Some(witness) = witness else {
        return buffer;
    };
    let never = Tensor::<1, Bool>::full([1], false, &witness.device());
    let first = buffer.clone().slice(0..1).mask_where(never, witness);
    buffer.slice_assign(0..1, first)
}

/// Concatenates untracked tensors like `Tensor::cat`. But if a GPU has failed to compute any of `parts`, reading the
/// result reports the error, where `Tensor::cat` would give stale memory.
pub(crate) fn cat(mut parts: Vec<Flat>) -> Flat {
    if parts.len() == 1 {
        return parts.remove(0);
    }
    let witness = witness(&parts);
    failing_with(Flat::cat(parts, 0), witness)
}
