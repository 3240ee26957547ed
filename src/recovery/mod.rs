//! Going on when a device is lost. This wraps the plain step, which knows nothing of it.
//!
//! A step changes nothing until all of it is ready, and the home has the whole weights. So all that a
//! device can take with it is its part of the optimizer's state, and that has a backup. To recover is to
//! put the backups in place, leave the device out, and make the same step again.

mod backups;
mod placement;
mod rejoin;

use std::borrow::Cow;

use burn::module::{Module, ParamId};
use burn::tensor::Device;

use self::backups::{BackupStep, Backups};
use self::placement::{backup_parts, backup_ranks};
use self::rejoin::Roster;
use crate::batch::{Gather, Scatter};
use crate::compat::SavedState;
use crate::devices::Endpoint;
use crate::error::{Error, FaultKind};
use crate::optim::{OptimizerState, Owners, reading};
use crate::step::{StepInput, TrainState, Update};
use crate::transport::Transport;

const HOME_IS_LOST: &str = "it is the model's home, which has the only whole weights; make the model \
    and its trainer on another device, and `load` the last checkpoint";
const STATE_IS_LOST: &str = "a part of the optimizer's state is lost with it, and no other device \
    has a copy; `load` the last checkpoint, which puts the weights back too";
const NONE_IS_LEFT: &str = "no device is left to train on; restart a worker or give others through \
    `set_devices`, and `load` the last checkpoint";

#[derive(Default)]
pub(crate) struct Recovery {
    roster: Roster,
    backups: Backups,
}

impl Recovery {
    /// Makes the step until it ends without the loss of a device.
    pub(crate) fn step<M: Module, I: Scatter + Clone, O: Gather>(
        &mut self,
        state: &mut TrainState<M>,
        input: &StepInput<'_, M, I, O>,
    ) -> Result<Update<Vec<O>>, Error> {
        let mut lost = Vec::new();
        self.roster.take_in(&state.model);
        loop {
            self.roster.apply_to(&mut state.model)?;
            let detours = state.model.mesh().transport.detours();
            match self.step_with_backups(state, input, !lost.is_empty()) {
                Ok(update) => return Ok(Update { lost, ..update }),
                // Two workers have been cut off from each other, and both are still there.
                Err(Error::Config { .. }) if state.model.mesh().transport.detours() > detours => {}
                Err(error) => {
                    let error = state.after_failure(error);
                    lost.push(self.give_up_device(state, error)?);
                }
            }
        }
    }

    /// The plain step, in which the backups step too.
    fn step_with_backups<M: Module, I: Scatter + Clone, O: Gather>(
        &mut self,
        state: &mut TrainState<M>,
        input: &StepInput<'_, M, I, O>,
        follows_a_loss: bool,
    ) -> Result<Update<Vec<O>>, Error> {
        if follows_a_loss {
            let (placement, transport) = (state.model.placement()?, &state.model.mesh().transport);
            self.backups
                .offload(&mut state.optimizer, placement.topology.home(), transport)?;
        }
        let plan = state.plan(input.agreement)?;
        let topology = &plan.pipeline.placement.topology;
        let ranks = backup_ranks(topology);
        let parts = backup_parts(&plan.parts, &ranks, topology);
        let owners = Owners::new(&parts, plan.pipeline.executor());
        let values = state.precision.values(&owners, &state.model)?;
        let mut backup = BackupStep::new(owners, values, &ranks);

        let prepared = state.prepare(&plan, input, &mut |tasks| {
            backup.relay(tasks, &self.backups)
        })?;
        if prepared.update.applied {
            let factor = state.clip.factor(prepared.update.grad_norm);
            state
                .precision
                .keep_masters(&backup.finish(input.lr, factor, &mut self.backups)?);
        }
        Ok(state.commit(&plan, prepared))
    }

    /// Gives up the device that `error` names, if the step can then succeed.
    fn give_up_device<M: Module>(
        &mut self,
        state: &mut TrainState<M>,
        error: Error,
    ) -> Result<Device, Error> {
        let Some(gone) = find_gone(state, &error)? else {
            return Err(error);
        };
        if gone == *state.model.placement()?.topology.home() {
            return Err(unrecoverable(error, HOME_IS_LOST));
        }
        let had_state = state.optimizer.holders().any(|on| *on.main() == gone);
        let had_replicas = self.roster.give_up(&gone, &state.model.mesh().transport);
        let is_whole = self.backups.restore(&mut state.optimizer, &gone);
        self.backups.forget(&gone);
        let is_lost = matches!(
            error,
            Error::Device {
                kind: FaultKind::Lost,
                ..
            }
        );
        if !self.roster.can_train() {
            Err(unrecoverable(error, NONE_IS_LEFT))
        } else if !(is_lost && (had_state || had_replicas)) {
            // It would only happen again. After a panic, the next step goes on in a new session.
            Err(error)
        } else if !is_whole {
            Err(unrecoverable(error, STATE_IS_LOST))
        } else {
            Ok(gone.device)
        }
    }

    /// The optimizer's state of these parameters. Backups take the place of what has been lost since the last step.
    pub(crate) fn save(
        &self,
        state: &mut Cow<'_, OptimizerState>,
        ids: &[ParamId],
        transport: &Transport,
    ) -> Result<SavedState, Error> {
        loop {
            let error = match reading(state.holders_of(ids), transport, || state.save_of(ids)) {
                Ok(saved) => return Ok(saved),
                Err(error) => error,
            };
            let failed = state
                .holders()
                .map(Endpoint::main)
                .find(|on| on.is_blamed_by(&error))
                .cloned();
            if !failed.is_some_and(|failed| self.backups.restore(state.to_mut(), &failed)) {
                return Err(error);
            }
        }
    }

    /// Drops the backups, since another state has been loaded.
    pub(crate) fn forget_backups(&mut self) {
        self.backups = Backups::default();
    }
}

/// The error of a step without recovery. A device that is still in the list may yet answer again, but
/// one that the user has left out has taken its part of the optimizer's state for good.
pub(crate) fn without_recovery<M: Module>(state: &TrainState<M>, error: Error) -> Error {
    let is_listed = |gone: &Endpoint| {
        state
            .model
            .placement()
            .is_ok_and(|all| all.topology.ranks.contains(gone))
    };
    match find_gone(state, &error) {
        Ok(Some(gone)) if !is_listed(&gone) => unrecoverable(error, STATE_IS_LOST),
        _ => error,
    }
}

/// The device that `error` names, if what it held is gone: it is lost, or a panic has closed its session.
fn find_gone<M: Module>(state: &TrainState<M>, error: &Error) -> Result<Option<Endpoint>, Error> {
    let Error::Device { kind, .. } = error else {
        return Ok(None);
    };
    let (placement, transport) = (state.model.placement()?, &state.model.mesh().transport);
    let mut all = placement
        .topology
        .ranks
        .iter()
        .chain(state.optimizer.holders().map(Endpoint::main));
    let is_gone = |on: &&Endpoint| match kind {
        FaultKind::Lost => true,
        FaultKind::Panicked => transport.has_closed(on),
        FaultKind::OutOfMemory => false,
    };
    Ok(all
        .find(|on| on.is_blamed_by(error))
        .filter(is_gone)
        .cloned())
}

fn unrecoverable(error: Error, cure: &'static str) -> Error {
    match error {
        Error::Device {
            device,
            name,
            message,
            ..
        } => Error::Unrecoverable {
            device,
            name,
            message,
            cure,
        },
        other => other,
    }
}
