//! The `DataLoader` implementation through which burn's `Learner` uses a `Loader`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use burn::data::dataloader::{DataLoader, DataLoaderIterator, Progress};
use burn::data::dataset::DatasetError;
use burn::tensor::Device;

use super::Loader;
use crate::error::Error;

/// Each call of `iter` yields the next epoch, with one batch per update and no micro-batches, even under `with_piece`.
/// `Learner` needs a batch in every process, so a last update with fewer rows than processes is merged into the update
/// before it.
impl<B: Send + 'static> DataLoader<B> for Loader<B> {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<B> + 'a> {
        let (order, size) = (self.order.clone(), self.group.size());
        let (len, per_epoch) = (order.rows.len(), order.updates_per_epoch());
        let progress = Progress::new(0, len, None);
        if len.min(order.batch_size) < size {
            let error = Error::config(format!(
                "`Learner` needs a row for each of the {size} processes; give the loader a larger batch size or more rows"
            ));
            return Box::new(Epoch {
                batches: std::iter::once(Err(error)),
                progress,
            });
        }
        let first = self.epochs.fetch_add(1, Relaxed) * per_epoch;
        let last = order.update(per_epoch - 1).places;
        let end = first + per_epoch - u64::from(last.len() < size);
        let updates = (first..end).map(move |update| {
            let mut range = order.update(update);
            if update + 1 == end {
                range.places.end = last.end;
            }
            range
        });
        let done = updates.clone().map(|range| range.places.end);
        let batches = self.batches(updates, usize::MAX).zip(done);
        Box::new(Epoch {
            batches: batches.map(|(own, done)| Ok((own?.remove(0), done))),
            progress,
        })
    }

    fn num_items(&self) -> usize {
        self.order.rows.len()
    }

    fn to_device(&self, device: &Device) -> Arc<dyn DataLoader<B>> {
        Arc::new(Self {
            device: device.clone(),
            ..self.clone()
        })
    }

    fn slice(&self, start: usize, end: usize) -> Arc<dyn DataLoader<B>> {
        let all = &self.order.rows;
        let mut slice = self.clone();
        slice.epochs = Arc::default();
        slice.order.rows = all.start + start..all.end.min(all.start + end);
        let len = slice.order.rows.len();
        slice.order.block = self.order.block.map(|block| block.min(len));
        slice.order.drop_last &= len >= self.order.batch_size;
        Arc::new(slice)
    }
}

struct Epoch<T> {
    /// Yields each batch, with the number of the epoch's rows that all processes together have read by its end.
    batches: T,
    progress: Progress,
}

impl<B, T: Iterator<Item = Result<(B, usize), Error>>> Iterator for Epoch<T> {
    type Item = Result<B, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.batches.next()?.map_err(DatasetError::new);
        Some(next.map(|(batch, done)| {
            self.progress.items_processed = done;
            batch
        }))
    }
}

impl<B, T: Iterator<Item = Result<(B, usize), Error>>> DataLoaderIterator<B> for Epoch<T> {
    fn progress(&self) -> Progress {
        self.progress.clone()
    }
}
