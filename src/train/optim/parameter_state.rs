//! The optimizer's state of one parameter.
//!
//! When a parameter is divided among owners in a new way, its state is joined and cut again in host memory.

use std::ops::Range;

use burn::optim::ModuleOptimizer;
use burn::tensor::Shape;

use super::parameter::Parameter;
use super::part_state::PartState;
use crate::comm::collective::{Part, slice_of};
use crate::compat::SavedState;
use crate::device::Endpoint;
use crate::error::Error;

/// The optimizer's state for this process's slice of one parameter.
#[derive(Clone)]
pub(super) struct ParameterState {
    pub(super) shape: Shape,
    /// The element range and the optimizer's state of each separately updated slice, in the order of the elements. A
    /// slice that covers the whole parameter keeps the parameter's shape, and any other is flat.
    pub(super) parts: Vec<(Range<usize>, PartState)>,
}

impl ParameterState {
    pub(super) fn holders(&self) -> impl Iterator<Item = &Endpoint> {
        self.parts.iter().flat_map(|(_, state)| &state.holder)
    }

    pub(super) fn save(&self) -> Result<SavedState, Error> {
        let parts = self.parts.iter().map(|(_, state)| state.save());
        SavedState::join(&parts.collect::<Result<Vec<_>, _>>()?, &self.shape)
    }

    /// Returns this optimizer state cut anew to match `parts`, the slices of the parameter `of` that this process
    /// updates.
    pub(super) fn cut(
        &self,
        of: &Parameter,
        parts: &[Part],
        blank: &ModuleOptimizer,
    ) -> Result<Self, Error> {
        let (slice, whole) = (slice_of(parts), self.save()?);
        let shape = of.shape_of(&slice);
        let ranges = parts.iter().map(|part| part.range.clone());
        let in_slice = |range: Range<usize>| range.start - slice.start..range.end - slice.start;
        let cut = whole.cut(&shape, &Vec::from_iter(ranges.clone().map(in_slice)));
        let cut = cut.ok_or_else(|| of.resized())?;
        let state = |saved| PartState::new(blank, saved);
        Ok(Self {
            shape,
            parts: ranges.zip(cut.into_iter().map(state)).collect(),
        })
    }
}
