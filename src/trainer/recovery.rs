//! Going on when a device is lost.
//!
//! An update changes nothing until all of it is ready, and the home has the whole weights. So all that a
//! device can take with it is its share of the optimizer's state, and that has a spare. To recover is to
//! put the spares in place, leave the device out, and make the same update again.

use burn::module::Module;
use burn::tensor::Device;

use super::Trainer;
use super::state::reading;
use crate::compat::SavedState;
use crate::error::{Error, OPERATION_FAILED, is_out_of_memory};
use crate::runtime::{Endpoint, Transport};

const HOME_IS_LOST: &str = "it is the model's home, which has the only whole weights; make the model \
    and its trainer on another device, and `load` the last checkpoint";
const STATE_IS_LOST: &str = "a share of the optimizer's state is lost with it, and no other device \
    has a copy; `load` the last checkpoint, which puts the weights back too";
const NONE_IS_LEFT: &str = "no device is left to train on; restart a worker or give others through \
    `set_devices`, and `load` the last checkpoint";

impl<M: Module> Trainer<M> {
    /// Makes `attempt` until it ends without the loss of a device, and gives those that were lost.
    pub(super) fn surviving<T>(
        &mut self,
        attempt: impl Fn(&mut Self) -> Result<T, Error>,
    ) -> Result<(T, Vec<Device>), Error> {
        let mut lost = Vec::new();
        if self.config.recovery {
            self.roster.take_in(&self.model);
        }
        loop {
            self.roster.seat(&mut self.model)?;
            let transport = self.model.mesh().transport.clone();
            transport.take_failed();
            let sheltered = match lost.is_empty() {
                true => Ok(()),
                false => self.state.shelter(&transport),
            };
            match sheltered.and_then(|()| attempt(self)) {
                Ok(done) => return Ok((done, lost)),
                Err(error) => lost.push(self.recover(error, &transport)?),
            }
        }
    }

    /// Gives up the device that `error` names, if another attempt can then succeed.
    fn recover(&mut self, error: Error, transport: &Transport) -> Result<Device, Error> {
        let Error::Device { device, message } = &error else {
            return Err(error);
        };
        self.model.distrust(&error);
        self.precision
            .iter_mut()
            .for_each(|precision| precision.forget());
        if is_out_of_memory(message) {
            return Err(error);
        }
        let beyond = |cure| Error::Unrecoverable {
            device: device.clone(),
            message: message.clone(),
            cure,
        };
        let placement = self.model.placement()?;
        let (ranks, mut failed) = (&placement.topology.ranks, culprits(&error, transport));
        failed.retain(|endpoint| transport.is_gone(endpoint, message));
        let holders = Vec::from_iter(
            failed
                .iter()
                .filter(|&at| self.state.holders().any(|on| on.server() == at)),
        );
        if !self.config.recovery {
            // While it is among the devices, it may yet answer again.
            let is_given_up = holders.iter().any(|holder| !ranks.contains(holder));
            return Err(if is_given_up {
                beyond(STATE_IS_LOST)
            } else {
                error
            });
        }
        if failed.contains(placement.topology.home()) {
            return Err(beyond(HOME_IS_LOST));
        }

        let mut has_changed = !holders.is_empty();
        for lost in &failed {
            has_changed |= self.roster.give_up(lost, &transport.driver);
        }
        let is_whole = holders.into_iter().all(|lost| self.state.give_up(lost));
        if message == OPERATION_FAILED || !has_changed {
            // It would only happen again. The next update goes on in a new session.
            Err(if self.roster.can_train() {
                error
            } else {
                beyond(NONE_IS_LEFT)
            })
        } else if !self.roster.can_train() {
            Err(beyond(NONE_IS_LEFT))
        } else if !is_whole {
            Err(beyond(STATE_IS_LOST))
        } else {
            Ok(Device::clone(device))
        }
    }

    /// The optimizer's state, with spares in the place of what has been lost since the last update.
    pub(super) fn surviving_state(&self) -> Result<SavedState, Error> {
        let (transport, mut state) = (&self.model.mesh().transport, self.state.clone());
        loop {
            transport.take_failed();
            let error = match reading(state.holders(), transport, || state.save()) {
                Ok(saved) => return Ok(saved),
                Err(error) => error,
            };
            let failed = culprits(&error, transport);
            if failed.is_empty() || !failed.iter().all(|lost| state.give_up(lost)) {
                return Err(error);
            }
        }
    }
}

fn culprits(error: &Error, transport: &Transport) -> Vec<Endpoint> {
    let mut failed = transport.take_failed();
    failed.retain(|endpoint| Some(&endpoint.device) == error.device());
    failed
}
