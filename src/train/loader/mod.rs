//! `Loader`, which reads each process's batches for each update.
//!
//! The rows of an update are computed from its number alone (`order`), so a run can resume at any update with any
//! number of processes. Each process takes its share of those rows, and reads it ahead on threads (`read`).

mod config;
mod learner;
mod order;
mod read;

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use burn::tensor::Device;

pub use config::LoaderConfig;

pub(crate) use self::order::EpochRange;
use self::order::Order;
pub(crate) use self::read::Batches;
use self::read::ReadFn;
use crate::comm::group::ProcessGroup;
use crate::error::Error;

/// Reads each process's rows of each update, from one of burn's data sets. [`LoaderConfig`] makes a loader.
///
/// The rows of an update depend only on its number, the seed and the batch size, so a run can go on from any update
/// with any number of processes. Each row comes once per epoch.
///
/// ```
/// use burn::data::{dataloader::batcher::Batcher, dataset::InMemDataset};
/// use burn::prelude::*;
/// use burn_data_parallel::LoaderConfig;
///
/// struct Stack;
///
/// impl Batcher<f32, Tensor<1>> for Stack {
///     fn batch(&self, rows: Vec<f32>, device: &Device) -> Tensor<1> {
///         Tensor::from_data(&rows[..], device)
///     }
/// }
///
/// let rows = InMemDataset::new(vec![0.5; 10]);
/// let loader = LoaderConfig::new(4).with_shuffle(7).init(rows, Stack, &Device::flex())?;
/// assert_eq!(loader.updates_per_epoch(), 3);
/// for (batches, rows) in loader.updates(1..4).zip([4, 2, 4]) {
///     assert_eq!(batches?[0].dims(), [rows]);
/// }
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// In an `Arc` it is also a `DataLoader` for burn's `Learner`.
#[derive(derive_more::Debug)]
pub struct Loader<B> {
    #[debug(skip)]
    read: Arc<ReadFn<B>>,
    pub(crate) order: Order,
    piece: usize,
    threads: usize,
    pub(crate) group: ProcessGroup,
    #[debug(skip)]
    device: Device,
    /// How many epochs burn's `Learner` has started on this loader.
    epochs: Arc<AtomicU64>,
}

impl<B: Send + 'static> Loader<B> {
    /// The number of updates in one pass over the data set.
    pub fn updates_per_epoch(&self) -> u64 {
        self.order.updates_per_epoch()
    }

    /// Returns this process's batches for each update in `range`. Updates are numbered on across epochs. An item is the
    /// input of one [`step_over`](crate::Trainer::step_over), and may be empty in a group. To resume, begin at
    /// [`attempts`](crate::Trainer::attempts).
    ///
    /// An item is an error if the data set or the batcher has failed. That error takes the place of this process's next
    /// collective call, so in a group the other processes get the error from their step.
    pub fn updates<R: RangeBounds<u64>>(
        &self,
        range: R,
    ) -> impl Iterator<Item = Result<Vec<B>, Error>> + use<B, R> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        let updates = (start..=u64::MAX).take_while(move |update| bounds.contains(update));
        let order = self.order.clone();
        self.batches(updates.map(move |update| order.update(update)), self.piece)
    }

    /// Returns this process's batches for the update whose rows are `first`, and for every update after it. Other
    /// processes are not told of an error in reading them.
    pub(crate) fn updates_from(&self, first: EpochRange) -> Batches<B> {
        let order = self.order.clone();
        let all = std::iter::successors(Some(first), move |update| Some(order.after(update)));
        self.read_ahead(all, self.piece)
    }

    /// Returns this process's batches for each of `updates`. An error in reading them also fails the next collective
    /// call of the other processes.
    fn batches(
        &self,
        updates: impl Iterator<Item = EpochRange> + Clone + Send + 'static,
        piece: usize,
    ) -> Batches<B> {
        let (all, group) = (self.read_ahead(updates, piece), self.group.clone());
        Box::new(all.map(move |own| own.map_err(|error| group.stop_all(error))))
    }
}

impl<B> Clone for Loader<B> {
    fn clone(&self) -> Self {
        Self {
            read: self.read.clone(),
            order: self.order.clone(),
            group: self.group.clone(),
            device: self.device.clone(),
            epochs: self.epochs.clone(),
            ..*self
        }
    }
}
