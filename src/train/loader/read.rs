//! Reading rows, ahead of the step and on other threads.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::tensor::Device;
use parking_lot::Mutex;

use super::{EpochRange, Loader};
use crate::compat::StreamPool;
use crate::device::STACK_BYTES;
use crate::engine::batch::plan_pieces;
use crate::error::Error;
use crate::util::panics::catch;
use crate::util::random::mix;

static LOADER_STREAMS: StreamPool = StreamPool::new();

/// This process's batches for each of a sequence of updates.
pub(crate) type Batches<B> = Box<dyn Iterator<Item = Result<Vec<B>, Error>> + Send>;

/// The rows that one loader thread reads together: those of one or more consecutive updates of an epoch.
pub(super) struct ReadJob {
    epoch: u64,
    /// The row indices of each micro-batch of each update.
    updates: Vec<Vec<Vec<usize>>>,
    /// Whether the rows of all the updates are read first, in the data set's order, before any batch is made.
    reads_in_order: bool,
}

/// A function that reads a job's rows, makes each update's batches on a device, and sends them. It returns whether
/// more batches are wanted.
pub(super) type ReadFn<B> =
    dyn Fn(ReadJob, &Device, &SyncSender<Result<Vec<B>, Error>>) -> bool + Send + Sync;

impl<B: Send + 'static> Loader<B> {
    /// Returns this process's rows of each of `updates`, in micro-batches of at most `piece` rows. Reader threads take
    /// turns, each reading one update or a few neighbouring ones, and then waiting until its batches are taken. They
    /// end once the iterator is dropped.
    pub(super) fn read_ahead(
        &self,
        updates: impl Iterator<Item = EpochRange> + Clone + Send + 'static,
        piece: usize,
    ) -> Batches<B> {
        let (windows, threads) = (self.order.clone().windows(updates), self.threads);
        // The reader threads must not hold a handle of the process group, because this process leaves the group only
        // when the last handle is dropped.
        let (order, rank, size) = (self.order.clone(), self.group.rank(), self.group.size());
        let plan = move |window: Vec<EpochRange>| {
            let batches = |range: EpochRange| {
                let own = range.share(rank, size);
                let pieces = plan_pieces(own.places.len(), piece, 1);
                let mut rows = order.rows(own);
                Vec::from_iter(pieces.map(|len| rows.by_ref().take(len).collect()))
            };
            ReadJob {
                epoch: window[0].epoch,
                updates: window.into_iter().map(batches).collect(),
                reads_in_order: order.block.is_some(),
            }
        };
        let start = |first: usize| {
            let (sender, receiver) = sync_channel(0);
            let (read, plan, device) = (self.read.clone(), plan.clone(), self.device.clone());
            let mut own = windows.clone().skip(first).step_by(threads);
            let work = move || own.all(|window| read(plan(window), &device, &sender));
            let named = thread::Builder::new().name(format!("loader-{first}"));
            named.stack_size(STACK_BYTES).spawn(work).map(|_| receiver)
        };
        let needed = windows.clone().take(threads).count();
        let started: std::io::Result<Vec<_>> = (0..needed).map(start).collect();
        let turns = windows.zip((0..threads).cycle());
        let turns = turns.flat_map(|(window, turn)| std::iter::repeat_n(turn, window.len()));
        Box::new(turns.map(move |turn| match &started {
            Ok(receivers) => receivers[turn].recv().expect("the threads catch panics"),
            Err(error) => Err(Error::config(format!(
                "cannot start a loader's thread: {error}; lower `with_threads`"
            ))),
        }))
    }
}

pub(super) fn reader<I: 'static, B>(
    dataset: impl Dataset<I> + 'static,
    batcher: impl Batcher<(I, u64), B> + 'static,
) -> Arc<ReadFn<B>> {
    // Threads take turns to read in order. Two at once would make the data set jump back and forth between files.
    let turn = Mutex::new(());
    Arc::new(move |job, device, sender| {
        let mut ready = HashMap::new();
        if job.reads_in_order {
            let (mut rows, _turn) = (job.updates.concat().concat(), turn.lock());
            rows.sort_unstable();
            // If this read fails, each batch reads its own rows, so that only the update with the bad row fails.
            let items = try_get(&dataset, &rows).unwrap_or_default();
            ready.extend(rows.into_iter().zip(items));
        }
        let mut batch = |rows: Vec<usize>| {
            let items: Option<Vec<_>> = rows.iter().map(|row| ready.remove(row)).collect();
            let items = items.map_or_else(|| get(&dataset, &rows), Ok)?;
            let seeds = rows.iter().map(|&row| mix(&[job.epoch, row as u64]));
            let items = items.into_iter().zip(seeds).collect();
            catch(|| batcher.batch(items, device)).map_err(|message| Error::Dataset {
                rows,
                message: format!("the batcher panicked: {message}"),
            })
        };
        job.updates.into_iter().all(|update| {
            // The borrowed stream (burn's per-thread queue of device work) returns to its pool before the blocking
            // send, so that the next epoch's reader threads can reuse it.
            let batches = (LOADER_STREAMS.borrow().id)
                .executes(|| update.into_iter().map(&mut batch).collect());
            sender.send(batches).is_ok()
        })
    })
}

fn try_get<I>(dataset: &impl Dataset<I>, rows: &[usize]) -> Result<Vec<I>, String> {
    let get = || dataset.get_many(rows.to_vec());
    catch(|| get().map_err(|error| error.to_string())).flatten()
}

/// Reads the items at `rows`. On a failure the error names the first row that also fails when read alone.
fn get<I>(dataset: &impl Dataset<I>, rows: &[usize]) -> Result<Vec<I>, Error> {
    try_get(dataset, rows).map_err(|message| {
        let culprit = |&row: &usize| Some((vec![row], try_get(dataset, &[row]).err()?));
        let found = rows.iter().find_map(culprit);
        let (rows, message) = found.unwrap_or((rows.to_vec(), message));
        Error::Dataset { rows, message }
    })
}
