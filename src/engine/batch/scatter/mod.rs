//! Splits a batch over devices.
//!
//! The `Scatter` trait walks an input twice. The first walk fills a `Measure` with the row count and checks that all
//! parts agree. `plan.rs` then decides how many rows each replica gets, and in the second walk a `Split` cuts each
//! tensor and sends the slices to their devices.

mod containers;
mod measure;
mod plan;
mod shared;
mod split;
mod tensor;
mod weight;

use burn::tensor::Device;

pub use measure::Measure;
pub(crate) use plan::{by_share, plan_pieces, plan_shards};
pub use split::Split;
pub use weight::ShardWeight;

use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::engine::batch::{Piece, Shard};
use crate::error::Error;

/// An input that can be split into shards of rows.
///
/// Tensors of every kind split on dimension 0. Tuples, arrays, `Option`, `Vec` and maps are walked.
/// [`Shared`](crate::Shared), [`Rows`](crate::Rows), [`Samples`](crate::Samples),
/// [`Apart`](crate::Apart) and [`Along`](crate::Along) say what else a value means. Plain values such
/// as `usize` are left out on purpose: a list of lengths that reached every replica whole would be a
/// silent bug.
///
/// burn's `TransformerEncoderInput`, `TransformerDecoderInput` and `MhaInput` keep their tensors
/// private, so they cannot be split. Pass the tensors, and build the input inside the closure.
///
/// A struct or an enum can [derive](derive@crate::Scatter) the trait. An implementation by hand delegates to each
/// field:
///
/// ```
/// use burn::prelude::*;
/// use burn_data_parallel::{Error, Measure, Scatter, Split};
///
/// struct Images(Tensor<4>);
///
/// impl Scatter for Images {
///     fn measure(&self, batch: &mut Measure) -> Result<(), Error> {
///         batch.field("pixels", &self.0)
///     }
///
///     fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error> {
///         Ok(split.field(self.0)?.into_iter().map(Images).collect())
///     }
///
///     fn weight(&self) -> Option<f64> {
///         self.0.weight()
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be split over replicas",
    label = "not `Scatter`",
    note = "for one element per row, use `Rows(vec)`, or `#[scatter(rows)]` on a field",
    note = "to give every replica all of it, use `Shared(value)`, or `#[scatter(shared)]` or `#[scatter(clone)]` on a field",
    note = "for a struct of your own, add `#[derive(Scatter)]`",
    note = "for one of burn's transformer or attention inputs, pass its tensors, and build it inside the closure"
)]
pub trait Scatter: Sized + Send {
    /// Tells `batch` how many rows each tensor or list in the value has, before the value is split.
    ///
    /// # Errors
    ///
    /// If their row counts disagree, or the value cannot be split.
    fn measure(&self, batch: &mut Measure) -> Result<(), Error>;

    /// Splits the value into one value per shard, each on that shard's device.
    ///
    /// A batch that may have to run twice is copied through this method too, as two shards that each have all rows. A
    /// value whose `measure` calls [`Measure::rows`] itself is never copied so.
    ///
    /// # Errors
    ///
    /// If a device fails.
    fn scatter(self, split: &mut Split<'_>) -> Result<Vec<Self>, Error>;

    /// Returns the weight of this shard when the shards' results are averaged, or `None` to weight it by its row count.
    /// A container returns the first weight that any of its elements declares.
    fn weight(&self) -> Option<f64> {
        None
    }
}

/// Splits `input` into balanced shards, one per device, in order.
///
/// Sizes differ by at most one row, the larger first. With fewer rows than devices, the last
/// devices get no shard. Gradients flow back to a tracked input.
///
/// ```
/// # use burn::prelude::*;
/// let x = Tensor::<2>::ones([10, 3], &Device::flex());
/// let shards = burn_data_parallel::scatter(x, &vec![Device::flex(); 4])?;
/// assert!(shards.iter().map(|shard| shard.rows).eq([3, 3, 2, 2]));
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// # Errors
///
/// If there are no devices or no rows, or the tensors and lists in `input` differ in their row counts.
pub fn scatter<I: Scatter>(input: I, devices: &[Device]) -> Result<Vec<Shard<I>>, Error> {
    let devices = crate::device::collect(devices.iter().cloned())?;
    let batch = Measure::of(&input, true)?;
    let min = batch.rows_to_give_each_part(1);
    let sizes = plan_shards(batch.total(), &vec![1.0; devices.len()], min);
    let pieces = sizes.into_iter().zip(devices).filter(|(rows, _)| *rows > 0);
    let pieces = Vec::from_iter(pieces.map(|(rows, device)| Piece {
        device: device.clone(),
        ..Piece::at(&Endpoint::new(&device), rows)
    }));
    Split::new(&pieces, true, &Transport::default()).run(input)
}
