//! The state of one gather.

use std::fmt::Display;

use burn::tensor::kind::Autodiff;
use burn::tensor::{Device, Tensor};

use super::Gather;
use crate::error::Error;
use crate::field_path::FieldPath;
use crate::report::Cargo;
use crate::shard::Shard;
use crate::tensor::{Flat, flatten, rename_kind, tracked, with_context};
use crate::transfer::Wire;

/// What becomes of the graphs behind the outputs.
#[derive(Debug)]
pub(crate) enum Tracking<'a> {
    /// They continue on the home device.
    Keep,
    /// They end, and the outputs are plain.
    Drop,
    /// They end, and a new one starts on the home device. The places are listed.
    Cut(&'a mut Vec<Cut>),
}

/// A tracked output of a shard, and the leaf that stands for it on the home device.
#[derive(Debug)]
pub(crate) struct Cut {
    pub(crate) shard: usize,
    pub(crate) output: Flat,
    pub(crate) leaf: Flat,
}

/// The shards that [`Gather::gather`] joins.
#[derive(Debug)]
pub struct Join<'a> {
    shards: Vec<Shard<()>>,
    home: &'a Device,
    wire: &'a Wire,
    tracking: Tracking<'a>,
    path: FieldPath,
    pub(crate) dim: usize,
    pub(crate) pad: bool,
}

impl Join<'_> {
    /// The rows, the weight and the device of each shard, in order.
    pub fn shards(&self) -> &[Shard<()>] {
        &self.shards
    }

    /// The device that the result belongs on.
    pub fn home(&self) -> &Device {
        self.home
    }

    /// Joins a part of the value, from one value per shard. `name` goes into error messages.
    ///
    /// # Errors
    ///
    /// Those of the part, or if there is another number of values.
    pub fn field<T: Gather>(&mut self, name: impl Display, parts: Vec<T>) -> Result<T, Error> {
        let mark = self.path.enter(name);
        let (count, shards) = (parts.len(), self.shards.len());
        let joined = if count == shards {
            T::gather(parts, self)
        } else {
            Err(self.error(format!(
                "there are {count} values for {shards} shards; pass one per shard"
            )))
        };
        self.path.leave(mark);
        joined
    }

    /// An [`Error::Gather`] that names the value being joined.
    pub fn error(&self, reason: impl Into<String>) -> Error {
        Error::Gather {
            path: self.path.text(),
            reason: reason.into(),
        }
    }

    /// Runs `f` with other settings for the tensors inside.
    pub(crate) fn with<T>(&mut self, dim: usize, pad: bool, f: impl FnOnce(&mut Self) -> T) -> T {
        let outer = (self.dim, self.pad);
        (self.dim, self.pad) = (dim, pad);
        let result = f(self);
        (self.dim, self.pad) = outer;
        result
    }

    /// One shard's tensor, on the home device.
    pub(crate) fn bring<const D: usize, K: Autodiff>(
        &mut self,
        shard: usize,
        tensor: Tensor<D, K>,
    ) -> Result<Tensor<D, K>, Error> {
        let (wire, home) = (self.wire, self.home);
        match (&mut self.tracking, tracked(&tensor)) {
            (Tracking::Drop, _) => wire.send(tensor.without_autodiff(), home, Cargo::Batch),
            (Tracking::Cut(cuts), Some(output)) => {
                let (shape, output) = (output.shape(), flatten(output));
                let value = wire.send(output.clone().without_autodiff(), home, Cargo::Batch)?;
                let leaf = with_context(value, &output.device()).require_grad();
                let joined = leaf.clone().reshape::<D, _>(shape);
                cuts.push(Cut {
                    shard,
                    output,
                    leaf,
                });
                Ok(rename_kind(joined))
            }
            _ => wire.send(tensor, home, Cargo::Batch),
        }
    }
}

pub(crate) fn join<'a, O: Gather>(
    shards: Vec<Shard<O>>,
    home: &'a Device,
    tracking: Tracking<'a>,
    wire: &'a Wire,
) -> Result<O, Error> {
    if shards.is_empty() {
        return Err(Error::EmptyBatch);
    }
    let (parts, shards) = shards.into_iter().map(Shard::open).unzip();
    let mut join = Join {
        shards,
        home,
        wire,
        tracking,
        path: FieldPath::new("output"),
        dim: 0,
        pad: false,
    };
    O::gather(parts, &mut join)
}
