//! The optimizer's step on some slices, each on its owner.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;

use super::slice_state::SliceState;
use super::state::OptimizerState;
use crate::comm::collective::{Addends, Sliced};
use crate::device::Topology;
use crate::engine::runtime::Mesh;
use crate::error::Error;
use crate::util::tensor::Flat;

/// The current value and the gradient of one slice of a parameter, which are the inputs of the optimizer's step.
pub(crate) struct Operands {
    pub(crate) value: Flat,
    pub(crate) grad: Addends,
}

/// The learning rate and the gradient clipping factor of one optimizer step.
#[derive(Clone, Copy)]
pub(crate) struct Rate<'a> {
    pub(crate) lr: &'a ModuleLearningRate,
    /// The factor by which the gradients are multiplied to clip them. It is 1 without clipping.
    pub(crate) factor: f64,
}

impl OptimizerState {
    /// Refuses a learning rate that the optimizer cannot use on some parameter.
    pub(crate) fn check_rates(&self, lr: &ModuleLearningRate) -> Result<(), Error> {
        for of in &self.sharing().parameters {
            let rate = lr.lr_from_param(of.id, Some(&of.path));
            check_rate(rate, format_args!(" of `{}`", of.path))?;
        }
        Ok(())
    }

    /// Steps the optimizer on each of the `slices`, on the device or CPU replica that it is assigned to.
    /// Returns each slice's new value and optimizer state. Unless steps are in place, `self` keeps the old states until
    /// `commit`.
    pub(crate) fn step(
        &mut self,
        slices: Vec<Sliced<Operands>>,
        rate: Rate<'_>,
        mesh: &Mesh,
        topology: &Topology,
    ) -> Result<Vec<(Flat, Sliced<SliceState>)>, Error> {
        let sharing = self.sharing();
        let wanted = Vec::from_iter(slices.iter().map(|sliced| sliced.slice.clone()));
        self.prepare(&wanted, &topology.devices, &mesh.transport)?;

        let with_state = |sliced: Sliced<Operands>| {
            let state = self.check_out(&sliced.slice);
            (sharing.owners[sliced.slice.owner], (sliced, state))
        };
        mesh.on_owners(slices.into_iter().map(with_state), |owner, tasks| {
            let (own, transport) = (&topology.devices[owner.device], &*mesh.transport);
            let step = |(sliced, mut state): (Sliced<Operands>, SliceState)| {
                let slice = sliced.slice.clone();
                let value =
                    state.step(sharing.parameter(slice.entry), sliced, rate, transport, own)?;
                #[cfg(feature = "cuda")]
                crate::compat::end_fusion(&value, own.kind);
                Ok((value, Sliced::new(&slice, state)))
            };
            transport.compute(own, || tasks.into_iter().map(step).collect())
        })
    }
}

/// Returns an error if `rate` is negative or not finite. In the message, `whose` follows "the learning rate".
pub(crate) fn check_rate(rate: f64, whose: impl std::fmt::Display) -> Result<(), Error> {
    match rate.is_finite() && rate >= 0.0 {
        true => Ok(()),
        false => Err(Error::config(format!(
            "the learning rate{whose} is {rate}; give a finite one, 0 or more"
        ))),
    }
}
