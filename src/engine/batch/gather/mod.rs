//! Joins the replicas' outputs into one.
//!
//! The `Gather` trait walks all shards' outputs side by side. At each tensor, a `Join` moves the shards' parts to the
//! home device, where they are concatenated (`tensor.rs`), or summed or averaged (`summary.rs`).

mod containers;
mod join;
mod pad;
mod summary;
mod tensor;

use burn::tensor::Device;

pub use join::Join;
pub(crate) use join::{Cut, Meaning, Tracking, join_processes, leaves};
pub use pad::PadValue;

use crate::device::transport::Transport;
use crate::engine::batch::Shard;
use crate::error::Error;

/// An output whose shards can be joined into one.
///
/// Tensors of every kind join on dimension 0. Tuples, arrays, `Option`, `Vec` and maps are walked.
/// [`Sum`](crate::Sum), [`Mean`](crate::Mean), [`Rows`](crate::Rows), [`Samples`](crate::Samples)
/// and [`Along`](crate::Along) say what else a value means.
///
/// A struct or an enum can [derive](derive@crate::Gather) the trait. An implementation by hand delegates to each field:
///
/// ```
/// use burn::prelude::*;
/// use burn_data_parallel::{Error, Gather, Join};
///
/// struct Logits(Tensor<2>);
///
/// impl Gather for Logits {
///     fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error> {
///         join.field("values", parts.into_iter().map(|part| part.0).collect()).map(Logits)
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be joined from the replicas' outputs",
    label = "not `Gather`",
    note = "for a number or a loss, use `Mean(value)` or `Sum(value)`, or `#[gather(mean)]` or `#[gather(sum)]` on a field; a mean must be a float",
    note = "for one element per row, use `Rows(vec)`, or `#[gather(rows)]` on a field",
    note = "for a struct of your own, add `#[derive(Gather)]`"
)]
pub trait Gather: Sized + Send {
    /// Joins the replicas' outputs `parts` into one value on [`Join::home`], which is normally the model's own device.
    /// `parts` has one value per shard, and is never empty.
    ///
    /// # Errors
    ///
    /// If the values do not fit together, or a device fails.
    fn gather(parts: Vec<Self>, join: &mut Join<'_>) -> Result<Self, Error>;
}

/// Joins `shards` on `device`, in order. Gradients flow back to tracked shards.
///
/// ```
/// # use burn::prelude::*;
/// use burn_data_parallel::{gather, scatter};
///
/// let x = Tensor::<1, Int>::arange(0..5, &Device::flex());
/// let shards = scatter(x.clone(), &vec![Device::flex(); 2])?;
/// assert_eq!(gather(shards, &Device::flex())?.into_data(), x.into_data());
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// # Errors
///
/// If there are no shards, or they do not fit together.
pub fn gather<O: Gather>(shards: Vec<Shard<O>>, device: &Device) -> Result<O, Error> {
    Join::new(device, Tracking::Keep(&mut false), &Transport::default()).gather(shards)
}
