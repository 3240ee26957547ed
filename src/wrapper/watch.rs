//! Looking at a model that a trainer owns.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use burn::module::Module;

use super::DataParallel;
use crate::runtime::{Endpoint, Transport, lock};

/// A model as it was between two optimizer steps.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot<M> {
    /// The bare module in validation mode, on the home device. Nothing done to it reaches the
    /// trainer, apart from state behind an `Arc`.
    pub model: M,
    /// The optimizer steps made since the model was wrapped. A plain optimizer's step counts if a
    /// training call on the wrapper came before it, and so does a load in its place.
    pub step: u64,
}

/// A handle on the latest state of a wrapped model, from [`DataParallel::watch`].
pub struct Watch<M>(Arc<Mutex<Snapshot<M>>>);

impl<M: Module> Watch<M> {
    /// The model after its latest update, or its last state if it is gone.
    pub fn snapshot(&self) -> Snapshot<M> {
        let Snapshot { model, step } = lock(&self.0).clone();
        // Clones share running statistics; `valid` makes new ones.
        let model = model.valid();
        Snapshot { model, step }
    }
}

impl<M> Clone for Watch<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> fmt::Debug for Watch<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = lock(&self.0).step;
        f.debug_struct("Watch").field("step", &step).finish()
    }
}

impl<M: Module> DataParallel<M> {
    /// A handle that any thread can ask for the latest model, while a trainer owns this one.
    ///
    /// It follows this wrapper and the clones made of it from now on, which is how `Learner`
    /// passes a model along, but not its `valid()` copies. Optimizer steps, loads and `set_field`
    /// show at once; a write through `DerefMut` shows with the next call or step. A snapshot
    /// shares the weights' memory, and once every handle is dropped none is made.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, optim::SgdConfig, prelude::*};
    /// # use burn_data_parallel::{DataParallel, Loss};
    /// # let device = Device::flex().autodiff();
    /// # let model = DataParallel::new(LinearConfig::new(3, 1).init(&device), vec![Device::flex(); 2])?;
    /// let watch = model.watch();
    /// let x = Tensor::<2>::ones([4, 3], &device);
    /// let step = model.par_backward(x, |net, x| Loss::mean(net.forward(x).mean()))?;
    /// drop(SgdConfig::new().init().step(0.1, model, step.grads));
    /// assert_eq!(watch.snapshot().step, 1);
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    pub fn watch(&self) -> Watch<M> {
        let snapshot = self.history.snapshot(&self.module);
        let mut watched = lock(&self.history.watched);
        if let Some(latest) = watched.upgrade() {
            *lock(&latest) = snapshot;
            return Watch(latest);
        }
        let latest = Arc::new(Mutex::new(snapshot));
        *watched = Arc::downgrade(&latest);
        Watch(latest)
    }

    /// Shows a write through `DerefMut` to the watchers now.
    pub(crate) fn publish_write(&self) {
        self.history.catch_up(&self.module);
    }
}

/// Counts a wrapper's steps, and tells its watchers.
pub(super) struct History<M> {
    step: u64,
    /// Whether gradients were computed since the last update. An optimizer reaches the wrapper as
    /// a mapper like any other, so this is what tells it from a load or a freeze.
    trained: AtomicBool,
    /// Whether a write through `DerefMut` has not been published.
    behind: AtomicBool,
    watched: Mutex<Weak<Mutex<Snapshot<M>>>>,
}

impl<M> History<M> {
    pub(super) fn new() -> Self {
        Self {
            step: 0,
            trained: AtomicBool::new(false),
            behind: AtomicBool::new(false),
            watched: Mutex::default(),
        }
    }

    pub(super) fn unwatched(&self) -> Self {
        Self {
            step: self.step,
            ..Self::new()
        }
    }

    pub(super) fn note_training(&self) {
        self.trained.store(true, Relaxed);
    }

    /// Counts the coming update as a step if gradients were computed for it, and says whether.
    pub(super) fn count_step(&mut self) -> bool {
        let is_step = std::mem::take(self.trained.get_mut());
        self.step += u64::from(is_step);
        is_step
    }

    pub(super) fn fall_behind(&mut self) {
        *self.behind.get_mut() = true;
    }
}

impl<M: Module> History<M> {
    pub(super) fn catch_up(&self, module: &M) {
        if self.behind.load(Relaxed) {
            self.publish(module);
        }
    }

    pub(super) fn publish(&self, module: &M) {
        self.behind.store(false, Relaxed);
        let latest = lock(&self.watched).upgrade();
        if let Some(latest) = latest {
            let snapshot = self.snapshot(module);
            *lock(&latest) = snapshot;
        }
    }

    fn snapshot(&self, module: &M) -> Snapshot<M> {
        let (model, step) = (module.valid(), self.step);
        // A device that has failed will say so where the snapshot is read.
        let home: Vec<_> = model.devices().iter().map(Endpoint::new).collect();
        let _ = Transport::default().hand_over(&home);
        Snapshot { model, step }
    }
}

impl<M> Clone for History<M> {
    fn clone(&self) -> Self {
        Self {
            step: self.step,
            trained: self.trained.load(Relaxed).into(),
            behind: self.behind.load(Relaxed).into(),
            watched: Mutex::new(lock(&self.watched).clone()),
        }
    }
}
