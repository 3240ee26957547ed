//! `Gather` for tensors, and for the wrappers `Rows`, `Samples` and `Along`.

use burn::tensor::kind::Autodiff;
use burn::tensor::{Tensor, TensorData};

use super::pad::pad;
use super::{Gather, Join, Meaning};
use crate::engine::batch::{Along, Rows, Samples};
use crate::error::Error;

impl<const D: usize, K: Autodiff> Gather for Tensor<D, K> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let (parts, dim) = (join.all_tensors(parts)?, join.dim.unwrap_or(0));
        if !join.is_whole {
            check_shapes(&parts, dim, join)?;
        }
        let mut parts = join.bring_all(parts.into_iter().enumerate().collect())?;
        if let Some(fill) = join.pad {
            pad(&mut parts, dim, fill);
        }
        let joined = match parts.len() {
            1 => parts.remove(0),
            _ => Tensor::cat(parts, dim),
        };
        join.checked(Meaning::Rows, joined)
    }
}

fn check_shapes<const D: usize, K: Autodiff>(
    parts: &[Tensor<D, K>],
    dim: usize,
    join: &Join<'_>,
) -> Result<(), Error> {
    let first = parts[0].dims();
    if dim >= D {
        return Err(join.error(format!(
            "dim {dim} is out of range for shape {first:?}; dimensions count from 0"
        )));
    }
    let are_scalars = parts.iter().all(|part| part.shape().num_elements() == 1);
    if are_scalars && join.dim.is_none() && join.shards().iter().any(|shard| shard.rows > 1) {
        return Err(join.error(
            "each shard returned one number for all its rows; wrap it in `Mean` or `Sum`, or mark \
             the field `#[gather(mean)]` or `#[gather(sum)]`; if it is a list that happens to have \
             one element, wrap it in `Along::<0, _>`",
        ));
    }
    for (shard, shape) in parts.iter().map(Tensor::dims).enumerate() {
        let differs = |&other: &usize| other != dim && shape[other] != first[other];
        if let Some(other) = (0..D).find(differs).filter(|_| join.pad.is_none()) {
            return Err(join.error(format!(
                "shard {shard} has shape {shape:?} and shard 0 has {first:?}, which differ in dim \
                 {other}; use `#[gather(pad)]` to pad them, `Samples` for one tensor per row, or \
                 `Along` if the batch is not on dim {dim}"
            )));
        }
    }
    Ok(())
}

/// Fails unless each shard's output list has one element per row of that shard. Also fails if the gather spans several
/// processes, since lists cannot be sent between them.
fn check_lengths(
    kind: &str,
    lengths: impl Iterator<Item = usize>,
    join: &Join<'_>,
) -> Result<(), Error> {
    join.refuse_group()?;
    for (index, (length, shard)) in lengths.zip(join.shards()).enumerate() {
        if length != shard.rows && !join.is_whole {
            return Err(join.error(format!(
                "shard {index} returned {length} elements for its {} rows; `{kind}` holds one per \
                 row, so use `Option` or `Vec` elements where a row has none or several",
                shard.rows
            )));
        }
    }
    Ok(())
}

impl<T: Send> Gather for Rows<T> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        check_lengths("Rows", parts.iter().map(|part| part.len()), join)?;
        let rows: Self = parts.into_iter().flatten().collect();
        // When outputs are recorded for comparison, these elements of arbitrary type cannot be read, so a tensor of
        // zeros records only how many there are.
        join.list(Meaning::Rows, || TensorData::zeros::<f32, _>([rows.len()]));
        Ok(rows)
    }
}

impl<T: Gather> Gather for Samples<T> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        check_lengths("Samples", parts.iter().map(|part| part.len()), join)?;
        let mut samples = Vec::new();
        for (shard, part) in parts.into_iter().enumerate() {
            for sample in part {
                samples.push(join.sample(shard, samples.len(), sample)?);
            }
        }
        Ok(Samples(samples))
    }
}

impl<const DIM: usize, T: Gather> Gather for Along<DIM, T> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let parts = parts.into_iter().map(|part| part.0).collect();
        join.along(DIM, |join| T::gather(parts, join).map(Along))
    }
}
