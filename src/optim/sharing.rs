//! An optimizer's state among the processes of a group.
//!
//! Each process keeps the state of its own span of each trainable parameter, as if that were a flat parameter.
//! The state of any other parameter, such as one that has been frozen, is whole in all of them.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::ParamId;
use burn::tensor::{DType, TensorData};

use super::parts::Parameter;
use crate::collective::Division;
use crate::compat::SavedState;
use crate::error::Error;
use crate::group::{Call, ProcessGroup};

const TOPIC: &str = "the optimizer's state";

#[derive(PartialEq)]
pub(super) struct Sharing {
    pub(super) group: ProcessGroup,
    pub(super) parameters: Vec<Parameter>,
    pub(super) division: Arc<Division>,
}

impl Sharing {
    /// What this process keeps of `whole`.
    pub(super) fn keep_own(&self, mut whole: SavedState) -> Result<SavedState, Error> {
        for of in &self.parameters {
            let span = self.division.span(of.entry, self.group.rank());
            let Some((state, span)) = whole.remove(of.id).zip(span) else {
                continue;
            };
            whole.append(match span.len() == of.shape.num_elements() {
                true => state,
                false => state
                    .cut(&of.shape, &[span])
                    .ok_or_else(|| of.resized())?
                    .remove(0),
            });
        }
        Ok(whole)
    }

    /// Undoes `keep_own`, in the processes that `wants` it. The others get what is left of `own`.
    pub(super) fn gather(
        &self,
        call: &Call,
        mut own: SavedState,
        wants: impl Fn(usize) -> bool,
    ) -> Result<SavedState, Error> {
        // Ids differ between processes, so spans travel under the index of their entry.
        let by_entry = |of: &Parameter| ParamId::from(of.entry as u64);
        let mut spans = SavedState::default();
        for of in &self.parameters {
            spans.append(
                own.remove(of.id)
                    .unwrap_or_default()
                    .rename(|_| Some(by_entry(of))),
            );
        }
        let bytes = spans.clone().into_bytes()?;
        let len = bytes.len();
        let data = vec![TensorData::from_bytes(bytes, [len], DType::U8)];
        call.send(call.peers().filter(|&to| wants(to)), TOPIC, (&(), data));
        if !wants(call.rank()) {
            return Ok(own);
        }

        let mut all = HashMap::from([(call.rank(), spans)]);
        for from in call.peers() {
            let ((), mut data) = call.receive(from, TOPIC)?;
            all.entry(from)
                .or_default()
                .add_bytes(data.remove(0).into_parts().0)?;
        }
        for of in &self.parameters {
            let take = |(process, _)| all.get_mut(&process)?.remove(by_entry(of));
            let mut spans = Vec::from_iter(self.division.spans(of.entry).filter_map(take));
            let whole = match spans.len() {
                1 => spans.remove(0),
                _ => SavedState::join(&spans, &of.shape)?,
            };
            own.append(whole.rename(|_| Some(of.id)));
        }
        Ok(own)
    }
}
