//! The optimizer's state of one part, and its step.
//!
//! burn moves a parameter's state to the device of its gradient when it steps. So when a part gets a
//! new owner, its state follows by itself, and is never gathered anywhere. That move is burn's own,
//! and between two CUDA cards or two workers it is not safe. There the first step under the new owner
//! is taken on the CPU, from which the state goes on in the second.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::ModuleOptimizer;
use burn::tensor::{DType, Device};

use super::parts::Part;
use crate::compat::{SavedState, loaded_type, step_parameter};
use crate::devices::Endpoint;
use crate::error::Error;
use crate::tensor::{Flat, cast};
use crate::transport::{Path, Transport};

/// The optimizer of one part.
#[derive(Clone)]
pub(crate) struct PartState {
    optimizer: ModuleOptimizer,
    location: Location,
    /// The type of its tensors, if they were loaded.
    dtype: Option<DType>,
}

#[derive(Clone)]
pub(super) enum Location {
    /// There is no state yet.
    Nowhere,
    /// It is still to be loaded, which burn does on its default device.
    Saved(SavedState),
    On(Endpoint),
}

impl PartState {
    pub(super) fn new(optimizer: &ModuleOptimizer, location: Location) -> Self {
        Self {
            optimizer: optimizer.clone(),
            location,
            dtype: None,
        }
    }

    pub(crate) fn holder(&self) -> Option<&Endpoint> {
        match &self.location {
            Location::On(endpoint) => Some(endpoint),
            _ => None,
        }
    }

    /// Brings it into host memory. `blank` is the optimizer without state.
    pub(crate) fn offload(&mut self, blank: &ModuleOptimizer) -> Result<(), Error> {
        self.save()
            .map(|saved| *self = Self::new(blank, Location::Saved(saved)))
    }

    /// Whether its next step loads tensors.
    pub(super) fn is_to_load(&self) -> bool {
        matches!(&self.location, Location::Saved(saved) if saved.has_tensors())
    }

    pub(crate) fn save(&self) -> Result<SavedState, Error> {
        let mut saved = SavedState::default();
        match &self.location {
            Location::Nowhere => {}
            Location::Saved(state) => saved.clone_from(state),
            Location::On(_) => saved.add(|| self.optimizer.to_record())?,
        }
        Ok(saved)
    }

    /// The new value of `part`, from its value and its gradient, which are on `own`.
    pub(super) fn step(
        &mut self,
        (part, lr): (&Part, &ModuleLearningRate),
        [value, grad]: [Flat; 2],
        (transport, own): (&Transport, &Endpoint),
    ) -> Result<Flat, Error> {
        let host = match std::mem::replace(&mut self.location, Location::Nowhere) {
            Location::Nowhere => None,
            Location::On(holder) => Path::detour(&holder, own)?,
            Location::Saved(saved) => {
                self.dtype = saved.has_tensors().then(loaded_type);
                self.optimizer = self.optimizer.clone().load_record(saved.into_record()?);
                Path::detour(&transport.locate(&Device::default()), own)?
            }
        };
        let place = host.as_ref().unwrap_or(own);
        self.location = Location::On(place.clone());
        let (of, dtype) = (&part.of, self.dtype.unwrap_or(value.dtype()));
        let shape = of.shape_of(&part.range);
        let step = |value| {
            let send = |tensor| {
                transport
                    .send_from(cast(tensor, dtype), own, place, None)
                    .wait()
            };
            let operands = [send(value)?, send(grad)?];
            let new = step_parameter(&mut self.optimizer, lr, (of.id, &of.path), &shape, operands);
            transport.send_from(new, place, own, None).wait()
        };
        if dtype == value.dtype() {
            return step(value);
        }
        // The state has come back in another type. The weights keep theirs, and take the change.
        let change = step(value.clone())? - cast(value.clone(), dtype);
        Ok(value.clone() + cast(change, value.dtype()))
    }
}
