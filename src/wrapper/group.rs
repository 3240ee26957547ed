//! How a wrapper joins its group, and opens each collective call.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::tensor::{DType, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::DataParallel;
use crate::comm::group::{Call, MAIN, ProcessGroup};
use crate::engine::weights::Compared;
use crate::engine::{Agreement, Intent};
use crate::error::Error;
use crate::params::{Place, places, recorded, visited_tensors};

const SAME_CALL: &str = "give all processes the same model, options and learning rate";

impl<M: Module> DataParallel<M> {
    pub(crate) fn group(&self) -> &ProcessGroup {
        &self.config.group
    }

    /// Detaches this model from its process group. A background thread that may outlive the user's handle needs this,
    /// since its copy of the model would otherwise keep the process in the group.
    pub(crate) fn without_group(mut self) -> Self {
        std::sync::Arc::make_mut(&mut self.config).group = ProcessGroup::alone();
        self
    }

    /// Waits until the weights that the last step is still all-gathering in the background have arrived.
    pub(crate) fn await_weights(&self) {
        if !self.group().is_alone() {
            drop(visited_tensors(&self.module));
        }
    }

    /// Runs `work` as a collective call, which every process of the group must make. If a device fails during `work`,
    /// the values cached on that device are dropped.
    pub(crate) fn collectively<T>(
        &self,
        work: impl FnOnce(&Call) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.enter()?;
        let work = |call: &Call| work(call).inspect_err(|error| self.distrust(error));
        self.group()
            .call_within(self.mesh().transport.timeout, work)
    }

    /// Begins the collective operation `name`: checks that `facts`, descriptions of its settings, are equal in all
    /// processes, and all-gathers `own`. The same exchange settles which changes from `Watch::edit` every process has
    /// queued, and how thoroughly [`check_same`](Self::check_same) must compare the processes' models.
    pub(crate) fn open<T: Serialize + DeserializeOwned>(
        &self,
        call: &Call,
        name: &str,
        facts: impl FnOnce() -> Result<Vec<String>, Error>,
        own: T,
    ) -> Result<Vec<T>, Error> {
        if call.is_alone() {
            return Ok(vec![own]);
        }
        let mut facts = facts()?;
        let number = self.config.wrapped_in;
        facts.push(format!(
            "the model that was wrapped in collective call {number}"
        ));
        let compared = *self.cache.compared.lock();
        let own = (own, compared, self.history.waiting_edits());
        let all = call.agree(name, &facts, SAME_CALL, own)?;
        let least_compared = all.iter().map(|(_, compared, _)| *compared).min();
        *self.cache.compared.lock() = least_compared.unwrap_or_default();
        let (all, edits) = all.into_iter().map(|(own, _, edits)| (own, edits)).unzip();
        self.history
            .release_edits(edits, self.mesh().transport.timeout);
        Ok(all)
    }

    /// Begins the collective operation `name`, which runs a closure on batches. Checks that `facts`, descriptions of
    /// its settings, are equal in all processes, and exchanges `intent`, so that all know how many batches each has.
    pub(crate) fn open_training(
        &self,
        call: &Call,
        name: &str,
        facts: impl FnOnce() -> Result<Vec<String>, Error>,
        intent: Intent,
    ) -> Result<Agreement, Error> {
        self.group().check_given("the model")?;
        let exchange = |own| self.open(call, name, facts, own);
        Agreement::reach(&self.engine, call, intent, exchange)
    }

    /// Describes the base learning rate and each parameter's differing rate, so that the processes can compare them.
    pub(crate) fn rates(&self, lr: &ModuleLearningRate) -> Result<Vec<String>, Error> {
        let mut facts = vec![format!("the learning rate {}", lr.base())];
        let layout = &self.placement()?.layout;
        for (entry, Place { path, .. }) in layout.entries.iter().zip(places(&self.module)) {
            let own = lr.lr_from_param(entry.id, Some(&path));
            if own != lr.base() {
                facts.push(format!("the learning rate {own} for `{path}`"));
            }
        }
        Ok(facts)
    }

    /// Joins a new wrapper to its group: checks that the options agree, copies the main process's weights and running
    /// state, and reseeds the devices of the other processes.
    pub(super) fn join(&mut self, call: &Call) -> Result<(), Error> {
        call.agree("`init`", &self.config.facts(), SAME_CALL, ())?;
        self.take_main_weights(call)?;
        if !self.group().is_main() && self.group().has_own_generators() {
            self.reseed(call.rank())?;
        }
        call.vote()
    }

    /// Broadcasts the main process's weights and running state. Fails if the processes' modules differ in structure.
    pub(crate) fn take_main_weights(&mut self, call: &Call) -> Result<(), Error> {
        self.check_forms(call)?;
        let tensors = recorded(&self.module.valid());
        // The main process also loads the broadcast values, in case saving and loading a parameter rounds it.
        let module = self.with_recorded(|at| {
            let own = tensors[at].tensor.clone();
            let read = || Ok(((), vec![self.mesh().transport.read(own)?]));
            Ok(call.broadcast(MAIN, "the main weights", read)?.1.remove(0))
        })?;
        self.replace(module);
        *self.cache.compared.lock() = Compared::Fully;
        Ok(())
    }

    /// Reseeds each device from its current random stream and this process's `rank`, so that a seeded run repeats but
    /// no two processes draw the same numbers.
    fn reseed(&self, rank: usize) -> Result<(), Error> {
        let placement = self.placement()?;
        for endpoint in &placement.topology.devices {
            let drawn =
                Tensor::<1>::random([4], Default::default(), (&endpoint.device, DType::F32));
            let drawn =
                crc32fast::hash(self.mesh().transport.read_from(drawn, endpoint)?.as_bytes());
            endpoint.device.seed((rank as u64) << 32 | u64::from(drawn));
        }
        Ok(())
    }
}
