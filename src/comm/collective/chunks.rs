//! Cutting a list of tensors into chunks.
//!
//! Tensors of one owner and type are laid end to end and cut at even distances, wherever that falls.
//! So the number of transfers follows bytes and not layers, and one huge embedding pipelines like
//! many small layers.

use std::ops::Range;

use burn::tensor::DType;

/// CubeCL copies a slice unless both its ends are aligned to this many bytes.
pub(super) const ALIGNMENT: usize = 512;

/// What `plan_chunks` needs to know about a tensor to cut or pack it into chunks for transfer. `owner` is the index of
/// the device that is the collective's root for this tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct ItemSpec {
    pub(super) len: usize,
    pub(super) dtype: DType,
    pub(super) owner: usize,
    /// Whether the tensor can be cut, and packed with other tensors. If not, it travels as one chunk, in its own shape.
    pub(super) is_packable: bool,
}

/// A range of one tensor's elements within a chunk. `item` is the tensor's index in the list given to `plan_chunks`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Segment {
    pub(super) item: usize,
    pub(super) range: Range<usize>,
}

/// The contents of one transfer: segments of tensors that have the same type and root device (`owner`), `len` elements
/// in all.
#[derive(Debug)]
pub(super) struct Chunk {
    pub(super) owner: usize,
    pub(super) segments: Vec<Segment>,
    pub(super) len: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// The most bytes in a chunk that holds several tensors.
    pub(super) packed: usize,
    /// The most bytes in any chunk. If `cut` exceeds `packed`, large tensors travel in chunks of their own.
    pub(super) cut: usize,
    /// Whether tensors whose size is not a multiple of `ALIGNMENT` go into separate chunks, so that they cannot
    /// misalign the other tensors.
    pub(super) aligned: bool,
}

/// Cuts and packs the tensors `items` into chunks, each of which is one transfer. An empty packable tensor is in none.
pub(super) fn plan_chunks(items: &[ItemSpec], sizes: Sizes) -> Vec<Chunk> {
    let mut chunks: Vec<Chunk> = Vec::new();
    let mut open = std::collections::HashMap::new();
    let travels = |(_, item): &(usize, &ItemSpec)| item.len > 0 || !item.is_packable;
    for (index, item) in items.iter().enumerate().filter(travels) {
        let width = item.dtype.size().max(1);
        let is_odd = sizes.aligned && !(item.len * width).is_multiple_of(ALIGNMENT);
        let key = (item.owner, item.dtype, is_odd);
        let (packed, cut) = (sizes.packed / width, (sizes.cut / width).max(1));
        let mut start = 0;
        loop {
            let left = item.len - start;
            let has_room = |&at: &usize| {
                let room = packed.saturating_sub(chunks[at].len);
                item.is_packable && (left <= room || (room > 0 && packed == cut))
            };
            let at = open.get(&key).copied().filter(has_room).unwrap_or_else(|| {
                chunks.push(Chunk {
                    owner: item.owner,
                    segments: Vec::new(),
                    len: 0,
                });
                chunks.len() - 1
            });
            let chunk = &mut chunks[at];
            let len = if item.is_packable {
                left.min(cut - chunk.len)
            } else {
                left
            };
            chunk.segments.push(Segment {
                item: index,
                range: start..start + len,
            });
            chunk.len += len;
            if item.is_packable && chunk.len < packed {
                open.insert(key, at);
            }
            start += len;
            if start == item.len {
                break;
            }
        }
    }
    chunks
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(lens: &[usize], packed: usize, cut: usize, aligned: bool) -> Vec<Chunk> {
        let item = |&len| ItemSpec {
            len,
            dtype: DType::F32,
            owner: 0,
            is_packable: len > 0,
        };
        plan_chunks(
            &Vec::from_iter(lens.iter().map(item)),
            Sizes {
                packed,
                cut,
                aligned,
            },
        )
    }

    fn lens(chunks: &[Chunk]) -> Vec<Vec<usize>> {
        let lens = |chunk: &Chunk| chunk.segments.iter().map(|s| s.range.len()).collect();
        chunks.iter().map(lens).collect()
    }

    #[test]
    fn chunks_cut_across_tensors() {
        let expected: [&[usize]; 5] = [&[3, 7], &[10], &[8, 1, 1], &[0], &[3]];
        assert_eq!(lens(&plan(&[3, 25, 0, 1, 4], 40, 40, false)), expected);
    }

    #[test]
    fn a_tiny_limit_packs_less_and_cuts_no_finer() {
        let expected: [&[usize]; 3] = [&[1, 1], &[100], &[50]];
        assert_eq!(lens(&plan(&[1, 150, 1], 8, 400, false)), expected);
    }

    #[test]
    fn odd_tensors_put_no_others_out_of_alignment() {
        let sizes = [1280, 3, 256, 129, 640, 1, 128];
        for chunk in plan(&sizes, 2048, 2048, true) {
            let is_odd = |segment: &Segment| !sizes[segment.item].is_multiple_of(128);
            let is_aligned = |s: &Segment| s.range.start % 128 + s.range.end % 128 == 0;
            let mut segments = chunk.segments.iter();
            assert!(segments.clone().all(is_odd) || segments.all(|s| !is_odd(s) && is_aligned(s)));
        }
    }
}
