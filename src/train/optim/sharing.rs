//! How an optimizer's state is divided among the processes of a group, and sent between them.
//!
//! Each process keeps the state of its own slice of each trainable parameter, as if that slice were a flat parameter.
//! The main process keeps all other state, such as that of a parameter which has been frozen. Whenever a parameter's
//! slices change, its state passes through the main process, so the main process's parameter ids decide which state
//! belongs to which parameter.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::ParamId;
use burn::tensor::{DType, TensorData};

use super::parameter::Parameter;
use crate::comm::collective::Partition;
use crate::comm::group::{Call, MAIN, Payload, ProcessGroup};
use crate::compat::SavedState;
use crate::device::Owner;
use crate::error::Error;

const TOPIC: &str = "the optimizer's state";

pub(crate) struct Sharing {
    pub(crate) group: ProcessGroup,
    /// The parameter id of each of the module's float tensors. Ids differ between processes, so optimizer state is sent
    /// under the tensor's index in this list instead.
    pub(crate) ids: Vec<ParamId>,
    /// The trainable parameters, in the order in which the module visits them.
    pub(crate) parameters: Vec<Parameter>,
    /// This process's devices or CPU replicas that update parameters. `partition` names them by their index here.
    pub(crate) owners: Vec<Owner>,
    pub(crate) partition: Arc<Partition>,
    /// Which process holds each slice of a `ShardedTrainer`'s sharded weights, trainable or frozen. `partition`
    /// includes these slices too.
    pub(crate) sharded: Arc<Partition>,
}

impl Sharing {
    pub(super) fn parameter(&self, entry: usize) -> &Parameter {
        &self.parameters[self.parameters.partition_point(|of| of.entry < entry)]
    }

    /// Whether `other` gives each process the same elements of the parameter `of`, so that its optimizer state need not
    /// move between processes. A process may still divide its elements differently among its own devices.
    pub(super) fn has_same_ranges(&self, other: &Self, of: &Parameter) -> bool {
        let has = |it: &Self| {
            let at = it.parameters.partition_point(|own| own.entry < of.entry);
            it.parameters.get(at) == Some(of)
        };
        let [own, others] = [self, other].map(|it| it.partition.ranges(of.entry));
        self.group == other.group && has(self) && has(other) && own.eq(others)
    }

    /// Cuts the main process's `whole` optimizer state into slices, and sends each process its own. Returns the state
    /// that this process keeps. All processes must call this.
    pub(super) fn scatter(&self, call: &Call, mut whole: SavedState) -> Result<SavedState, Error> {
        if call.rank() != MAIN {
            return self.unpack(call.receive(MAIN, TOPIC)?);
        }
        let mut all = vec![SavedState::default(); call.size()];
        for of in &self.parameters {
            let Some(state) = whole.remove(of.id) else {
                continue;
            };
            let (processes, ranges): (Vec<_>, Vec<_>) = self.partition.ranges(of.entry).unzip();
            let cut = state.cut(&of.shape, &ranges).ok_or_else(|| of.resized())?;
            for (process, state) in processes.into_iter().zip(cut) {
                all[process].append(state);
            }
        }
        for to in call.peers() {
            call.send([to], TOPIC, &(), self.pack(std::mem::take(&mut all[to]))?);
        }
        whole.append(all.swap_remove(MAIN));
        Ok(whole)
    }

    /// Joins the optimizer state of all processes, of which `own` is this process's. Returns the whole state in the
    /// main process, and an empty state in the others.
    pub(super) fn gather(&self, call: &Call, mut own: SavedState) -> Result<SavedState, Error> {
        if call.rank() != MAIN {
            call.send([MAIN], TOPIC, &(), self.pack(own)?);
            return Ok(SavedState::default());
        }
        let receive = |from| Ok((from, self.unpack(call.receive(from, TOPIC)?)?));
        let mut others: HashMap<_, _> = call.peers().map(receive).collect::<Result<_, Error>>()?;
        for of in &self.parameters {
            let take = |(process, _)| others.get_mut(&process).unwrap_or(&mut own).remove(of.id);
            let states = Vec::from_iter(self.partition.ranges(of.entry).filter_map(take));
            own.append(SavedState::join(&states, &of.shape)?);
        }
        Ok(own)
    }

    /// Sends the main process's `whole` optimizer state to every process, and returns it there.
    pub(super) fn broadcast(&self, call: &Call, whole: SavedState) -> Result<SavedState, Error> {
        let payload = call.broadcast(MAIN, TOPIC, || Ok(((), self.pack(whole.clone())?)))?;
        match call.rank() {
            MAIN => Ok(whole),
            _ => self.unpack(payload),
        }
    }

    fn pack(&self, state: SavedState) -> Result<Vec<TensorData>, Error> {
        let mut entries =
            HashMap::<_, _>::from_iter(self.ids.iter().map(ParamId::val).zip(0_u64..));
        // Cloned parameters share an id. The optimizer's state under that id belongs to the clone that trains.
        entries.extend((self.parameters.iter()).map(|of| (of.id.val(), of.entry as u64)));
        let bytes = state
            .rename(|id| Some((*entries.get(&id)?).into()))
            .into_bytes()?;
        let len = bytes.len();
        Ok(vec![TensorData::from_bytes(bytes, [len], DType::U8)])
    }

    fn unpack(&self, ((), mut data): Payload<()>) -> Result<SavedState, Error> {
        let mut state = SavedState::default();
        state.add_bytes(data.remove(0).into_parts().0)?;
        Ok(state.rename(|entry| self.ids.get(entry as usize).copied()))
    }
}
