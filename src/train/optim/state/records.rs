//! Reading the optimizer's state into records and back, in one process or across a group.

use burn::module::ParamId;

use super::OptimizerState;
use crate::comm::group::{Call, ProcessGroup};
use crate::compat::SavedState;
use crate::device::transport::Transport;
use crate::error::Error;
use crate::train::optim::parameter_state::ParameterState;

impl OptimizerState {
    /// Adds `whole`, the optimizer state of parameters that have none yet. In a group all processes must call this, and
    /// the main process's `whole` is scattered among them.
    pub(crate) fn take_in(&mut self, call: &Call, whole: SavedState) -> Result<(), Error> {
        let own = match self.shared() {
            Some(sharing) => sharing.scatter(call, whole)?,
            None => whole,
        };
        self.saved.append(own);
        Ok(())
    }

    /// The ids of the parameters for which this process holds optimizer state.
    pub(super) fn ids(&self) -> impl Iterator<Item = ParamId> {
        self.saved.ids().chain(self.stepped.keys().copied())
    }

    /// Returns this process's optimizer state for the parameters `ids`. burn reads without a timeout and does not say
    /// which device failed, so the devices are synced before the read, and again if it fails.
    pub(crate) fn save_of(
        &self,
        ids: &[ParamId],
        transport: &Transport,
    ) -> Result<SavedState, Error> {
        self.check_whole()?;
        let holders = || {
            ids.iter()
                .filter_map(|id| self.stepped.get(id))
                .flat_map(ParameterState::holders)
        };
        let _call = transport.begin_call();
        transport.sync(holders())?;
        self.read(ids.iter().copied())
            .map_err(|error| transport.sync(holders()).err().unwrap_or(error))
    }

    /// Moves all the optimizer state that this process holds to host memory.
    #[cfg(feature = "train")]
    pub(crate) fn move_to_host(&mut self, transport: &Transport) -> Result<(), Error> {
        self.saved = self.save_of(&Vec::from_iter(self.ids()), transport)?;
        self.stepped.clear();
        Ok(())
    }

    /// Returns this process's optimizer state for the parameters `ids`, as the plain optimizer would record it.
    pub(super) fn read(&self, ids: impl Iterator<Item = ParamId>) -> Result<SavedState, Error> {
        let mut all = SavedState::default();
        for id in ids {
            all.append(match self.stepped.get(&id) {
                Some(parameter) => parameter.save()?,
                None => self.saved.get(id).unwrap_or_default(),
            });
        }
        Ok(all)
    }

    /// Returns the whole optimizer state in every process of the group. All processes must call this.
    pub(crate) fn save_everywhere(&self) -> Result<SavedState, Error> {
        let Some(sharing) = self.shared() else {
            return self.read(self.ids());
        };
        sharing.group.call(|call| {
            call.all_gather("`to_record`", ())?;
            let whole = sharing.broadcast(call, sharing.gather(call, self.read(self.ids())?)?)?;
            call.vote().map(|()| whole)
        })
    }

    /// Joins the optimizer state that `save_of` returned in each process, here `own`. Only the main process receives
    /// the result.
    pub(crate) fn gather(
        &self,
        group: &ProcessGroup,
        call: &Call,
        own: SavedState,
    ) -> Result<SavedState, Error> {
        match self.shared() {
            None => Ok(own),
            Some(sharing) if sharing.group == *group => sharing.gather(call, own),
            Some(_) => Err(Error::config(
                "the optimizer's state is shared by another group than the model's; carry it over \
                 through a checkpoint, or through `to_record` and `load_record`",
            )),
        }
    }
}
