//! `Gather` for `Sum` and `Mean`.

use std::ops::Add;

use burn::tensor::kind::Autodiff;
use burn::tensor::{Int, Tensor};

use super::tensor::bring_all;
use super::{Gather, Join};
use crate::batch::{Mean, Sum};
use crate::error::Error;
use crate::params::{cast, widen};

/// Each shard's index and part of the total weight. Shards of weight 0 are left out, since their
/// own mean is often NaN.
fn fractions(join: &Join<'_>) -> Vec<(usize, f64)> {
    let total: f64 = join.shards().iter().map(|shard| shard.weight).sum();
    let weights = join.shards().iter().map(|shard| shard.weight).enumerate();
    let counted = weights.filter(|&(_, weight)| weight > 0.0);
    counted.map(|(at, weight)| (at, weight / total)).collect()
}

/// Brings home tensors that are to be added.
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
    bring_all(parts.into_iter(), join)
}

fn add_up<T: Add<Output = T>>(terms: impl IntoIterator<Item = T>) -> Result<T, Error> {
    terms.into_iter().reduce(T::add).ok_or(Error::EmptyBatch)
}

impl<const D: usize> Gather for Sum<Tensor<D>> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let dtype = parts[0].dtype();
        let terms = terms(parts.into_iter().map(|p| p.0).enumerate().collect(), join)?;
        let sum = add_up(terms.into_iter().map(widen))?;
        Ok(Sum(join.checked(cast(sum, dtype))))
    }
}

impl<const D: usize> Gather for Sum<Tensor<D, Int>> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let terms = terms(parts.into_iter().map(|p| p.0).enumerate().collect(), join)?;
        Ok(Sum(join.checked(add_up(terms)?)))
    }
}

impl<const D: usize> Gather for Mean<Tensor<D>> {
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
        let (dtype, fractions) = (parts[0].dtype(), fractions(join));
        if fractions.is_empty() {
            return Ok(Mean(Tensor::zeros(parts[0].shape(), (join.home(), dtype))));
        }
        let counted = fractions.iter().map(|&(at, _)| (at, parts[at].0.clone()));
        let terms = terms(counted.collect(), join)?.into_iter().zip(fractions);
        let mean = add_up(terms.map(|(term, (_, fraction))| widen(term) * fraction))?;
        Ok(Mean(join.checked(cast(mean, dtype))))
    }
}

macro_rules! float {
    ($($T:ty)*) => {$(
        impl Gather for Sum<$T> {
            fn gather(parts: Vec<Self>, _: &mut Join<'_>) -> Result<Self, Error> {
                Ok(Sum(parts.iter().map(|part| part.0).sum()))
            }
        }

        impl Gather for Mean<$T> {
            fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
                let add = |sum, (at, fraction): (usize, f64)| sum + f64::from(parts[at].0) * fraction;
                Ok(Mean(fractions(join).into_iter().fold(0.0, add) as $T))
            }
        }
    )*};
}

float!(f32 f64);

macro_rules! integer {
    ($($T:ty)*) => {$(
        impl Gather for Sum<$T> {
            fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
                let sum = parts.iter().try_fold(0, |sum: $T, part| sum.checked_add(part.0));
                let overflow = concat!("the sum overflows ", stringify!($T), "; use a wider type");
                sum.map(Sum).ok_or_else(|| join.error(overflow))
            }
        }
    )*};
}

integer!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize);
