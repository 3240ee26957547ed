//! Frozen weights that a checkpoint leaves out. The checkpoint stores the checksum of a sample of each, so that `load`
//! can check that the model has the same frozen weights.

use std::collections::BTreeMap;

use burn::module::Module;

use crate::comm::group::Call;
use crate::error::Error;
use crate::params::{Role, places};
use crate::train::trainer::Trainer;

/// The frozen tensors that a checkpoint leaves out: the checksum of a sample of each, by path.
pub(super) type LeftOut = BTreeMap<String, u32>;

impl<M: Module, W> Trainer<M, W> {
    /// Returns the frozen tensors that the next checkpoint leaves out, with their checksums. All processes call this.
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
        let paths = frozen.map(|(place, _)| place.path).collect();
        self.state.checksums(&paths, call)
    }

    /// Returns an error unless the model's frozen weights match the checksums that a checkpoint stored in `left_out`.
    /// All processes call this.
    pub(super) fn check_left_out(&self, left_out: &LeftOut, call: &Call) -> Result<(), Error> {
        let paths = left_out.keys().cloned().collect();
        let own = self.state.checksums(&paths, call)?;
        let differs = |path: &&String| own.get(*path) != left_out.get(*path);
        let problem = left_out.keys().find(differs).map(|path| {
            format!(
                "the checkpoint was saved without its frozen weights, and the model has another `{path}` than that \
                 run had; give the model those weights first, as with `import_pytorch`"
            )
        });
        Error::unless_empty(Vec::from_iter(problem))
    }
}
