//! `Scatter` and `Gather` for burn's own input and output types. The orphan rule keeps users from implementing them.

use burn::nn::attention::{GeneratePaddingMask, MhaOutput};
use burn::nn::{LstmState, RnnState};

use super::{Gather, Join, Measure, Scatter, Split};
use crate::error::Error;

/// Implements `Scatter` and `Gather` for a struct whose fields are tensors with the batch on dimension `$dim`.
macro_rules! fields {
    ([$($generics:tt)*] $Type:ty, $dim:expr, $($field:ident),+) => {
        impl<$($generics)*> Scatter for $Type {
            fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
                batch.along($dim, |batch| {
                    $(batch.field(stringify!($field), &self.$field)?;)+
                    Ok(())
                })
            }

            fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
                let parts = split.along($dim, ($(self.$field,)+))?.into_iter();
                Ok(parts.map(|($($field,)+)| Self { $($field),+ }).collect())
            }
        }

        impl<$($generics)*> Gather for $Type {
            fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
                let ($($field,)+) = parts.into_iter().map(|part| ($(part.$field,)+)).collect();
                join.along($dim, |join| {
                    Ok(Self { $($field: join.field(stringify!($field), $field)?),+ })
                })
            }
        }
    };
}

fields!([] MhaOutput, 0, weights, context);
fields!([] GeneratePaddingMask, 0, tensor, mask);
// The states of recurrent layers have the shape `[batch, hidden]` or `[directions, batch, hidden]`.
fields!([const D: usize] LstmState<D>, D.saturating_sub(2), cell, hidden);
fields!([const D: usize] RnnState<D>, D.saturating_sub(2), hidden);
