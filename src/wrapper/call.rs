//! What every parallel call does for the wrapper, before and after its transaction.

use std::sync::Arc;

use burn::module::Module;
use burn::optim::GradientsParams;

use super::DataParallel;
use crate::batch::Scatter;
use crate::engine::{Job, PerReplica, Transaction};
use crate::error::Error;
use crate::params::{Values, register_gradients};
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
        self.history.catch_up(&self.module);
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

    /// Commits `transaction`, and returns the gradients among `totals`.
    pub(super) fn commit(&self, transaction: Transaction<'_>, totals: Values) -> GradientsParams {
        if transaction.placement.layout.is_tracked() {
            self.history.note_training();
        }
        let grads = transaction.commit(&self.module, totals);
        self.store().note_gradients(&grads);
        register_gradients(&self.module, grads)
    }
}
