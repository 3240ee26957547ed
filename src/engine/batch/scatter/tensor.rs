//! `Scatter` for tensors, and for the wrappers `Rows`, `Samples`, `Apart` and `Along`.

use burn::tensor::Tensor;
use burn::tensor::kind::Basic;

use super::{Measure, Scatter, Split};
use crate::device::report::Content;
use crate::device::transport::convert_ints;
use crate::engine::batch::{Along, Apart, Rows, Samples};
use crate::error::Error;
use crate::util::tensor::{AnyTensor, rename_kind, tracked, with_context};

impl<const D: usize, K: Basic> Scatter for Tensor<D, K> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        let (dim, dims) = (batch.dim, self.dims());
        let Some(&rows) = dims.get(dim) else {
            return Err(batch.error(format!(
                "dim {dim} is out of range for shape {dims:?}; dimensions count from 0"
            )));
        };
        if tracked(self).is_some() {
            batch.allow_tracked()?;
        }
        batch.autodiff |= self.device().is_autodiff();
        batch.note_device(self.device());
        batch.sign(self.dtype(), &dims);
        batch.count(rows)
    }

    fn scatter(mut self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        if split.duplicates {
            return Ok(vec![self.clone(), self]);
        }
        self = split.of_all(split.adapted(self))?;
        if let Some(tracked) = tracked(&self) {
            self = rename_kind(split.graph.link(tracked));
        }
        let (transport, device) = (split.transport, self.device());
        let source = transport.locate(&device);
        let on_host = transport.read_once(&self, split.endpoints())?;
        let (mut start, mut shards) = (0, Vec::new());
        for ((rows, _), piece) in split.shards().zip(split.pieces) {
            let (whole, source) = match &on_host {
                Some((whole, host)) if piece.endpoint != source => (whole, host),
                _ => (&self, &source),
            };
            let shard = match split.pieces.len() {
                1 => whole.clone(),
                _ if split.copies => {
                    let own = Tensor::arange(start as i64..(start + rows) as i64, &whole.device());
                    whole.clone().select(split.dim, own)
                }
                _ => whole.clone().narrow(split.dim, start, rows),
            };
            start += rows;
            let shard =
                transport.send_from(shard, source, &piece.endpoint, Some(Content::Batch))?;
            let shard = match AnyTensor::from(shard) {
                // The shard gets a new autodiff node, so that a closure can call `require_grad` on it without affecting
                // the caller's tensor.
                AnyTensor::Float(plain) if !split.differentiable => {
                    with_context(plain.without_autodiff(), &device).into()
                }
                shard if split.converts_ints => {
                    convert_ints(shard, &device, &piece.device, split.transport)?
                }
                shard => shard,
            };
            shards.push(shard.into_typed());
        }
        Ok(shards)
    }
}

impl<T: Send> Scatter for Rows<T> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        batch.rows(self.len())
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        Ok(split.deal(self.0).into_iter().map(Rows).collect())
    }
}

impl<T: Scatter> Scatter for Samples<T> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        batch.samples(self)
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        if split.duplicates {
            return Ok(split.field(self.0)?.into_iter().map(Samples).collect());
        }
        let mut shards = Vec::new();
        for (shard, list) in split.deal(self.0).into_iter().enumerate() {
            let moved = list.into_iter().map(|sample| split.sample(shard, sample));
            shards.push(moved.collect::<Result<_, _>>()?);
        }
        Ok(shards)
    }
}

impl<T: Scatter> Scatter for Apart<T> {
    fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
        batch.apart(&self.0)
    }

    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
        Ok(split.apart(self.0)?.into_iter().map(Apart).collect())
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
