//! Cutting a measured batch.

use burn::tensor::Device;

use super::Scatter;
use crate::error::Error;
use crate::knot::Knot;
use crate::shard::Shard;
use crate::transfer::Wire;

/// The next so many rows, and where they go.
#[derive(Debug)]
pub(crate) struct Piece {
    pub(crate) rows: usize,
    pub(crate) device: Device,
}

/// The shards that [`Scatter::scatter`] is to make.
#[derive(Debug)]
pub struct Split<'a> {
    pieces: &'a [Piece],
    pub(crate) wire: &'a Wire,
    pub(crate) dim: usize,
    pub(crate) differentiable: bool,
    pub(crate) knot: Knot,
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
    wire: &Wire,
) -> Result<Vec<Shard<I>>, Error> {
    let mut split = Split {
        pieces,
        wire,
        dim: 0,
        differentiable,
        knot: Knot::default(),
    };
    let values = split.field(input)?;
    split.knot.tie(wire)?;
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
            knot: split.knot.clone(),
        })
    };
    values.into_iter().zip(pieces).map(shard).collect()
}
