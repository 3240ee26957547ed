//! An optimizer's state, divided into slices, and the owner that holds each slice.

mod divide;
mod records;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use burn::module::ParamId;
use burn::optim::{ModuleOptimizer, OptimizerRecord};

use super::parameter_state::ParameterState;
use super::sharing::Sharing;
use super::slice_state::SliceState;
use crate::comm::collective::{Slice, Sliced, range_of};
use crate::compat::{SavedState, check_loading};
use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::engine::weights::Placement;
use crate::error::Error;
use crate::params::Layout;

const STATE_IS_LOST: &str = "a part of the optimizer's state is lost with it, and no other device \
    has a copy; `load` the last checkpoint, which puts the weights back too";

#[derive(Clone)]
pub(crate) struct OptimizerState {
    /// The user's optimizer with its settings but without any state.
    pub(crate) blank: ModuleOptimizer,
    /// Whether the optimizer's state is kept on the model's own device alone, so that none is lost with another device.
    pub(crate) stays_home: bool,
    /// Whether a step changes the optimizer's state in place, which saves a copy but loses the state if the step fails.
    pub(crate) steps_in_place: bool,
    /// Whether an in-place step has taken the optimizer's state out and not yet put it back. If it stays set after a
    /// failed step, that state is lost.
    is_checked_out: bool,
    /// Optimizer state that the user passed in or a checkpoint loaded, for the parameters that have not stepped since.
    pub(crate) saved: SavedState,
    stepped: HashMap<ParamId, ParameterState>,
    can_cut: HashMap<ParamId, bool>,
    /// How the optimizer's state was last divided among processes and their devices. `None` before `divide` first runs.
    sharing: Option<Arc<Sharing>>,
    divided_for: Weak<Placement>,
}

impl OptimizerState {
    /// Takes over the settings and the state of the optimizer `given`. The state goes through a record, because
    /// dividing it directly with burn's API takes time that is quadratic in the number of parameters.
    pub(crate) fn new(given: &ModuleOptimizer) -> Result<Self, Error> {
        let mut state = Self::blank(given);
        state.saved.add(|| given.to_record()).map(|()| state)
    }

    /// Creates an empty optimizer state with the settings of `optimizer`.
    pub(crate) fn blank(optimizer: &ModuleOptimizer) -> Self {
        Self {
            blank: optimizer.clone().load_record(OptimizerRecord::default()),
            stays_home: false,
            steps_in_place: false,
            is_checked_out: false,
            saved: SavedState::default(),
            stepped: HashMap::new(),
            can_cut: HashMap::new(),
            sharing: None,
            divided_for: Weak::new(),
        }
    }

    /// Returns a copy with the same settings and options but no optimizer state. Call `divide` on it before it steps.
    pub(crate) fn emptied(&self) -> Self {
        Self {
            stays_home: self.stays_home,
            steps_in_place: self.steps_in_place,
            can_cut: self.can_cut.clone(),
            ..Self::blank(&self.blank)
        }
    }

    /// Returns how the optimizer's state is divided among processes and their devices. Panics if `divide` has not run.
    pub(crate) fn sharing(&self) -> Arc<Sharing> {
        self.sharing.clone().expect("the state has been divided")
    }

    /// Returns how the optimizer's state is divided among processes, or `None` if no other process holds any of it.
    fn shared(&self) -> Option<&Sharing> {
        self.sharing.as_deref().filter(|it| !it.group.is_alone())
    }

    /// Returns an error if an in-place step has failed and lost some of the optimizer's state.
    pub(crate) fn check_whole(&self) -> Result<(), Error> {
        match self.is_checked_out {
            false => Ok(()),
            true => Err(Error::OptimizerStateLost),
        }
    }

    /// Whether the optimizer's state was last divided for this `placement` (the model's list of tensors and its
    /// devices), so that it need not be divided again.
    pub(crate) fn is_divided_for(&self, placement: &Arc<Placement>) -> bool {
        self.divided_for.ptr_eq(&Arc::downgrade(placement))
    }

    /// Frees the optimizer's state of the parameters that `layout`, the list of the module's tensors, no longer has. In
    /// a process group, call this only after `divide`, which matches state to parameters by the main process's ids.
    pub(crate) fn forget_removed(&mut self, layout: &Layout) {
        let ids = HashSet::<_>::from_iter(layout.entries.iter().map(|entry| entry.id));
        self.saved.retain(|id| ids.contains(&id));
        self.stepped.retain(|id, _| ids.contains(id));
        self.can_cut.retain(|id, _| ids.contains(id));
    }

    /// Cuts the optimizer's state so that each of the `slices` has its own, ready for a step on
    /// `devices`. No state is lost if this fails.
    pub(super) fn prepare(
        &mut self,
        slices: &[Slice],
        devices: &[Endpoint],
        transport: &Transport,
    ) -> Result<(), Error> {
        let (sharing, mut must_load) = (self.sharing(), false);
        for slices in slices.chunk_by(|a, b| a.entry == b.entry) {
            let (of, own) = (sharing.parameter(slices[0].entry), range_of(slices));
            let shape = of.shape_of(&own);
            let state = self.stepped.entry(of.id).or_insert_with(|| {
                let saved = self.saved.remove(of.id).unwrap_or_default();
                let slices = vec![(own, SliceState::new(&self.blank, saved))];
                ParameterState {
                    shape: shape.clone(),
                    slices,
                }
            });
            // burn reads optimizer state without a timeout. So first check that a device which holds some but is no
            // longer among `devices` still answers.
            let left_out = state.holders().filter(|holder| !devices.contains(holder));
            transport
                .sync(left_out)
                .map_err(|error| error.unrecoverable(STATE_IS_LOST))?;
            let ranges = state.slices.iter().map(|(range, _)| range);
            if state.shape != shape || !slices.iter().map(|slice| &slice.range).eq(ranges) {
                transport.sync(state.holders())?;
                *state = state.cut(of, slices, &self.blank)?;
            }
            must_load |= state.slices.iter().any(|(_, state)| state.is_to_load());
        }
        if must_load { check_loading() } else { Ok(()) }
    }

    /// Returns the optimizer's state of `slice` for a step to change: a copy, or the state itself if
    /// steps are in place. `prepare` must have run for `slice`.
    pub(super) fn check_out(&mut self, slice: &Slice) -> SliceState {
        if !self.steps_in_place {
            return self.of(slice).clone();
        }
        self.is_checked_out = true;
        let blank = SliceState::new(&self.blank, SavedState::default());
        std::mem::replace(self.of(slice), blank)
    }

    /// Stores the new optimizer state that a step has computed for each parameter slice.
    pub(crate) fn commit(&mut self, states: Vec<Sliced<SliceState>>) {
        for Sliced { slice, value } in states {
            *self.of(&slice) = value;
        }
        self.is_checked_out = false;
    }

    fn of(&mut self, slice: &Slice) -> &mut SliceState {
        let id = self.sharing().parameter(slice.entry).id;
        let slices = &mut self.stepped.get_mut(&id).expect("it is prepared").slices;
        let at = slices.partition_point(|(range, _)| range.start < slice.range.start);
        &mut slices[at].1
    }

    /// The optimizer's state of each parameter slice that has been updated.
    #[cfg(all(test, feature = "flex"))]
    pub(crate) fn slices(&self) -> impl Iterator<Item = &SliceState> {
        self.stepped
            .values()
            .flat_map(|of| &of.slices)
            .map(|(_, state)| state)
    }
}
