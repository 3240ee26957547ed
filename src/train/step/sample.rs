//! Checksums of a small sample of each weight, which tell whether two models have the same weights, sharded or not.

use std::collections::{BTreeMap, HashSet};

use burn::module::Module;
use burn::tensor::DType;

use super::TrainState;
use crate::comm::group::Call;
use crate::error::Error;
use crate::params::{places, visited_tensors};
use crate::util::tensor::{AnyTensor, cast};

/// How many of a weight's first elements go into its checksum. So few always lie in one process's slice of a sharded
/// weight.
const SAMPLE: usize = 256;

impl<M: Module> TrainState<M> {
    /// Returns a checksum of the first few elements of each float tensor at `paths`. All processes call this.
    pub(crate) fn checksums(
        &self,
        paths: &HashSet<String>,
        call: &Call,
    ) -> Result<BTreeMap<String, u32>, Error> {
        let (model, placement) = (self.model(), self.model.placement()?);
        let (mut sampled, mut samples) = (Vec::new(), Vec::new());
        let (places, tensors) = (places::<M>(model), visited_tensors::<M>(model));
        let floats = 0..placement.layout.entries.len();
        for (entry, place, found) in itertools::izip!(floats, places, tensors) {
            let start = match self.sharded.as_ref().filter(|it| it.partition().has(entry)) {
                Some(sharded) => (sharded.slices(entry))
                    .find(|sliced| sliced.slice.range.start == 0)
                    .map(|sliced| AnyTensor::from(sliced.value)),
                None => Some(found.tensor.without_autodiff()),
            };
            if let Some(start) = start.filter(|_| paths.contains(&place.path)) {
                let sample = start.clone().slice(0..start.len().min(SAMPLE)).into_flat();
                samples.push((cast(sample, DType::F32), placement.topology.home()));
                sampled.push(place.path);
            }
        }
        let samples = model.mesh().transport.read_all(samples)?;
        let checksums = samples.iter().map(|it| crc32fast::hash(it.as_bytes()));
        let own = Vec::from_iter(sampled.into_iter().zip(checksums));
        let all = call.all_gather("a sample of its weights", own)?;
        Ok(all.into_iter().flatten().collect())
    }
}
