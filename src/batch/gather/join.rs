//! The state of one gather.

use std::fmt::Display;

use burn::tensor::kind::Autodiff;
use burn::tensor::{Device, Tensor};

use super::Gather;
use crate::batch::{FieldPath, Shard};
use crate::error::Error;
use crate::params::{AnyTensor, Flat, flatten, rename_kind, tracked, with_context};
use crate::runtime::{Content, Endpoint, Transport};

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
    pub(crate) endpoint: Endpoint,
    pub(crate) leaf: Flat,
}

/// The shards that [`Gather::gather`] joins.
#[derive(Debug)]
pub struct Join<'a> {
    shards: Vec<Shard<()>>,
    home: &'a Device,
    endpoint: Endpoint,
    /// A corner of each tensor that has been joined on a device which reports failures late.
    joined: Vec<Flat>,
    transport: &'a Transport,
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

    /// Has the gather fail, in the end, if the home could not compute `tensor`.
    pub(crate) fn checked<const D: usize, K: Autodiff>(
        &mut self,
        tensor: Tensor<D, K>,
    ) -> Tensor<D, K> {
        if self.endpoint.kind.has_streams() {
            self.joined.extend(AnyTensor::new(tensor.clone()).corner());
        }
        tensor
    }

    /// One shard's tensor, on the home device.
    pub(crate) fn bring<const D: usize, K: Autodiff>(
        &mut self,
        shard: usize,
        tensor: Tensor<D, K>,
    ) -> Result<Tensor<D, K>, Error> {
        let source = (self.transport).locate_near(&tensor.device(), &self.shards[shard].endpoint);
        let (transport, home) = (self.transport, &self.endpoint);
        let content = Some(Content::Batch);
        match (&mut self.tracking, tracked(&tensor)) {
            (Tracking::Drop, _) => {
                transport.send_from(tensor.without_autodiff(), &source, home, content)
            }
            (Tracking::Cut(cuts), Some(output)) => {
                let (shape, output) = (output.shape(), flatten(output));
                let value = transport.send_from(
                    output.clone().without_autodiff(),
                    &source,
                    home,
                    content,
                )?;
                let leaf = with_context(value, &output.device()).require_grad();
                let joined = leaf.clone().reshape::<D, _>(shape);
                cuts.push(Cut {
                    shard,
                    output,
                    endpoint: source,
                    leaf,
                });
                Ok(rename_kind(joined))
            }
            _ => transport.send_from(tensor, &source, home, content),
        }
    }
}

pub(crate) fn join<'a, O: Gather>(
    shards: Vec<Shard<O>>,
    home: &'a Device,
    tracking: Tracking<'a>,
    transport: &'a Transport,
) -> Result<O, Error> {
    if shards.is_empty() {
        return Err(Error::EmptyBatch);
    }
    let (parts, shards) = shards.into_iter().map(Shard::open).unzip();
    let mut join = Join {
        shards,
        home,
        endpoint: transport.locate(home),
        joined: Vec::new(),
        transport,
        tracking,
        path: FieldPath::new("output"),
        dim: 0,
        pad: false,
    };
    let output = O::gather(parts, &mut join)?;
    transport.confirm(&join.endpoint, join.joined)?;
    Ok(output)
}
