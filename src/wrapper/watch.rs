//! Looking at a model that a trainer owns.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use burn::module::Module;
use parking_lot::Mutex;

use super::history::{Followed, News, Snapshot};
use super::{DataParallel, home_of};

/// A handle on the latest state of a wrapped model, from [`DataParallel::watch`].
#[derive(derive_more::Debug)]
#[debug("Watch {{ step: {} }}", _0.lock().snapshot.step)]
pub struct Watch<M>(pub(super) Arc<Mutex<Followed<M>>>);

impl<M: Module> Watch<M> {
    /// Returns the model as of its latest update. If the model has been dropped, returns its last state.
    pub fn snapshot(&self) -> Snapshot<M> {
        let Snapshot { model, step } = self.0.lock().snapshot.clone();
        // A clone would share its running statistics with the stored snapshot, so `valid` makes separate ones.
        let model = model.valid();
        Snapshot { model, step }
    }
}

// A watch's snapshot is replaced whole, so a panic cannot leave it half written.
impl<M> UnwindSafe for Watch<M> {}
impl<M> RefUnwindSafe for Watch<M> {}

impl<M> Clone for Watch<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Module> DataParallel<M> {
    /// Returns a handle through which any thread can see and edit the model, even while a trainer owns the wrapper.
    ///
    /// The watch follows this wrapper, and not its clones, such as a moving average of its weights. A changed clone
    /// takes the wrapper's place only when the wrapper is dropped in its favour, as in
    /// `model = optim.step(lr, model.clone(), grads)`, which is how `Learner` passes a model along.
    ///
    /// Optimizer steps, loads and `set_field` show at once; a write through `DerefMut` shows with the next call or
    /// step. A snapshot shares the weights' memory, and no snapshots are made once every handle is dropped.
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
        Watch(self.history.watch(self.snapshot()))
    }

    /// If the module was written through `DerefMut`, gives the `Watch` handles that observe it a new copy now.
    pub(super) fn publish_write(&self) {
        if self.history.is_behind() {
            self.publish(News::Same);
        }
    }

    pub(super) fn publish(&self, news: News) {
        self.history.publish(news, || self.snapshot());
    }

    fn snapshot(&self) -> Snapshot<M> {
        self.await_weights();
        let (model, transport) = (self.module.valid(), &self.mesh().transport);
        // `publish` makes this thread's queued device work usable by other threads. Its error is ignored, since a
        // failed device reports it again when the snapshot is read.
        let _ = transport.publish(&home_of(&model, transport));
        let step = self.history.step;
        Snapshot { model, step }
    }
}
