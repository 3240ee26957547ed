//! What every parallel call does for the wrapper, before and after its transaction.

use std::sync::Arc;

use burn::module::Module;
use burn::optim::GradientsParams;

use super::DataParallel;
use super::history::News;
use crate::batch::Scatter;
use crate::engine::{Job, PerReplica, Transaction};
use crate::error::Error;
use crate::params::{Role, Values, register_gradients};
use crate::runtime::{Graphs, Mesh, refuse_nested_call};
use crate::store::{ParamStore, Placement, Templates};

impl<M: Module> DataParallel<M> {
    pub(crate) fn mesh(&self) -> &Mesh {
        &self.engine.mesh
    }

    pub(crate) fn store(&self) -> &ParamStore {
        &self.replicas.store
    }

    pub(crate) fn placement(&self) -> Result<Arc<Placement>, Error> {
        self.replicas.placement(&self.module, self.mesh())
    }

    pub(crate) fn templates(&self, placement: &Placement) -> Result<Templates<M>, Error> {
        self.replicas
            .templates(&self.module, placement, self.mesh())
    }

    /// Runs a call. If a device fails in it, what that device holds is sent anew for the next.
    pub(crate) fn attempt<T>(&self, call: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        refuse_nested_call()?;
        self.publish_write();
        call().inspect_err(|error| {
            if let Error::Device { device, .. } = error {
                self.replicas.forget(device);
                self.engine.shared.forget(device);
            }
        })
    }

    pub(super) fn begin<I: Scatter>(
        &self,
        input: I,
        graphs: Graphs,
    ) -> Result<(Transaction<'_>, PerReplica<Job<M, I>>), Error> {
        Transaction::begin(&self.engine, &self.module, &self.replicas, input, graphs)
    }

    /// Commits `transaction`, and lists `grads`, which may be empty, for an optimizer.
    pub(super) fn commit(&self, transaction: Transaction<'_>, grads: Values) -> GradientsParams {
        let layout = &transaction.placement.layout;
        let (is_training, has_state) = (layout.is_tracked(), layout.has(Role::Statistic));
        transaction.commit(&self.module);
        if is_training {
            self.history.note_training();
        } else if has_state {
            // No step will follow that would show the running state.
            self.publish(News::Same);
        }
        if grads.is_empty() {
            return GradientsParams::new();
        }
        self.store().note_gradients(&grads);
        register_gradients(&self.module, grads)
    }
}
