//! The optimizer's state of one parameter.
//!
//! When a parameter is divided among owners in a new way, its state is joined and cut again in host memory.

use std::ops::Range;

use burn::optim::ModuleOptimizer;
use burn::tensor::Shape;

use super::parameter::Parameter;
use super::slice_state::SliceState;
use crate::comm::collective::{Slice, range_of};
use crate::compat::SavedState;
use crate::device::Endpoint;
use crate::error::Error;

/// The optimizer's state for this process's slices of one parameter.
#[derive(Clone)]
pub(super) struct ParameterState {
    pub(super) shape: Shape,
    /// The element range and the optimizer's state of each separately updated slice, in the order of the elements. A
    /// slice that covers the whole parameter keeps the parameter's shape, and any other is flat.
    pub(super) slices: Vec<(Range<usize>, SliceState)>,
}

impl ParameterState {
    pub(super) fn holders(&self) -> impl Iterator<Item = &Endpoint> {
        self.slices.iter().flat_map(|(_, state)| &state.holder)
    }

    pub(super) fn save(&self) -> Result<SavedState, Error> {
        let slices = self.slices.iter().map(|(_, state)| state.save());
        SavedState::join(&slices.collect::<Result<Vec<_>, _>>()?, &self.shape)
    }

    /// Returns this optimizer state cut anew to match the `slices` of the parameter `of` that this process
    /// updates.
    pub(super) fn cut(
        &self,
        of: &Parameter,
        slices: &[Slice],
        blank: &ModuleOptimizer,
    ) -> Result<Self, Error> {
        let (own, whole) = (range_of(slices), self.save()?);
        let shape = of.shape_of(&own);
        let ranges = slices.iter().map(|slice| slice.range.clone());
        let within_own = |range: Range<usize>| range.start - own.start..range.end - own.start;
        let cut = whole.cut(&shape, &Vec::from_iter(ranges.clone().map(within_own)));
        let cut = cut.ok_or_else(|| of.resized())?;
        let state = |saved| SliceState::new(blank, saved);
        Ok(Self {
            shape,
            slices: ranges.zip(cut.into_iter().map(state)).collect(),
        })
    }
}
