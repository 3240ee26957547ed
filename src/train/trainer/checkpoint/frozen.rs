//! Frozen weights that a checkpoint leaves out. It has a checksum of a sample of each, to tell them from other weights.

use std::collections::{BTreeMap, HashSet};

use burn::module::Module;

use crate::comm::group::Call;
use crate::error::Error;
use crate::params::{Role, places, visited_tensors};
use crate::train::trainer::Trainer;
use crate::util::tensor::AnyTensor;

/// The sample is so many elements from the start, which are in one part however a weight is cut.
const SAMPLE: usize = 256;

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
        self.checksums(&frozen.map(|(place, _)| place.path).collect(), call)
    }

    /// Refuses a checkpoint that has `left_out` other frozen weights than the model has. All processes call this.
    pub(super) fn check_left_out(&self, left_out: &LeftOut, call: &Call) -> Result<(), Error> {
        let own = self.checksums(&left_out.keys().cloned().collect(), call)?;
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

    /// The checksums of the tensors at `paths`.
    fn checksums(&self, paths: &HashSet<String>, call: &Call) -> Result<LeftOut, Error> {
        let (model, mut own) = (&self.state.model, LeftOut::new());
        let all = places::<M>(model)
            .into_iter()
            .zip(visited_tensors::<M>(model));
        for (place, found) in all.filter(|(place, _)| paths.contains(&place.path)) {
            let start = match self.sharded(&place.path) {
                Some((sharded, weight)) => (sharded.shares(weight.entry))
                    .find(|share| share.part.range.start == 0)
                    .map(|share| AnyTensor::from(share.value)),
                None => Some(found.tensor.without_autodiff()),
            };
            let Some(start) = start else { continue };
            let sample = start.clone().slice(0..start.len().min(SAMPLE));
            let sample = model.mesh().transport.read_any(sample)?.convert::<f32>();
            own.insert(place.path, crc32fast::hash(sample.as_bytes()));
        }
        let all = call.all_gather("its frozen weights", own)?;
        Ok(all.into_iter().flatten().collect())
    }
}
