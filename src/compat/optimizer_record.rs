//! Merging and splitting optimizer records.
//!
//! A record keeps its fields to itself, so this goes through its bytes. There every key begins
//! with the id of its parameter: `{id}.momentum.moment_1`, or `{id}` alone for the path.

use std::collections::BTreeMap;

use burn::module::ParamId;
use burn::optim::OptimizerRecord;
use burn::store::burn_pack::{Reader, Scalar, Tensor, Writer};

use crate::error::{Error, catch};

/// Optimizer state in host memory, by parameter.
#[derive(Clone, Default)]
pub(crate) struct SavedState(BTreeMap<u64, Fields>);

#[derive(Clone, Default)]
struct Fields {
    tensors: Vec<Tensor>,
    scalars: Vec<(String, Scalar)>,
    paths: Vec<(String, String)>,
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::format(format!(
        "cannot read the optimizer's state: {error}; restore it with `load_record`"
    ))
}

impl SavedState {
    /// Adds the state in the record that `read` gives. Reading it from a device may panic.
    pub(crate) fn add(&mut self, read: impl FnOnce() -> OptimizerRecord) -> Result<(), Error> {
        let bytes = catch(|| read().into_bytes()).map_err(unreadable)?;
        let reader = Reader::from_bytes(bytes.map_err(unreadable)?).map_err(unreadable)?;
        for (key, value) in reader.scalars() {
            self.fields(key)?.scalars.push((key.clone(), *value));
        }
        for (key, path) in reader.metadata() {
            self.fields(key)?.paths.push((key.clone(), path.clone()));
        }
        for tensor in reader.into_tensors().map_err(unreadable)? {
            self.fields(&tensor.name)?.tensors.push(tensor);
        }
        Ok(())
    }

    /// Takes out the state of one parameter.
    pub(crate) fn remove(&mut self, id: ParamId) -> Option<Self> {
        Some(Self([self.0.remove_entry(&id.val())?].into()))
    }

    pub(crate) fn into_record(self) -> Result<OptimizerRecord, Error> {
        let tensors = self.0.values().flat_map(|fields| &fields.tensors);
        let mut writer = Writer::new(tensors.cloned().collect());
        for fields in self.0.values() {
            for (key, value) in &fields.scalars {
                writer = writer.with_scalar(key, *value);
            }
            for (key, path) in &fields.paths {
                writer = writer.with_metadata(key, path);
            }
        }
        OptimizerRecord::from_bytes(writer.into_bytes().map_err(unreadable)?).map_err(unreadable)
    }

    fn fields(&mut self, key: &str) -> Result<&mut Fields, Error> {
        let id = key.split('.').next().and_then(|id| id.parse().ok());
        let id = id.ok_or_else(|| unreadable(format_args!("`{key}` names no parameter")))?;
        Ok(self.0.entry(id).or_default())
    }
}
