//! The options of a loader.

use std::sync::Arc;

use burn::config::Config;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::tensor::Device;
use derive_setters::Setters;
use serde::{Deserialize, Serialize};

use super::order::Order;
use super::{Loader, read};
use crate::comm::group::ProcessGroup;
use crate::error::Error;

const MOST_THREADS: usize = 1024;

/// The options of a [`Loader`].
///
/// It is a burn [`Config`], so it can be saved and loaded, without its group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Setters)]
#[serde(deny_unknown_fields)]
#[must_use = "call `init` to make the loader"]
#[setters(prefix = "with_", strip_option)]
pub struct LoaderConfig {
    #[setters(skip)]
    batch_size: usize,

    /// Shuffles each epoch differently, in an order derived from this seed. By default rows come in the data set's order.
    shuffle: Option<u64>,

    /// Splits a process's rows of each update into balanced micro-batches of at most this many rows, which limits the
    /// memory of a step.
    piece: Option<usize>,

    /// How many updates are read ahead, each on a thread of its own. The default is 2, and the most is 1,024.
    threads: usize,

    /// Leaves out the rows at the end of each epoch that do not fill an update, so that all updates have one size.
    #[serde(default)]
    drop_last: bool,

    /// Shuffles blocks of this many neighbouring rows, and mixes the rows of four blocks at a time. This suits a data
    /// set in many files, whose rows are cheap to read only in order. Pass the number of rows in a file.
    ///
    /// Each thread reads this process's rows of four blocks in the data set's order, and holds them in memory. The seed
    /// is that of [`with_shuffle`](Self::with_shuffle), or else 0.
    block: Option<usize>,

    #[serde(skip, default = "ProcessGroup::unset")]
    #[setters(skip)]
    group: ProcessGroup,
}

impl Config for LoaderConfig {}

impl LoaderConfig {
    /// Creates the options for updates of `batch_size` rows, counted over all processes. The last update of an epoch
    /// takes the rows that are left.
    pub fn new(batch_size: usize) -> Self {
        Self {
            batch_size,
            shuffle: None,
            piece: None,
            threads: 2,
            drop_last: false,
            block: None,
            group: ProcessGroup::unset(),
        }
    }

    /// Divides each update's rows among the processes of `group`. Every process then calls [`init`](Self::init).
    pub fn with_group(mut self, group: &ProcessGroup) -> Self {
        self.group = group.clone();
        self
    }

    /// Makes a loader, whose `batcher` puts the rows of `dataset` on `device`.
    ///
    /// # Errors
    ///
    /// If an option that counts something is 0, the data set has too few rows for one update, or the processes differ
    /// in the data set's length or order.
    pub fn init<I: 'static, B>(
        &self,
        dataset: impl Dataset<I> + 'static,
        batcher: impl Batcher<I, B> + 'static,
        device: &Device,
    ) -> Result<Loader<B>, Error> {
        self.init_seeded(dataset, Unseeded(batcher), device)
    }

    /// Works like [`init`](Self::init), for a batcher that augments or masks its rows at random. The batcher receives
    /// each row with a seed that depends only on the row's index and the epoch. So a row comes out the same in a
    /// resumed run, and in any process.
    ///
    /// # Errors
    ///
    /// The errors of [`init`](Self::init).
    pub fn init_seeded<I: 'static, B>(
        &self,
        dataset: impl Dataset<I> + 'static,
        batcher: impl Batcher<(I, u64), B> + 'static,
        device: &Device,
    ) -> Result<Loader<B>, Error> {
        let (len, batch_size) = (dataset.len(), self.batch_size);
        let order = Order {
            rows: 0..len,
            batch_size,
            seed: self.shuffle.or(self.block.map(|_| 0)),
            block: self.block.map(|block| block.min(len)),
            drop_last: self.drop_last,
        };
        self.group.call(|call| {
            self.check(len)?;
            let facts = [order.describe(), format!("a batch size of {batch_size}"), format!("`with_drop_last` as {}", self.drop_last)];
            let cure = "give every process the whole data set and the same options; each reads only its own rows";
            call.agree("a new loader",&facts, cure, ())
        })?;
        Ok(Loader {
            read: read::reader(dataset, batcher),
            order,
            piece: self.piece.unwrap_or(usize::MAX),
            threads: self.threads,
            group: self.group.clone(),
            device: device.clone(),
            epochs: Arc::default(),
        })
    }

    fn check(&self, len: usize) -> Result<(), Error> {
        let zeros = [
            (self.batch_size == 0, "LoaderConfig::new"),
            (self.piece == Some(0), "with_piece"),
            (self.threads == 0, "with_threads"),
            (self.block == Some(0), "with_block"),
        ];
        Error::unless_zero(zeros)?;
        self.group.check_given("the loader")?;
        if self.threads > MOST_THREADS {
            return Err(Error::config(format!(
                "`with_threads({})` is too many; give at most {MOST_THREADS}",
                self.threads
            )));
        }
        match len {
            0 => Err(Error::config(
                "the data set is empty; give the loader at least one row",
            )),
            _ if self.drop_last && len < self.batch_size => Err(Error::config(format!(
                "the data set has {len} rows, and `with_drop_last` would drop them all; lower the batch size of {}",
                self.batch_size
            ))),
            _ => Ok(()),
        }
    }
}

/// Adapts a plain batcher to rows that come with seeds, by dropping the seeds.
struct Unseeded<T>(T);

impl<I, B, T: Batcher<I, B>> Batcher<(I, u64), B> for Unseeded<T> {
    fn batch(&self, rows: Vec<(I, u64)>, device: &Device) -> B {
        self.0
            .batch(rows.into_iter().map(|(row, _)| row).collect(), device)
    }
}
