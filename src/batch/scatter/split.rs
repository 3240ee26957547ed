//! Cutting a measured batch.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::Device;

use super::Scatter;
use crate::batch::Shard;
use crate::compat::SharedGraph;
use crate::error::Error;
use crate::runtime::{Endpoint, Transport};
use crate::store::{ParamStore, SharedKey, SharedStores};

/// The next so many rows, and where they go.
#[derive(Debug)]
pub(crate) struct Piece {
    pub(crate) rows: usize,
    /// The device as the caller named it.
    pub(crate) device: Device,
    pub(crate) endpoint: Endpoint,
}

/// The shards that [`Scatter::scatter`] is to make.
#[derive(Debug)]
pub struct Split<'a> {
    pub(super) pieces: &'a [Piece],
    /// Where shared inputs are kept between calls, and how many of each type this one has had.
    stores: Option<&'a SharedStores>,
    shared_counts: HashMap<TypeId, usize>,
    pub(crate) transport: &'a Transport,
    pub(crate) dim: usize,
    pub(crate) differentiable: bool,
    pub(crate) graph: SharedGraph,
}

impl<'a> Split<'a> {
    /// The row count and the device of each shard, in the order of the rows.
    pub fn shards(&self) -> impl ExactSizeIterator<Item = (usize, &'a Device)> + use<'a> {
        self.pieces.iter().map(|piece| (piece.rows, &piece.device))
    }

    /// Splits a part of the value, into exactly one value per shard.
    ///
    /// # Errors
    ///
    /// Those of the part, or if it makes another number of values.
    pub fn field<T: Scatter>(&mut self, value: T) -> Result<Vec<T>, Error> {
        let parts = value.scatter(self)?;
        if parts.len() == self.pieces.len() {
            return Ok(parts);
        }
        Err(Error::Scatter {
            path: std::any::type_name::<T>().to_owned(),
            reason: format!(
                "its `Scatter` made {} values for {} shards; make one per item of `Split::shards`",
                parts.len(),
                self.pieces.len()
            ),
        })
    }

    /// The store for the next shared input of type `T`.
    pub(super) fn store_for<T: 'static>(&mut self) -> Arc<ParamStore> {
        let kind = TypeId::of::<T>();
        let count = self.shared_counts.entry(kind).or_default();
        let ordinal = std::mem::replace(count, *count + 1);
        let kept = self
            .stores
            .map(|stores| stores.get(SharedKey { kind, ordinal }));
        kept.unwrap_or_default()
    }

    pub(crate) fn along<T: Scatter>(&mut self, dim: usize, value: T) -> Result<Vec<T>, Error> {
        let outer = std::mem::replace(&mut self.dim, dim);
        let parts = self.field(value);
        self.dim = outer;
        parts
    }
}

pub(crate) fn split<I: Scatter>(
    input: I,
    pieces: &[Piece],
    differentiable: bool,
    transport: &Transport,
    stores: Option<&SharedStores>,
) -> Result<Vec<Shard<I>>, Error> {
    let mut split = Split {
        pieces,
        stores,
        shared_counts: HashMap::new(),
        transport,
        dim: 0,
        differentiable,
        graph: SharedGraph::default(),
    };
    let values = split.field(input)?;
    split.graph.merge(transport)?;
    let shard = |(value, piece): (I, &Piece)| {
        let weight = value.weight().unwrap_or(piece.rows as f64);
        if !(weight.is_finite() && weight >= 0.0) {
            return Err(Error::Scatter {
                path: "input".to_owned(),
                reason: format!("a shard's weight is {weight}; it must be finite, and 0 or more"),
            });
        }
        Ok(Shard {
            value,
            rows: piece.rows,
            weight,
            device: piece.device.clone(),
            endpoint: piece.endpoint.clone(),
            graph: split.graph.clone(),
        })
    };
    values.into_iter().zip(pieces).map(shard).collect()
}
