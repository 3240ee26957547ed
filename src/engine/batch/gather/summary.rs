//! `Gather` for `Sum` and `Mean`.

use std::ops::Add;

use burn::tensor::kind::Autodiff;
use burn::tensor::{Int, Tensor};

use super::{Gather, Join, Meaning};
use crate::engine::batch::{Mean, Sum};
use crate::error::Error;
use crate::util::tensor::{cast, widen};

/// Returns each shard's index and its factor in a weighted mean, which is its fraction of the total weight. Shards of
/// weight 0 are left out, since their own mean is often NaN.
fn fractions(join: &Join<'_>) -> Vec<(usize, f64)> {
    let total: f64 = join.shards().iter().map(|shard| shard.weight).sum();
    let weights = join.shards().iter().map(|shard| shard.weight).enumerate();
    let counted = weights.filter(|&(_, weight)| weight > 0.0);
    counted.map(|(at, weight)| (at, weight / total)).collect()
}

/// Checks that the shards' tensors for a sum or a mean have one shape, and moves them to the result's device. Each
/// tensor in `parts` comes with the index of its shard.
fn terms<const D: usize, K: Autodiff>(
    parts: Vec<(usize, Tensor<D, K>)>,
    join: &mut Join<'_>,
) -> Result<Vec<Tensor<D, K>>, Error> {
    for pair in parts.windows(2) {
        let [(a, first), (b, second)] = [&pair[0], &pair[1]].map(|(at, t)| (at, t.dims()));
        if first != second {
            return Err(join.error(format!(
                "shard {b} has shape {second:?} and shard {a} has {first:?}; `Sum` and `Mean` work \
                 element by element, so reduce over the rows inside the closure"
            )));
        }
    }
    join.bring_all(parts)
}

fn add_up<T: Add<Output = T>>(terms: impl IntoIterator<Item = T>) -> Result<T, Error> {
    terms.into_iter().reduce(T::add).ok_or(Error::EmptyBatch)
}

impl<const D: usize> Gather for Sum<Tensor<D>> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let parts = join.all_tensors(parts.into_iter().map(|part| part.0))?;
        let dtype = parts[0].dtype();
        let terms = terms(parts.into_iter().enumerate().collect(), join)?;
        let sum = add_up(terms.into_iter().map(widen))?;
        join.checked(Meaning::Sum, cast(sum, dtype)).map(Sum)
    }
}

impl<const D: usize> Gather for Sum<Tensor<D, Int>> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let parts = join.all_tensors(parts.into_iter().map(|part| part.0))?;
        let terms = terms(parts.into_iter().enumerate().collect(), join)?;
        join.checked(Meaning::Sum, add_up(terms)?).map(Sum)
    }
}

impl<const D: usize> Gather for Mean<Tensor<D>> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let parts = join.all_tensors(parts.into_iter().map(|part| part.0))?;
        let (dtype, fractions) = (parts[0].dtype(), fractions(join));
        if fractions.is_empty() {
            return Ok(Mean(Tensor::zeros(parts[0].shape(), (join.home(), dtype))));
        }
        let counted = fractions.iter().map(|&(at, _)| (at, parts[at].clone()));
        let terms = terms(counted.collect(), join)?.into_iter().zip(fractions);
        let mean = add_up(terms.map(|(term, (_, fraction))| widen(term) * fraction))?;
        join.checked(Meaning::Mean, cast(mean, dtype)).map(Mean)
    }
}

macro_rules! float {
    ($($T:ty)*) => {$(
        impl Gather for Sum<$T> {
            fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
                let sum = join.all_numbers(parts.into_iter().map(|part| part.0))?.iter().sum();
                join.list(Meaning::Sum, || [sum].into());
                Ok(Sum(sum))
            }
        }

        impl Gather for Mean<$T> {
            fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
                let parts = join.all_numbers(parts.into_iter().map(|part| part.0))?;
                let add = |sum, (at, fraction): (usize, f64)| sum + f64::from(parts[at]) * fraction;
                let mean = fractions(join).into_iter().fold(0.0, add) as $T;
                join.list(Meaning::Mean, || [mean].into());
                Ok(Mean(mean))
            }
        }
    )*};
}

float!(f32 f64);

macro_rules! integer {
    ($($T:ty)*) => {$(
        impl Gather for Sum<$T> {
            fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
                let parts = join.all_numbers(parts.into_iter().map(|part| part.0))?;
                let sum = parts.into_iter().try_fold(0, <$T>::checked_add);
                let overflow = concat!("the sum overflows ", stringify!($T), "; use a wider type");
                let sum = sum.ok_or_else(|| join.error(overflow))?;
                join.list(Meaning::Sum, || [sum as i64].into());
                Ok(Sum(sum))
            }
        }
    )*};
}

integer!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize);
