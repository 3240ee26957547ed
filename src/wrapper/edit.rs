//! Changing a model that a trainer owns.

use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Instant;

use burn::module::Module;

use super::DataParallel;
use super::history::{PendingEdit, edited};
use super::watch::Watch;
use crate::engine::closure_id;
use crate::error::Error;
use crate::util::panics::catch_stage;

impl<M: Module + 'static> Watch<M> {
    /// Queues `change`, an *edit*, which the training thread runs on the live model between two optimizer steps.
    /// Returns without waiting.
    ///
    /// Edits are applied in order, right after the next step of a `ModuleOptimizer`. A [`Trainer`](crate::Trainer) also
    /// applies them before it begins a step, and [`into_inner`](DataParallel::into_inner) before it returns the module.
    ///
    /// In a group, make each edit in every process, from the same line of code, at any time. All processes apply the
    /// edit at the first step that begins after the last process has made it. An edit that waits longer than the
    /// timeout for the other processes is dropped, and its receiver gets an error.
    ///
    /// ```
    /// # use burn::{nn::{Dropout, DropoutConfig, LinearConfig}, optim::SgdConfig, prelude::*};
    /// # use burn_data_parallel::{DataParallel, Loss};
    /// # let device = Device::flex().autodiff();
    /// # let net = (LinearConfig::new(3, 1).init(&device), DropoutConfig::new(0.5).init());
    /// # let mut model = DataParallel::new(net, vec![Device::flex(); 2])?;
    /// model.watch().edit(|(_, dropout)| dropout.prob = 0.1);
    ///
    /// let x = Tensor::<2>::ones([4, 3], &device);
    /// let step = model.par_backward(x, |(layer, _), x| Loss::mean(layer.forward(x).mean()))?;
    /// model = SgdConfig::new().init().step(0.1, model, step.grads);
    /// assert_eq!(model.1.prob, 0.1);
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// The receiver, which you may drop, gets what `change` returns. If `change` panics, the receiver gets an error,
    /// and training goes on with the model as it was. The receiver is disconnected once nothing is left of the model
    /// but copies from `valid()`, such as the copy that `Learner` returns.
    #[track_caller]
    pub fn edit<R: Send + 'static>(
        &self,
        change: impl FnOnce(&mut M) -> R + Send + 'static,
    ) -> Receiver<Result<R, Error>> {
        let name = crc32fast::hash(format!("{:?}", closure_id(&change)).as_bytes());
        let (editor, outcome) = sync_channel(1);
        let apply = move |module: Result<&mut M, Error>| {
            let result = module.and_then(|module| {
                let mut edited = module.clone();
                catch_stage("edit", || Ok(change(&mut edited))).inspect(|_| *module = edited)
            });
            // The caller may have dropped the receiver, which is no error.
            let _ = editor.send(result);
        };
        let edits = self.0.lock().edits.upgrade();
        if let Some(edits) = edits {
            edits.lock().push(PendingEdit {
                apply: Box::new(apply),
                name,
                waiting_since: Some(Instant::now()),
                _watch: Box::new(self.clone()),
            });
        }
        outcome
    }
}

impl<M: Module> DataParallel<M> {
    /// Applies the changes that [`Watch::edit`] has queued for this model. An optimizer step applies them too, so this
    /// method is for a loop that updates the weights without an optimizer, or never updates them.
    pub fn par_apply_edits(&mut self) {
        if let Some(edit) = self.take_due_edits() {
            edit(self);
        }
    }

    /// Takes the model changes that every process has queued with `Watch::edit`, and returns a closure that applies
    /// them to a wrapper, or `None` if there are none.
    pub(crate) fn take_due_edits(&self) -> Option<impl FnOnce(&mut Self) + use<M>> {
        let edits = self.history.take_edits(false, self.group().is_alone());
        (!edits.is_empty()).then_some(|model: &mut Self| {
            model.await_weights();
            model.replace(edited(model.module.clone(), edits));
        })
    }
}
