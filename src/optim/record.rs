//! Merging and splitting optimizer records.
//!
//! A record keeps its fields to itself, so this goes through its bytes. There every key begins
//! with the id of its parameter: `{id}.momentum.moment_1`, or `{id}` alone for the path.

use std::collections::BTreeMap;

use burn::module::ParamId;
use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::store::burn_pack::{Reader, Scalar, Tensor, Writer};

use crate::error::{Error, catch};

/// The state of all shards.
#[derive(Default)]
pub(super) struct Merged {
    tensors: BTreeMap<String, Tensor>,
    scalars: BTreeMap<String, Scalar>,
    paths: BTreeMap<String, String>,
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::format(format!(
        "cannot read the optimizer's state: {error}; restore it with `load_record`"
    ))
}

impl Merged {
    pub(super) fn of(shards: &[ModuleOptimizer]) -> Result<Self, Error> {
        if shards.is_empty() {
            return Err(Error::OptimizerStateLost);
        }
        let mut merged = Self::default();
        for shard in shards {
            let bytes = catch(|| shard.into_bytes()).map_err(unreadable)?;
            let reader = Reader::from_bytes(bytes.map_err(unreadable)?).map_err(unreadable)?;
            merged.scalars.extend(reader.scalars().clone());
            merged.paths.extend(reader.metadata().clone());
            let tensors = reader.into_tensors().map_err(unreadable)?.into_iter();
            merged.tensors.extend(tensors.map(|t| (t.name.clone(), t)));
        }
        Ok(merged)
    }

    /// A record with the state of the wanted parameters.
    pub(super) fn select(
        &self,
        wanted: impl Fn(ParamId) -> bool,
    ) -> Result<OptimizerRecord, Error> {
        let is_wanted = |key: &str| {
            let id = key.split('.').next().and_then(|id| id.parse::<u64>().ok());
            id.is_some_and(|id| wanted(id.into()))
        };
        let tensors = self
            .tensors
            .values()
            .filter(|tensor| is_wanted(&tensor.name));
        let mut writer = Writer::new(tensors.cloned().collect());
        for (key, value) in self.scalars.iter().filter(|(key, _)| is_wanted(key)) {
            writer = writer.with_scalar(key, *value);
        }
        for (key, path) in self.paths.iter().filter(|(key, _)| is_wanted(key)) {
            writer = writer.with_metadata(key, path);
        }
        OptimizerRecord::from_bytes(writer.into_bytes().map_err(unreadable)?).map_err(unreadable)
    }
}
