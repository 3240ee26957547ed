//! `Run`: a trainer, a loader and a schedule that are saved and resumed together.
//!
//! A run stores its position in the data inside the trainer's checkpoints, which it writes to one folder on a
//! background thread. A *job* is one start of the program, and it resumes from the folder's latest checkpoint.
//!
//! | File | Job |
//! |---|---|
//! | `config` | the options, and making a run from its latest checkpoint |
//! | `folder` | the checkpoints' names, and the lock that keeps other jobs out |
//! | `saving` | writing a checkpoint while training goes on |
//! | `schedule`, `freezing` | the learning rate and the frozen layers of a resumed run |

mod config;
mod folder;
mod freezing;
mod saving;
mod schedule;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use burn::module::Module;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use config::RunConfig;

use self::freezing::Freezing;
use self::saving::Saver;
use self::schedule::RateSchedule;
use crate::comm::group::MAIN;
use crate::engine::batch::{Gather, Scatter};
use crate::engine::{Loss, closure_id};
use crate::error::Error;
use crate::train::loader::{Batches, EpochRange};
use crate::train::{Evaluation, Loader, Trainer, Update, Whole};

/// A training run that resumes exactly where it was, after a kill or a stop, and on any number of processes.
///
/// It owns all that a resume needs: a [`Trainer`] with whole or sharded weights, a [`Loader`] of batches `B`, and the
/// learning rate's schedule. The loop stays yours. [`RunConfig`] makes one.
///
/// ```
/// use burn::data::{dataloader::batcher::Batcher, dataset::InMemDataset};
/// use burn::{nn::{Linear, LinearConfig}, optim::AdamWConfig, prelude::*};
/// use burn_data_parallel::prelude::*;
///
/// struct Stack;
///
/// impl Batcher<f32, Tensor<2>> for Stack {
///     fn batch(&self, rows: Vec<f32>, device: &Device) -> Tensor<2> {
///         Tensor::<1>::from_data(&rows[..], device).unsqueeze_dim(1)
///     }
/// }
///
/// # let folder = tempfile::tempdir().unwrap();
/// let device = Device::flex().autodiff();
/// let model = DataParallel::new(LinearConfig::new(1, 1).init(&device), vec![Device::flex(); 2])?;
/// let trainer = TrainerConfig::new().init(model, AdamWConfig::new().init())?;
/// let loader = LoaderConfig::new(4).init(InMemDataset::new(vec![0.5; 10]), Stack, &device)?;
///
/// let mut run = RunConfig::new(&folder).with_epochs(2).init(trainer, loader, 1e-3)?;
/// let mut rows = 0;
/// while let Some(update) = run.step(|net: &Linear, x| Loss::mean(net.forward(x).square().mean()))? {
///     rows += update.rows;
/// }
/// assert_eq!(rows, 20);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// In a group, every method that returns a `Result` is collective. Dropping a run waits for the checkpoint that is
/// being written.
#[derive(derive_more::Debug)]
#[debug("Run {{ config: {config:?}, trainer: {trainer:?}, updates: {updates}, .. }}")]
pub struct Run<M, B, W = Whole> {
    /// Writes the checkpoints. This field is dropped first, so that its background thread never holds the last handle
    /// of the process group.
    saver: Saver,
    config: RunConfig,
    trainer: Trainer<M, W>,
    loader: Loader<B>,
    schedule: RateSchedule,
    freezing: Freezing,
    /// The number of updates so far, including those that were skipped or whose rows could not be read.
    updates: u64,
    /// The position of the next update's rows in the data.
    next: EpochRange,
    /// This process's batches for each coming update, read ahead by the loader.
    batches: Batches<B>,
    /// The batches of the next update, kept until that update has been made, so that a failed step can try them again.
    read: Option<Result<Vec<B>, Error>>,
    /// The loss of the best checkpoint so far, `best.bpk`.
    best: Option<f64>,
    stop: Arc<AtomicBool>,
}

/// One process's reasons for asking all processes to pause before the next update.
#[derive(Serialize, Deserialize)]
struct Pause {
    stops: bool,
    is_save_owed: bool,
    /// The error message of this process's loader, if it could not read the next update's rows.
    unreadable: Option<String>,
}

