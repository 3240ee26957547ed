//! Frozen weights that a checkpoint leaves out. It has a checksum of a sample of each, to tell them from other weights.

use std::collections::BTreeMap;

use burn::module::Module;

use crate::comm::group::Call;
use crate::error::Error;
use crate::params::{Role, places};
use crate::train::trainer::Trainer;

/// The checksum of each tensor that is left out, by path.
pub(super) type LeftOut = BTreeMap<String, u32>;

impl<M: Module, W> Trainer<M, W> {
    /// The tensors that the next checkpoint leaves out. All processes call this.
    pub(super) fn left_out(&self, call: &Call) -> Result<LeftOut, Error> {
        if !self.config.leaves_frozen_out {
            return Ok(LeftOut::new());
        }
        let (model, trained) = (&self.state.model, &self.state.trained);
        let entries = &model.placement()?.layout.entries;
        let all = places::<M>(model).into_iter().zip(entries);
        let frozen = all.filter(|(place, entry)| {
            entry.role == Role::Constant && !trained.contains(&place.path)
        });
        self.state
            .checksums(&frozen.map(|(place, _)| place.path).collect(), call)
    }

    /// Refuses a checkpoint that has `left_out` other frozen weights than the model has. All processes call this.
    pub(super) fn check_left_out(&self, left_out: &LeftOut, call: &Call) -> Result<(), Error> {
        let own = self
            .state
            .checksums(&left_out.keys().cloned().collect(), call)?;
        match left_out
            .iter()
            .find(|&(path, saved)| own.get(path) != Some(saved))
        {
            None => Ok(()),
            Some((path, _)) => Err(Error::Mismatch {
                problems: vec![format!(
                    "the checkpoint was saved without its frozen weights, and the model has another `{path}` than that \
                     run had; give the model those weights first, as with `import_pytorch`"
                )],
            }),
        }
    }
}
