//! `Scatter` for what has rows: tensors, `Rows`, `Along` and LSTM states.

use burn::nn::LstmState;
use burn::tensor::Tensor;
use burn::tensor::kind::Basic;

use super::{Measure, Piece, Scatter, Split};
use crate::batch::{Along, Rows};
use crate::error::Error;
use crate::params::{rename_kind, tracked};
use crate::runtime::Content;

impl<const D: usize, K: Basic> Scatter for Tensor<D, K> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        let dim = batch.dim;
        let Some(&rows) = self.dims().get(dim) else {
            return Err(batch.error(format!(
                "dim {dim} is out of range for shape {:?}; dimensions count from 0",
                self.dims()
            )));
        };
        if tracked(self).is_some() {
            batch.allow_tracked()?;
        }
        batch.autodiff |= self.device().is_autodiff();
        batch.rows(rows)
    }

    fn scatter(mut self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        if let Some(tracked) = tracked(&self) {
            let link = split.graph.link(tracked);
            self = rename_kind(link);
        }
        let mut start = 0;
        let cut = |&Piece {
                       rows, ref endpoint, ..
                   }| {
            let shard = match split.shards().len() {
                1 => self.clone(),
                _ => self.clone().narrow(split.dim, start, rows),
            };
            start += rows;
            split.transport.send(shard, endpoint, Content::Batch)
        };
        split.pieces.iter().map(cut).collect()
    }
}

impl<T: Send> Scatter for Rows<T> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        batch.rows(self.len())
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        let mut elements = self.0.into_iter();
        let take = |(rows, _)| Rows(elements.by_ref().take(rows).collect());
        Ok(split.shards().map(take).collect())
    }
}

impl<const DIM: usize, T: Scatter> Scatter for Along<DIM, T> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        batch.along(DIM, |batch| self.0.measure(batch))
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        Ok(split.along(DIM, self.0)?.into_iter().map(Along).collect())
    }

    fn weight(&self) -> Option<f64> {
        self.0.weight()
    }
}

/// The batch is the dimension before the last: `[batch, hidden]` or `[directions, batch, hidden]`.
impl<const D: usize> Scatter for LstmState<D> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        batch.along(D.saturating_sub(2), |batch| {
            batch.field("cell", &self.cell)?;
            batch.field("hidden", &self.hidden)
        })
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        let parts = split.along(D.saturating_sub(2), (self.cell, self.hidden))?;
        let state = |(cell, hidden)| LstmState::new(cell, hidden);
        Ok(parts.into_iter().map(state).collect())
    }
}
