//! What every parallel call does for the wrapper, before and after its transaction.

use std::sync::Arc;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::TensorData;

use super::DataParallel;
use super::history::News;
use crate::compat::isolate;
use crate::device::report::Stage;
use crate::engine::batch::{Measure, Piece, Scatter, Split};
use crate::engine::runtime::{Mesh, refuse_nested_call};
use crate::engine::weights::Placement;
use crate::engine::{Setup, Spread, Transaction};
use crate::error::Error;
use crate::params::{Role, Values, load_recorded, register_gradients, visited_tensors};
use crate::util::panics::catch_stage;

impl<M: Module> DataParallel<M> {
    pub(crate) fn mesh(&self) -> &Mesh {
        &self.engine.mesh
    }

    /// Records that gradients were computed, so that the module's next update counts as an optimizer step.
    pub(crate) fn note_training(&self) {
        self.history.note_training();
    }

    pub(crate) fn placement(&self) -> Result<Arc<Placement>, Error> {
        self.cache.placement(&self.module, self.mesh())
    }

    /// Returns a copy of the module with new values in all tensors that a checkpoint (a burn record) would hold.
    /// `value` supplies each, given its index among those tensors.
    pub(crate) fn with_recorded(
        &self,
        value: impl FnMut(usize) -> Result<TensorData, Error>,
    ) -> Result<M, Error> {
        let fill = || {
            let module = load_recorded(isolate(&self.module), value)?;
            let tensors = visited_tensors(&module).into_iter().map(|it| it.tensor);
            Ok((Vec::from_iter(tensors), module))
        };
        let (placement, transport) = (self.placement()?, &self.mesh().transport);
        let loaded = transport.compute(placement.topology.home(), || catch_stage("load", fill));
        Ok(loaded?.1)
    }

    /// Tries to reconnect to lost devices, and then returns whether any replica can run inference.
    pub(crate) fn finds_usable_replica(&self) -> bool {
        self.mesh().transport.look_for_lost();
        let health = &self.mesh().transport.health;
        let mut replicas = self.engine.planner.by_share().into_iter();
        replicas.any(|replica| health.is_usable(replica, u64::MAX))
    }

    /// Runs `call` after the checks that begin any work on the replicas. If a device fails during `call`, the tensors
    /// cached on that device are dropped, so that they are sent again.
    pub(crate) fn attempt<T>(&self, call: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        self.enter()?;
        call().inspect_err(|error| self.distrust(error))
    }

    /// Prepares for work on the replicas. Fails if it is called from inside a replica, and shows any `DerefMut` write
    /// to the `Watch` handles that observe the model.
    pub(crate) fn enter(&self) -> Result<(), Error> {
        refuse_nested_call().map(|()| self.publish_write())
    }

    /// If `error` is a device's failure, forgets the values cached on that device, so the next call sends them again.
    pub(crate) fn distrust(&self, error: &Error) {
        if let Error::Device { device, .. } = error {
            self.cache.forget(device);
            self.engine.shared.forget(device);
        }
    }

    /// Runs `call` so that the module's running state, such as a norm's statistics, ends as it would on one device.
    ///
    /// If a try on a split batch finds that this state depends on the whole batch, `call` runs again on one replica. If
    /// `input` cannot be copied for a second try, a user's closure that has not been seen before runs on one replica
    /// from the start.
    pub(super) fn exactly<I: Scatter, T>(
        &self,
        input: I,
        mut setup: Setup,
        mut call: impl FnMut(I, Setup) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let placement = self.attempt(|| self.placement())?;
        let layout = &placement.layout;
        let coupling = &self.engine.coupling;
        if coupling.is_accepted || !layout.has_own_state() {
            return call(input, setup);
        }
        let mut copies = self.duplicate(input)?;
        if copies.len() > 1 {
            return coupling.retry(setup.closure, layout, || call(copies.remove(0), setup));
        }
        if !coupling.has_watched(setup.closure, layout) {
            setup.spread = Spread::Whole;
        }
        call(copies.remove(0), setup)
    }

    /// Returns two copies of `input`, without moving any tensor. Returns only `input` itself if it has per-row data
    /// that cannot be cloned: a list of any type (`Rows`), or values that were left on the replicas (`Kept`).
    pub(crate) fn duplicate<I: Scatter>(&self, input: I) -> Result<Vec<I>, Error> {
        catch_stage(Stage::Scatter.name(), || {
            let batch = Measure::of(&input, true)?;
            if batch.is_opaque {
                return Ok(vec![input]);
            }
            let pieces = vec![Piece::at(self.placement()?.topology.home(), batch.total()); 2];
            let mut split = Split::new(&pieces, true, &self.mesh().transport);
            split.duplicates = true;
            split.field(input)
        })
    }

    /// Ends a successful run on the replicas by writing their running statistics to the module. Returns `grads`, which
    /// may be empty, as burn's optimizers take them.
    pub(super) fn commit(&self, transaction: Transaction<'_>, grads: Values) -> GradientsParams {
        let layout = &transaction.placement.layout;
        let (is_training, has_state) = (layout.is_tracked(), layout.has(Role::Statistic));
        transaction.commit(&self.module);
        if is_training {
            self.history.note_training();
        } else if has_state {
            // Observers (`Watch`) normally get the new running statistics after the optimizer step. None follows here.
            self.publish(News::Same);
        }
        if grads.is_empty() {
            return GradientsParams::new();
        }
        self.cache.store.note_gradients(&grads);
        register_gradients(&self.module, grads)
    }
}
