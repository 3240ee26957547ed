//! `Loader`, which reads each process's batches for each update.
//!
//! The rows of an update are computed from its number alone (`order`), so a run can resume at any update with any
//! number of processes. Each process takes its share of those rows, and reads it ahead on threads (`read`).

mod config;
mod learner;
mod order;
mod read;

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use burn::tensor::Device;

pub use config::LoaderConfig;

use self::order::Order;
pub(crate) use self::order::Stretch;
use self::read::{Outlet, ReadFn, ReadJob};
use crate::comm::group::ProcessGroup;
use crate::engine::batch::plan_pieces;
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
pub struct Loader<B> {
    read: Arc<ReadFn<B>>,
    pub(crate) order: Order,
    piece: usize,
    threads: usize,
    pub(crate) group: ProcessGroup,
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

    /// Returns this process's batches for `first` and every update after it. Other processes are not told of an error.
    pub(crate) fn updates_from(
        &self,
        first: Stretch,
    ) -> impl Iterator<Item = Result<Vec<B>, Error>> + use<B> {
        let order = self.order.clone();
        let all = std::iter::successors(Some(first), move |update| Some(order.after(update)));
        self.own_batches(all, self.piece)
    }

    /// Returns this process's batches for each of `stretches`. An error in reading them also fails the next collective
    /// call of the other processes.
    fn batches<S: Iterator<Item = Stretch> + Clone + Send + 'static>(
        &self,
        stretches: S,
        piece: usize,
    ) -> impl Iterator<Item = Result<Vec<B>, Error>> + use<B, S> {
        let group = self.group.clone();
        self.own_batches(stretches, piece)
            .map(move |own| own.map_err(|error| group.stop_all(error)))
    }

    /// This process's share of each of `stretches`, in batches of at most `piece` rows.
    fn own_batches<S: Iterator<Item = Stretch> + Clone + Send + 'static>(
        &self,
        stretches: S,
        piece: usize,
    ) -> impl Iterator<Item = Result<Vec<B>, Error>> + use<B, S> {
        let (order, mut stretches) = (self.order.clone(), stretches.peekable());
        let windows = std::iter::from_fn(move || {
            let mut window = vec![stretches.next()?];
            while let Some(next) = stretches.next_if(|next| order.share_window(&window[0], next)) {
                window.push(next);
            }
            Some(window)
        });
        // The reader threads must not hold a handle of the group, which would keep this process from leaving it.
        let (read, order, device) = (self.read.clone(), self.order.clone(), self.device.clone());
        let (rank, size) = (self.group.rank(), self.group.size());
        let make = move |window: Vec<Stretch>, outlet: Outlet<'_, Vec<B>>| {
            let batches = |stretch: Stretch| {
                let own = stretch.share(rank, size);
                let pieces = plan_pieces(own.places.len(), piece, 1);
                let mut rows = order.rows(own);
                pieces
                    .map(|len| rows.by_ref().take(len).collect())
                    .collect()
            };
            let job = ReadJob {
                epoch: window[0].epoch,
                updates: window.into_iter().map(batches).collect(),
                reads_in_order: order.block.is_some(),
            };
            read(job, &device, outlet);
        };
        read::ahead(windows, self.threads, make)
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

impl<B> fmt::Debug for Loader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader")
            .field("order", &self.order)
            .field("group", &self.group)
            .finish_non_exhaustive()
    }
}
