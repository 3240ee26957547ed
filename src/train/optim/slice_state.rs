//! The optimizer's state for one slice of a parameter, and the optimizer's step on that slice.
//!
//! burn moves a parameter's state to the device of its gradient when it steps. So when a slice gets a new owner, its
//! state follows by itself, and is never gathered anywhere. burn's move is not safe between two CUDA cards. In that
//! case the first step under the new owner runs on the CPU, and the second step moves the state from the CPU to the new
//! card.

use burn::optim::ModuleOptimizer;
use burn::tensor::{DType, Device};

use super::parameter::Parameter;
use super::step::{Operands, Rate};
use crate::comm::collective::Sliced;
use crate::compat::{SavedState, load_for_step, loaded_type, refine_change, step_parameter};
use crate::device::Endpoint;
use crate::device::transport::{Path, Transport};
use crate::error::Error;
use crate::util::heap::keep_heap;
use crate::util::tensor::{Flat, cast};

/// An optimizer that holds the state of just one slice of a parameter.
#[derive(Clone)]
pub(crate) struct SliceState {
    optimizer: ModuleOptimizer,
    /// Saved optimizer state that the first step will load into `optimizer`. burn loads it onto its default device.
    saved: SavedState,
    /// The device that holds the optimizer's state. `None` before the first step.
    pub(crate) holder: Option<Endpoint>,
    /// The float type of the optimizer state's tensors, if they were loaded from a record.
    dtype: Option<DType>,
}

impl SliceState {
    /// Creates the optimizer's state for one slice of a parameter, resuming from `saved`, which may be empty.
    pub(super) fn new(optimizer: &ModuleOptimizer, saved: SavedState) -> Self {
        Self {
            optimizer: optimizer.clone(),
            saved,
            holder: None,
            dtype: None,
        }
    }

    /// Whether the next step has to load saved tensors into the optimizer.
    pub(super) fn is_to_load(&self) -> bool {
        self.saved.has_tensors()
    }

    pub(crate) fn save(&self) -> Result<SavedState, Error> {
        if self.holder.is_none() {
            return Ok(self.saved.clone());
        }
        let mut saved = SavedState::default();
        saved.add(|| self.optimizer.to_record()).map(|()| saved)
    }

    /// Steps the optimizer on one slice of the parameter `of`, and returns the slice's new value. The slice's
    /// `operands` and the result are on the device `own`.
    pub(super) fn step(
        &mut self,
        of: &Parameter,
        operands: Sliced<Operands>,
        rate: Rate<'_>,
        transport: &Transport,
        own: &Endpoint,
    ) -> Result<Flat, Error> {
        let Operands { value, grad } = operands.value;
        let Some(grad) = grad.into_total(rate.factor) else {
            return Ok(value);
        };
        keep_heap(operands.slice.range.len() * grad.dtype().size());
        let shape = &of.shape_of(&operands.slice.range);
        let lr = rate.lr.lr_from_param(of.id, Some(&of.path));
        let _until_stepped;
        let host = match &self.holder {
            Some(holder) => Path::detour(holder, own)?,
            None if self.saved.is_empty() => None,
            None => {
                let saved = std::mem::take(&mut self.saved);
                self.dtype = saved.has_tensors().then(loaded_type);
                _until_stepped = load_for_step(&mut self.optimizer, saved.into_record()?);
                Path::detour(&transport.locate(&Device::default()), own)?
            }
        };
        let place = host.as_ref().unwrap_or(own);
        self.holder = Some(place.clone());
        let dtype = self.dtype.unwrap_or(value.dtype());
        let send = |tensor| transport.send_from(cast(tensor, dtype), own, place, None);
        let step = |optimizer: &mut ModuleOptimizer, lr, value, grad| {
            let new = step_parameter(optimizer, lr, of.name(), shape, send(value)?, send(grad)?);
            transport.send_from(new, place, own, None)
        };
        if dtype == value.dtype() {
            return step(&mut self.optimizer, lr, value, grad);
        }
        // burn has loaded the optimizer's state in another float type than the weights'. The step runs in the state's
        // type, and only its change is added to the weights, so that they keep their type and precision.
        let before = self.optimizer.clone();
        let change = |optimizer: &mut ModuleOptimizer, lr| {
            let new = step(optimizer, lr, value.clone(), grad.clone())?;
            Ok(cast(new - cast(value.clone(), dtype), value.dtype()))
        };
        let mut found = change(&mut self.optimizer, lr)?;
        if dtype.size() < value.dtype().size() {
            let at_rate_times = |factor: f64| change(&mut before.clone(), lr * factor);
            found = refine_change(&value, found, at_rate_times)?;
        }
        Ok(value.clone() + found)
    }
}
