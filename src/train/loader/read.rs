//! Reading rows, ahead of the step and on other threads.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::tensor::Device;
use parking_lot::Mutex;

use crate::compat::StreamPool;
use crate::device::STACK_BYTES;
use crate::error::Error;
use crate::util::panics::catch;
use crate::util::random::mix;

static LOADER_STREAMS: StreamPool = StreamPool::new();

/// The updates of one epoch that a thread reads together.
pub(super) struct ReadJob {
    pub(super) epoch: u64,
    /// The row indices of each batch of each update.
    pub(super) updates: Vec<Vec<Vec<usize>>>,
    /// Whether the rows of all the updates are read first, in the data set's order, before any batch is made.
    pub(super) reads_in_order: bool,
}

/// A callback that receives a reader's next result, and returns whether more results are wanted.
pub(super) type Outlet<'a, T> = &'a dyn Fn(Result<T, Error>) -> bool;

/// A function that reads a job's rows, makes each update's batches on a device, and passes them to the outlet.
pub(super) type ReadFn<B> = dyn Fn(ReadJob, &Device, Outlet<'_, Vec<B>>) + Send + Sync;

pub(super) fn reader<I: 'static, B>(
    dataset: impl Dataset<I> + 'static,
    batcher: impl Batcher<(I, u64), B> + 'static,
) -> Arc<ReadFn<B>> {
    // Threads take turns to read in order. Two at once would make the data set jump back and forth between files.
    let turn = Mutex::new(());
    Arc::new(move |job, device, outlet| {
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
        for update in job.updates {
            // The stream returns to the pool before the batches are sent, so that the next epoch's threads can reuse
            // it.
            let batches = (LOADER_STREAMS.borrow().id)
                .executes(|| update.into_iter().map(&mut batch).collect());
            if !outlet(batches) {
                break;
            }
        }
    })
}

fn try_get<I>(dataset: &impl Dataset<I>, rows: &[usize]) -> Result<Vec<I>, String> {
    let get = || {
        dataset
            .get_many(rows.to_vec())
            .map_err(|error| error.to_string())
    };
    catch(get).flatten()
}

/// Reads the items at `rows`. On a failure the error names the first row that also fails when read alone.
fn get<I>(dataset: &impl Dataset<I>, rows: &[usize]) -> Result<Vec<I>, Error> {
    try_get(dataset, rows).map_err(|message| {
        let culprit = |&row: &usize| Some((vec![row], try_get(dataset, &[row]).err()?));
        let (rows, message) = rows
            .iter()
            .find_map(culprit)
            .unwrap_or((rows.to_vec(), message));
        Error::Dataset { rows, message }
    })
}

/// Runs `make` on `jobs` ahead of time, on `threads` threads, and returns the results in order. `make` must send one
/// result for each element of a job. The threads take the jobs in turn, and each waits until its result is taken. They
/// end once the iterator is dropped.
pub(super) fn ahead<J, T: Send + 'static>(
    jobs: impl Iterator<Item = Vec<J>> + Clone + Send + 'static,
    threads: usize,
    make: impl Fn(Vec<J>, Outlet<'_, T>) + Clone + Send + 'static,
) -> impl Iterator<Item = Result<T, Error>> {
    let start = |first: usize| {
        let ((sender, receiver), jobs, make) = (sync_channel(0), jobs.clone(), make.clone());
        let work = move || {
            let is_wanted = std::cell::Cell::new(true);
            let outlet = |made| {
                is_wanted.set(sender.send(made).is_ok());
                is_wanted.get()
            };
            let own = jobs.skip(first).step_by(threads);
            own.take_while(|_| is_wanted.get())
                .for_each(|job| make(job, &outlet));
        };
        let builder = thread::Builder::new()
            .name(format!("loader-{first}"))
            .stack_size(STACK_BYTES);
        builder.spawn(work).map(|_| receiver)
    };
    let started: std::io::Result<Vec<Receiver<_>>> =
        (0..jobs.clone().take(threads).count()).map(start).collect();
    let turns = jobs.zip((0..threads).cycle());
    turns
        .flat_map(|(job, turn)| std::iter::repeat_n(turn, job.len()))
        .map(move |turn| match &started {
            Ok(receivers) => receivers[turn]
                .recv()
                .expect("a loader's thread catches panics"),
            Err(error) => Err(Error::config(format!(
                "cannot start a loader's thread: {error}; lower `with_threads`"
            ))),
        })
}
