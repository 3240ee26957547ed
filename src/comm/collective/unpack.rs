//! Packing tensors into a chunk, and rebuilding them from the chunks that arrive.

use super::chunks::{Chunk, ItemSpec};
use crate::compat::{cat, failing_with, witness};
use crate::util::tensor::{AnyTensor, Flat};

/// Rebuilds one device's tensors from the chunks that have arrived there so far.
pub(super) struct Unpacker<'a> {
    items: &'a [ItemSpec],
    pub(super) tensors: Vec<Option<AnyTensor>>,
}

impl<'a> Unpacker<'a> {
    pub(super) fn new(items: &'a [ItemSpec]) -> Self {
        Self {
            items,
            tensors: vec![None; items.len()],
        }
    }

    /// Unpacks `data`, the contents of `chunk`, into `self.tensors`. `outlasts` says, by item, whether a tensor may be
    /// kept for longer than the others.
    ///
    /// A slice is a view, which keeps its whole chunk in memory. That costs nothing if the chunk holds only whole
    /// tensors that are dropped together. Otherwise the whole tensors are copied out of the chunk.
    pub(super) fn add(&mut self, chunk: &Chunk, data: AnyTensor, outlasts: impl Fn(usize) -> bool) {
        let items = self.items;
        let is_whole =
            |segment: &super::chunks::Segment| segment.range.len() == items[segment.item].len;
        if let [only] = &chunk.segments[..]
            && is_whole(only)
        {
            self.tensors[only.item] = Some(data);
            return;
        }

        let keeps_views = (chunk.segments.iter()).all(|s| is_whole(s) && !outlasts(s.item));
        let mut start = 0;
        for segment in &chunk.segments {
            let (item, len) = (items[segment.item], segment.range.len());
            let part = data.clone().slice(start..start + len).into_flat();
            start += len;
            let tensor = &mut self.tensors[segment.item];
            *tensor = Some(AnyTensor::Float(match is_whole(segment) {
                true if keeps_views => part,
                true => part * 1.0,
                // A segment is written into its tensor in place, so that a huge tensor is never in memory twice.
                false => {
                    let empty = || Flat::empty([item.len], (&part.device(), part.dtype()));
                    let whole = tensor.take().map_or_else(empty, AnyTensor::into_flat);
                    let so_far = witness([&whole]);
                    failing_with(whole.slice_assign(segment.range.clone(), part), so_far)
                }
            }));
        }
    }
}

pub(super) fn pack(mut parts: Vec<AnyTensor>) -> AnyTensor {
    match parts.len() {
        1 => parts.remove(0),
        _ => cat(parts.into_iter().map(AnyTensor::into_flat).collect()).into(),
    }
}
