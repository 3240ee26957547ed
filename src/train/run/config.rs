//! The options of a run, and starting or resuming a run from its folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn::config::Config;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::Module;
use derive_setters::Setters;
use serde::{Deserialize, Serialize};

use super::Run;
use super::folder::Folder;
use super::freezing::Freezing;
use super::saving::Saver;
use super::schedule::RateSchedule;
use crate::comm::group::{MAIN, option_facts};
use crate::error::Error;
use crate::train::{Loader, Trainer};

/// The options of a [`Run`].
///
/// It is a burn [`Config`], so it can be saved and loaded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Setters)]
#[serde(deny_unknown_fields)]
#[must_use = "call `init` to make the run"]
#[setters(prefix = "with_", strip_option)]
pub struct RunConfig {
    #[setters(skip)]
    folder: PathBuf,

    /// Ends the run after this many updates, counted across restarts. Updates that were skipped, or whose rows could
    /// not be read, count too.
    pub(super) updates: Option<u64>,

    /// Ends the run after this many passes over the data set, unless [`with_updates`](Self::with_updates) ends it
    /// earlier.
    pub(super) epochs: Option<u64>,

    /// Sets the number of updates between checkpoints. The default is 1,000. The run also saves when it ends or stops.
    pub(super) save_every: u64,

    /// Keeps this many checkpoints, and deletes older ones. The default is 2, so that one is left if the latest is
    /// damaged.
    keep_last: usize,

    /// Lets the run resume although its data set has another length or another shuffle than when it saved. The current
    /// epoch then begins again, on the new data.
    new_data: bool,
}

impl Config for RunConfig {}

impl RunConfig {
    /// Creates the options of a run that keeps its checkpoints in `folder`. Unless you set a number of updates or
    /// epochs, the run goes on until it is [stopped](Run::stop_flag).
    pub fn new(folder: impl AsRef<Path>) -> Self {
        Self {
            folder: folder.as_ref().to_owned(),
            updates: None,
            epochs: None,
            save_every: 1000,
            keep_last: 2,
            new_data: false,
        }
    }

    /// Makes a run, which resumes from the folder's latest undamaged checkpoint if there is one. In a group every
    /// process calls it, and only the main one uses the folder.
    ///
    /// `schedule` is a learning rate or one of burn's schedulers, as it is before its first step. The run steps it once
    /// for each update that has been applied, those of earlier jobs included.
    ///
    /// # Errors
    ///
    /// If an option that counts something is 0, another job is using the folder, all checkpoints are damaged, or the
    /// checkpoint was saved on other data. Also the errors of [`Trainer::load`].
    pub fn init<M: Module, B: Send + 'static, W>(
        &self,
        mut trainer: Trainer<M, W>,
        loader: Loader<B>,
        schedule: impl Into<ModuleLrScheduler>,
    ) -> Result<Run<M, B, W>, Error> {
        let (model, mut saver) = (&trainer.state.model, Saver::default());
        let (latest, best) = model.collectively(|call| {
            Error::unless_zero([(self.save_every == 0, "with_save_every"), (self.keep_last == 0, "with_keep_last")])?;
            if loader.group != *model.group() {
                return Err(Error::config(
                    "the loader and the model have different groups; give both `with_group(&group)`, or both the group \
                     `ProcessGroup::alone()`",
                ));
            }
            let facts = option_facts!(self: updates, epochs, save_every, new_data);
            call.agree("a new run",&facts, "give all processes the same `RunConfig`", ())?;
            let open = || {
                let folder = saver.folder.insert(Arc::new(Folder::take(&self.folder, self.keep_last)?));
                Ok(((folder.latest()?, folder.best()), Vec::new()))
            };
            Ok(call.broadcast(MAIN, "its latest checkpoint", open)?.0)
        })?;

        let (order, mut freezing) = (&loader.order, Freezing::of::<M>(model));
        let state = latest.as_ref().and_then(|latest| latest.state.as_ref());
        let is_on_other_data = |data: &String| *data != order.describe();
        if let Some(state) = state {
            if is_on_other_data(&state.data) && !self.new_data {
                return Err(Error::config(format!(
                    "the run in {} has trained on {}, and this loader has {}, so rows would repeat or be missed; give the \
                     same data, or begin the epoch again on the new with `with_new_data(true)`",
                    self.folder.display(),
                    state.data,
                    order.describe()
                )));
            }
            // Restore which layers are frozen before loading, so that the optimizer's state goes straight to the
            // devices that will update the trainable layers.
            let model = trainer.state.model_mut();
            model.replace(freezing.restore(M::clone(model), &state.freezing));
        }
        if let Some(latest) = &latest {
            trainer.load(&latest.path)?;
        }
        let next = match state {
            Some(state) if is_on_other_data(&state.data) => order.update_from(state.epoch, 0),
            Some(state) => order.update_from(state.epoch, state.place),
            None => order.update(trainer.attempts()),
        };
        saver.is_current = state.is_some();
        let run = Run {
            saver,
            config: self.clone(),
            updates: state.map_or(trainer.attempts(), |state| state.updates),
            batches: loader.updates_from(next.clone()),
            read: None,
            next,
            schedule: RateSchedule::new(schedule.into()),
            freezing,
            best,
            stop: Arc::default(),
            loader,
            trainer,
        };
        run.seed_loop()?;
        Ok(run)
    }
}
