//! `Gather` for what has rows: tensors, `Rows`, `Along` and LSTM states.

use burn::nn::LstmState;
use burn::tensor::kind::Autodiff;
use burn::tensor::{Int, Tensor};

use super::{Gather, Join};
use crate::batch::{Along, Rows};
use crate::error::Error;
use crate::params::rename_kind;

impl<const D: usize, K: Autodiff> Gather for Tensor<D, K> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        check_shapes(&parts, join)?;
        let mut parts = bring_all(parts.into_iter().enumerate(), join)?;
        if join.pad {
            parts = pad(parts, join.dim);
        }
        let joined = match parts.len() {
            1 => parts.remove(0),
            _ => Tensor::cat(parts, join.dim),
        };
        Ok(join.checked(joined))
    }
}

fn check_shapes<const D: usize, K: Autodiff>(
    parts: &[Tensor<D, K>],
    join: &Join<'_>,
) -> Result<(), Error> {
    let (dim, first) = (join.dim, parts[0].dims());
    if dim >= D {
        return Err(join.error(format!(
            "dim {dim} is out of range for shape {first:?}; dimensions count from 0"
        )));
    }
    let are_scalars = parts.iter().all(|part| part.shape().num_elements() == 1);
    if are_scalars && join.shards().iter().any(|shard| shard.rows > 1) {
        return Err(join.error(
            "each shard returned one number for all its rows; wrap it in `Mean` or `Sum`, or mark \
             the field `#[gather(mean)]` or `#[gather(sum)]`",
        ));
    }
    for (shard, shape) in parts.iter().map(Tensor::dims).enumerate() {
        let differs = |&other: &usize| other != dim && shape[other] != first[other];
        if let Some(other) = (0..D).find(differs).filter(|_| !join.pad) {
            return Err(join.error(format!(
                "shard {shard} has shape {shape:?} and shard 0 has {first:?}, which differ in dim \
                 {other}; use `#[gather(pad)]` to pad with zeros, or `Along` if the batch is not \
                 on dim {dim}"
            )));
        }
    }
    Ok(())
}

/// Brings tensors home, each with the number of its shard, and gives them one type.
pub(super) fn bring_all<const D: usize, K: Autodiff>(
    parts: impl Iterator<Item = (usize, Tensor<D, K>)>,
    join: &mut Join<'_>,
) -> Result<Vec<Tensor<D, K>>, Error> {
    let brought = parts.map(|(shard, part)| join.bring(shard, part));
    let parts = brought.collect::<Result<Vec<_>, _>>()?;
    let mut types = parts.iter().map(Tensor::dtype);
    let (Some(first), Some(other)) = (parts.first(), types.find(|t| *t != parts[0].dtype())) else {
        return Ok(parts);
    };
    if other.is_int() || other.is_uint() {
        // Back ends differ in their default int type, through no fault of the model.
        let dtype = join.home().settings().int_dtype;
        let cast = |part| rename_kind(rename_kind::<D, K, Int>(part).cast(dtype));
        return Ok(parts.into_iter().map(cast).collect());
    }
    Err(join.error(format!(
        "one shard has type {:?} and another {other:?}; cast them to one type",
        first.dtype()
    )))
}

/// Appends zeros until the parts agree in every dimension but `batch_dim`.
fn pad<const D: usize, K: Autodiff>(
    mut parts: Vec<Tensor<D, K>>,
    batch_dim: usize,
) -> Vec<Tensor<D, K>> {
    for dim in (0..D).filter(|&dim| dim != batch_dim) {
        let longest = parts.iter().map(|part| part.dims()[dim]).max().unwrap_or(0);
        for part in parts.iter_mut().filter(|part| part.dims()[dim] < longest) {
            let mut shape = part.dims();
            shape[dim] = longest - shape[dim];
            let zeros = Tensor::zeros(shape, (&part.device(), part.dtype()));
            *part = Tensor::cat(vec![part.clone(), zeros], dim);
        }
    }
    parts
}

impl<T: Send> Gather for Rows<T> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        for (index, (part, shard)) in parts.iter().zip(join.shards()).enumerate() {
            if part.len() != shard.rows {
                return Err(join.error(format!(
                    "shard {index} returned {} elements for its {} rows; `Rows` holds one per \
                     row, so use `Option` or `Vec` elements where a row has none or several",
                    part.len(),
                    shard.rows
                )));
            }
        }
        Ok(Rows(parts.into_iter().flat_map(|part| part.0).collect()))
    }
}

impl<const DIM: usize, T: Gather> Gather for Along<DIM, T> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let parts = parts.into_iter().map(|part| part.0).collect();
        join.with(DIM, join.pad, |join| T::gather(parts, join).map(Along))
    }
}

/// The batch is the dimension before the last: `[batch, hidden]` or `[directions, batch, hidden]`.
impl<const D: usize> Gather for LstmState<D> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let (cell, hidden) = parts.into_iter().map(|s| (s.cell, s.hidden)).unzip();
        join.with(D.saturating_sub(2), join.pad, |join| {
            let cell = join.field("cell", cell)?;
            Ok(LstmState::new(cell, join.field("hidden", hidden)?))
        })
    }
}