impl<M: Module, B: Send + 'static, W> Run<M, B, W> {
    /// Makes the next update, and saves a checkpoint if one is due. `f` is as for [`Trainer::step_over`]. Returns
    /// `None` at the end of the run or after a [stop](Self::stop_flag), and a checkpoint of the last update is on disk
    /// then.
    ///
    /// # Errors
    ///
    /// The errors of `step_over`, after which the next call tries the same rows again. Also if the update's rows could
    /// not be read: the run skips that update, and the next call makes the following update. And if a checkpoint could
    /// not be written, in which case the next call trains on.
    #[track_caller]
    pub fn step<O: Gather>(
        &mut self,
        f: impl Fn(&M, B) -> Loss<O> + Sync,
    ) -> Result<Option<Update<Vec<O>>>, Error>
    where
        B: Scatter + Clone,
    {
        let closure = closure_id(&f);
        while !self.has_ended() {
            self.saver.release();
            let pauses = self.stop.load(Relaxed) || self.saver.is_owed || self.saver.has_failed();
            let read = self
                .read
                .get_or_insert_with(|| self.batches.next().expect("epochs never end"));
            // Passing `None` for the batches makes all processes skip training and pause, to stop, save or report an
            // error. The request is part of the step's first message, so it costs no extra exchange.
            let batches = read.as_deref().ok().filter(|_| !pauses);
            let attempts = self.trainer.attempts();
            let rate = self.schedule.rate(self.trainer.steps());
            let update = self.trainer.update(rate, batches, closure, &f);
            if self.trainer.attempts() > attempts {
                self.advance()?;
            }
            if let Some(update) = update? {
                return Ok(Some(update));
            }
            if self.settle_pause()? {
                break;
            }
        }
        self.finish().map(|()| None)
    }

    /// Returns the loss on one epoch of `loader`, computed a batch at a time by [`Trainer::evaluate`]. The loader's
    /// first epoch is always used, so a seeded batcher makes the same rows each time.
    ///
    /// # Errors
    ///
    /// The errors of `Trainer::evaluate`, and if a row cannot be read.
    #[track_caller]
    pub fn evaluate<I: Scatter + Send + 'static, O: Gather>(
        &self,
        loader: &Loader<I>,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Evaluation<O>, Error> {
        let mut failure = Ok(());
        let updates = loader.updates(..loader.updates_per_epoch());
        let readable = updates.map_while(|own| own.map_err(|error| failure = Err(error)).ok());
        let found = self.trainer.evaluate(readable.flatten(), f);
        failure.and(found)
    }

    /// Writes the run to `best.bpk` in its folder if `loss` is lower than in any earlier call, also before a restart.
    /// Returns whether it was lower. In a group the main process's `loss` is used. NaN is never the best.
    ///
    /// # Errors
    ///
    /// The errors of [`Trainer::save`].
    pub fn keep_if_best(&mut self, loss: f64) -> Result<bool, Error> {
        let model = &self.trainer.state.model;
        let loss = model.collectively(|call| Ok(call.all_gather("`keep_if_best`", loss)?[MAIN]))?;
        let is_best = loss < self.best.unwrap_or(f64::INFINITY);
        if is_best {
            self.save_best(loss)?;
            self.best = Some(loss);
        }
        Ok(is_best)
    }

    /// Returns a flag that stops the run, for example from a handler of SIGTERM. Once the flag is set in any process,
    /// all processes save after the same update, and [`step`](Self::step) returns `None`.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.stop.clone()
    }

    /// The trainer, through which you can read the model, its moving average and the counts of steps.
    pub fn trainer(&self) -> &Trainer<M, W> {
        &self.trainer
    }

    /// The trainer, for a change between two updates. Layers that you freeze or unfreeze stay so after a resume.
    pub fn trainer_mut(&mut self) -> &mut Trainer<M, W> {
        self.saver.outdate();
        &mut self.trainer
    }

    /// Waits until the checkpoint that is being written is on disk, then ends the run and returns its trainer.
    pub fn into_trainer(self) -> Trainer<M, W> {
        self.trainer
    }

    fn has_ended(&self) -> bool {
        let is_reached = |last: Option<u64>, count| last.is_some_and(|last| count >= last);
        is_reached(self.config.updates, self.updates)
            || is_reached(self.config.epochs, self.next.epoch)
    }

    /// Moves the run's position past the current update, and starts a checkpoint if one is due.
    fn advance(&mut self) -> Result<(), Error> {
        self.updates += 1;
        (self.next, self.read) = (self.loader.order.after(&self.next), None);
        self.saver.is_current = false;
        if self.updates.is_multiple_of(self.config.save_every) {
            self.begin_save();
        }
        self.seed_loop()
    }

    /// If the trainer has a seed, seeds the devices for the random numbers that the user's loop draws between updates.
    fn seed_loop(&self) -> Result<(), Error> {
        let state = &self.trainer.state;
        let devices = &state.model.placement()?.topology.devices;
        // Updates are seeded with numbers that count up from 0. Counting down from `u64::MAX` avoids their seeds.
        state.seed_devices(devices, u64::MAX - self.updates);
        Ok(())
    }

    /// Exchanges why the processes have paused training (a stop request, a checkpoint to redo, or unreadable rows), and
    /// acts on that. Returns whether the run has to stop.
    fn settle_pause(&mut self) -> Result<bool, Error> {
        let unreadable = self.read.as_ref().and_then(|read| read.as_ref().err());
        let own = Pause {
            stops: self.stop.load(Relaxed),
            is_save_owed: self.saver.is_owed,
            unreadable: unreadable.map(Error::to_string),
        };
        let all = self.report_saves(own)?;
        if all.iter().any(|pause| pause.stops) {
            return Ok(true);
        }
        if all.iter().any(|pause| pause.is_save_owed) {
            self.begin_save();
            return Ok(false);
        }
        let failed = |(rank, pause): (usize, Pause)| Some((rank, pause.unreadable?));
        let Some((rank, message)) = all.into_iter().enumerate().find_map(failed) else {
            return Ok(false);
        };
        let own = self.read.take().and_then(Result::err);
        self.advance()?;
        Err(own
            .filter(|_| self.loader.group.is_alone())
            .unwrap_or(Error::Group {
                rank: Some(rank),
                kind: None,
                message,
            }))
    }

    /// Saves a checkpoint unless the latest is up to date, and waits until it is on disk.
    fn finish(&mut self) -> Result<(), Error> {
        self.saver.wait();
        if self.report_saves(self.saver.is_current)?.contains(&false) {
            self.begin_save();
            self.saver.wait();
            self.report_saves(())?;
        }
        Ok(())
    }

    /// All-gathers each process's `own` value. If a save has failed in any process, returns an error in all instead.
    fn report_saves<T: Serialize + DeserializeOwned>(&mut self, own: T) -> Result<Vec<T>, Error> {
        let saved = self.saver.check();
        let model = &self.trainer.state.model;
        model.collectively(|call| saved.and_then(|()| call.all_gather("a pause of its run", own)))
    }
}
