//! Training on when a device is lost. This folder wraps the plain step, which knows nothing of recovery.
//!
//! A step changes nothing until all its results are ready, and with recovery the home device holds the whole weights
//! and all of the optimizer's state. So recovery only has to leave the lost device out, and retry the step.

mod rejoin;

use burn::module::Module;
use burn::tensor::Device;

pub(crate) use self::rejoin::Recovery;
use crate::device::HOME;
use crate::engine::batch::{Gather, Scatter};
use crate::error::{Error, FaultKind};
use crate::train::step::{StepInput, TrainState, Update};
use crate::wrapper::DataParallel;

const HOME_IS_LOST: &str = "it is the model's home, which has the only whole weights; make the model \
    and its trainer on another device, and `load` the last checkpoint";
const NONE_IS_LEFT: &str =
    "no device is left to train on; restart a worker, or give others through `set_devices`";

impl Recovery {
    /// Makes a step, and retries it without each device that is lost meanwhile.
    pub(crate) fn step<M: Module, I: Scatter + Clone, O: Gather>(
        &mut self,
        state: &mut TrainState<M>,
        input: &StepInput<'_, M, I, O>,
    ) -> Result<Update<Vec<O>>, Error> {
        let mut lost = Vec::new();
        self.take_in(&state.model);
        loop {
            self.apply_to(&mut state.model)?;
            match state.step(input) {
                Ok(update) => return Ok(Update { lost, ..update }),
                // One remote worker could not fetch a tensor directly from another, but both are alive. The retry takes
                // another route. That worker never fetches directly again, so there is at most one such retry per
                // worker.
                Err(Error::NoRoute { .. }) => {}
                Err(error) => {
                    let error = state.after_failure(error);
                    lost.push(self.give_up_device(&state.model, error)?);
                }
            }
        }
    }

    /// Removes the device that `error` blames from the run, and returns that device. Returns an error instead if a
    /// retry without the device would not help.
    fn give_up_device<M: Module>(
        &mut self,
        model: &DataParallel<M>,
        error: Error,
    ) -> Result<Device, Error> {
        let Error::Device { kind, .. } = error else {
            return Err(error);
        };
        let devices = &model.placement()?.topology.devices;
        let blamed = devices.iter().find(|it| it.is_blamed_by(&error));
        let gone = blamed.filter(|blamed| match kind {
            FaultKind::Lost => true,
            FaultKind::Panicked => model.mesh().transport.has_closed(blamed),
            FaultKind::OutOfMemory => false,
        });
        let Some(gone) = gone else {
            return Err(error);
        };
        if *gone == devices[HOME] {
            return Err(error.unrecoverable(HOME_IS_LOST));
        }
        self.give_up(gone, model);
        match kind {
            _ if !self.can_train() => Err(error.unrecoverable(NONE_IS_LEFT)),
            FaultKind::Lost => Ok(gone.device.clone()),
            // The device has panicked, and a retry would only panic again, so report the error. The next step
            // reconnects to the remote worker.
            _ => Err(error),
        }
    }
}
