//! How an optimizer's state is divided, and its way between the processes of a group.
//!
//! Each process keeps the state of its own span of each trainable parameter, as if that were a flat parameter. The
//! main process keeps all other state, such as that of a parameter which has been frozen. Whenever a parameter's spans
//! change, its state passes through the main process, so its ids say which state belongs to which parameter.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::ParamId;
use burn::tensor::{DType, TensorData};

use super::parameter::Parameter;
use crate::comm::collective::Partition;
use crate::comm::group::{Call, MAIN, Payload, ProcessGroup};
use crate::compat::SavedState;
use crate::error::Error;

const TOPIC: &str = "the optimizer's state";

pub(crate) struct Sharing {
    pub(crate) group: ProcessGroup,
    /// The id of each entry. Ids differ between processes, so state travels under the index of its entry.
    pub(crate) ids: Vec<ParamId>,
    /// The trainable parameters, in the order of their entries.
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) partition: Arc<Partition>,
    /// The parts of the sharded weights, whether they train or not. They are in `partition` too.
    pub(crate) sharded: Arc<Partition>,
}

impl Sharing {
    pub(super) fn parameter(&self, entry: usize) -> &Parameter {
        &self.parameters[self.parameters.partition_point(|of| of.entry < entry)]
    }

    /// Whether `other` gives each process the same elements of the parameter `of`, so that its state need not move
    /// between processes. A process may still divide its elements differently among its own owners.
    pub(super) fn has_same_spans(&self, other: &Self, of: &Parameter) -> bool {
        let has = |it: &Self| {
            let at = it.parameters.partition_point(|own| own.entry < of.entry);
            it.parameters.get(at) == Some(of)
        };
        self.group == other.group
            && has(self)
            && has(other)
            && self
                .partition
                .spans(of.entry)
                .eq(other.partition.spans(of.entry))
    }

    /// What this process keeps of the main one's `whole` state.
    pub(super) fn scatter(&self, call: &Call, mut whole: SavedState) -> Result<SavedState, Error> {
        if call.rank() != MAIN {
            return self.unpack(call.receive(MAIN, TOPIC)?);
        }
        let mut all = vec![SavedState::default(); call.size()];
        for of in &self.parameters {
            let Some(state) = whole.remove(of.id) else {
                continue;
            };
            let (processes, spans): (Vec<_>, Vec<_>) = self.partition.spans(of.entry).unzip();
            let cut = state.cut(&of.shape, &spans).ok_or_else(|| of.resized())?;
            for (process, span) in processes.into_iter().zip(cut) {
                all[process].append(span);
            }
        }
        for to in call.peers() {
            call.send([to], TOPIC, (&(), self.pack(std::mem::take(&mut all[to]))?));
        }
        whole.append(all.swap_remove(MAIN));
        Ok(whole)
    }

    /// Undoes `scatter`. Only the main process gets any state.
    pub(super) fn gather(&self, call: &Call, mut own: SavedState) -> Result<SavedState, Error> {
        if call.rank() != MAIN {
            call.send([MAIN], TOPIC, (&(), self.pack(own)?));
            return Ok(SavedState::default());
        }
        let receive = |from| Ok((from, self.unpack(call.receive(from, TOPIC)?)?));
        let mut others: HashMap<_, _> = call.peers().map(receive).collect::<Result<_, Error>>()?;
        for of in &self.parameters {
            let take = |(process, _)| others.get_mut(&process).unwrap_or(&mut own).remove(of.id);
            let spans = Vec::from_iter(self.partition.spans(of.entry).filter_map(take));
            own.append(SavedState::join(&spans, &of.shape)?);
        }
        Ok(own)
    }

    /// The `whole` state of the main process, in every process.
    pub(super) fn broadcast(&self, call: &Call, whole: SavedState) -> Result<SavedState, Error> {
        let payload = call.broadcast((MAIN, TOPIC), || Ok(((), self.pack(whole.clone())?)))?;
        match call.rank() {
            MAIN => Ok(whole),
            _ => self.unpack(payload),
        }
    }

    fn pack(&self, state: SavedState) -> Result<Vec<TensorData>, Error> {
        let mut entries =
            HashMap::<_, _>::from_iter(self.ids.iter().map(ParamId::val).zip(0_u64..));
        // Among clones, which share an id, the state belongs to the one that trains.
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
