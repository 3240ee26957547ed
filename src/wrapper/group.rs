//! What a wrapper does so that all processes of its group have one model.

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::tensor::{DType, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::DataParallel;
use crate::compat::float_settings;

use crate::engine::{Agreement, ClosureId};
use crate::error::Error;
use crate::group::{Call, MAIN, ProcessGroup};
use crate::params::{Role, places, recorded, visited_tensors};
use crate::report::Stage;
use crate::tensor::{AnyTensor, cast};
use crate::weights::Compared;

/// The elements of each parameter that are compared after a plain optimizer's step.
const SAMPLE: usize = 32;

const SAME_CALL: &str = "give all processes the same model, options and learning rate";
const SAME_MODEL: &str = "build the same model in all processes, and make each later change in all; a \
    number that is meant to differ belongs in the batch";
const SAME_WEIGHTS: &str = "make each change in all processes, with the same optimizer and learning \
    rate, or `load` a checkpoint; unlike devices round a plain optimizer's step differently, so there \
    use a `Trainer` or a `ShardedOptimizer`";

impl<M: Module> DataParallel<M> {
    pub(crate) fn group(&self) -> &ProcessGroup {
        &self.config.group
    }

    /// For threads that may outlive their owner, and must not keep the process in its group.
    pub(crate) fn without_group(mut self) -> Self {
        std::sync::Arc::make_mut(&mut self.config).group = ProcessGroup::alone();
        self
    }

    /// Waits for the weights that are late.
    pub(crate) fn await_weights(&self) {
        if !self.group().is_alone() {
            drop(visited_tensors(&self.module));
        }
    }

    /// As `attempt`, for a call that all processes make.
    pub(crate) fn collectively<T>(
        &self,
        work: impl FnOnce(&Call) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.enter()?;
        let work = |call: &Call| work(call).inspect_err(|error| self.distrust(error));
        self.group()
            .call_within(self.mesh().transport.timeout, work)
    }

    /// The first exchange of the call `name`, whose `facts` must be the same in all processes. It also settles
    /// which edits are due, and how closely [`check_same`](Self::check_same) has to look.
    pub(crate) fn open<T: Serialize + DeserializeOwned>(
        &self,
        (call, name): (&Call, &str),
        facts: impl FnOnce() -> Result<Vec<String>, Error>,
        own: T,
    ) -> Result<Vec<T>, Error> {
        if call.is_alone() {
            return Ok(vec![own]);
        }
        let mut facts = facts()?;
        facts.push(format!(
            "the model that was wrapped in collective call {}",
            self.config.wrapped_in
        ));
        let own = (
            own,
            *self.cache.compared.lock(),
            self.history.waiting_edits(),
        );
        let all = call.agree(name, (&facts, SAME_CALL), own)?;
        let least_compared = all.iter().map(|(_, compared, _)| *compared).min();
        *self.cache.compared.lock() = least_compared.unwrap_or_default();
        let (all, edits) = all.into_iter().map(|(own, _, edits)| (own, edits)).unzip();
        self.history
            .release_edits(edits, self.mesh().transport.timeout);
        Ok(all)
    }

    /// As `open`, for a call that runs `closure` on so many `batches` in this process.
    pub(crate) fn open_training(
        &self,
        (call, name): (&Call, &str),
        facts: impl FnOnce() -> Result<Vec<String>, Error>,
        (closure, batches): (Option<ClosureId>, usize),
    ) -> Result<Agreement, Error> {
        let exchange = |own| self.open((call, name), facts, own);
        Agreement::reach((&self.engine, call), (closure, batches), exchange)
    }

    /// The facts of a step at the rate `lr`.
    pub(crate) fn rates(&self, lr: &ModuleLearningRate) -> Result<Vec<String>, Error> {
        let mut facts = vec![format!("the learning rate {}", lr.base())];
        for (entry, place) in self
            .placement()?
            .layout
            .entries
            .iter()
            .zip(places(&self.module))
        {
            let own = lr.lr_from_param(entry.id, Some(&place.path));
            facts.extend(
                (own != lr.base()).then(|| format!("the learning rate {own} for `{}`", place.path)),
            );
        }
        Ok(facts)
    }

    /// Refuses to go on if a change since the last call has left the processes with different models.
    pub(crate) fn check_same(&self, call: &Call) -> Result<(), Error> {
        let compared = *self.cache.compared.lock();
        if call.is_alone() || compared == Compared::Fully {
            return Ok(());
        }
        call.agree("its model", (&self.forms()?, SAME_MODEL), ())?;
        let checksums = self
            .mesh()
            .stage(Stage::Replicate, &[], || match compared {
                Compared::BeforeItsStep => self.sampled_checksums(),
                _ => self.checksums(),
            })?;
        let places = places(&self.module);
        let fact = |(at, sum): (usize, u32)| {
            format!(
                "values in `{}` whose checksum is {sum:08x}",
                places[at].path
            )
        };
        let facts = Vec::from_iter(checksums.into_iter().map(fact));
        call.agree("its weights", (&facts, SAME_WEIGHTS), ())?;
        *self.cache.compared.lock() = Compared::Fully;
        Ok(())
    }

    /// The name, role, type and shape of each tensor, and the settings. Back ends differ in the types of ints and bools.
    fn forms(&self) -> Result<Vec<String>, Error> {
        let layout = &self.placement()?.layout;
        let tensors = visited_tensors(&self.module)
            .into_iter()
            .zip(places(&self.module));
        let forms = tensors.enumerate().map(|(at, (found, place))| {
            let kind = layout
                .entries
                .get(at)
                .map_or("ints or bools".to_owned(), |entry| {
                    let role = match entry.role {
                        Role::Trainable => "trainable",
                        Role::Statistic => "running",
                        Role::Constant | Role::Derived => "frozen",
                    };
                    format!("{role} {:?}", entry.dtype)
                });
            format!(
                "`{}` as {kind} {:?}",
                place.path,
                found.tensor.shape().as_slice()
            )
        });
        let sync = layout.synchronised.then(|| "a `SyncBatchNorm`".to_owned());
        let settings = float_settings(&self.module)
            .into_iter()
            .map(|setting| format!("the setting `{setting}`"));
        Ok(forms.chain(sync).chain(settings).collect())
    }

    /// That of each tensor, with its position.
    fn checksums(&self) -> Result<Vec<(usize, u32)>, Error> {
        let checksum = |tensor: AnyTensor| {
            let is_float = matches!(tensor, AnyTensor::Float(_));
            let data = self.mesh().transport.read_any(tensor)?;
            let data = if is_float {
                data
            } else {
                data.convert::<i64>()
            };
            Ok(crc32fast::hash(data.as_bytes()))
        };
        let all = visited_tensors(&self.module).into_iter().enumerate();
        all.map(|(at, found)| Ok((at, checksum(found.tensor)?)))
            .collect()
    }

    /// As `checksums`, of a few elements of each trainable parameter, in one read. A step changes them all.
    fn sampled_checksums(&self) -> Result<Vec<(usize, u32)>, Error> {
        let entries = &self.placement()?.layout.entries;
        let (mut sampled, mut samples) = (Vec::new(), Vec::new());
        for (at, (entry, found)) in entries
            .iter()
            .zip(visited_tensors(&self.module))
            .enumerate()
        {
            if entry.role == Role::Trainable && entry.len > 0 {
                let len = entry.len.min(SAMPLE);
                let start = (entry.len - len) / 2;
                let sample = found.tensor.without_autodiff().slice(start..start + len);
                samples.push(cast(sample.into_flat(), DType::F32));
                sampled.push((at, len));
            }
        }
        if samples.is_empty() {
            return Ok(Vec::new());
        }
        let data = self.mesh().transport.read(Tensor::cat(samples, 0))?;
        let mut bytes = data.as_bytes();
        let checksum = |(at, len): (usize, usize)| {
            let own = bytes.split_off(..len * DType::F32.size());
            (at, crc32fast::hash(own.unwrap_or_default()))
        };
        Ok(sampled.into_iter().map(checksum).collect())
    }

    /// Makes a new wrapper one with those of the other processes: it takes the main one's weights and state.
    pub(super) fn join(&mut self, call: &Call) -> Result<(), Error> {
        call.agree("`init`", (&self.config.facts(), SAME_CALL), ())?;
        call.agree("its model", (&self.forms()?, SAME_MODEL), ())?;

        let of_main = |tensor| {
            let read = || Ok(((), vec![self.mesh().transport.read_any(tensor)?]));
            let sent = call.broadcast((MAIN, "the main weights"), read);
            sent.map(|((), mut data)| data.remove(0))
        };
        let tensors = recorded(&self.module.valid());
        // The main process loads them too, in case saving and loading a parameter rounds it.
        let module = self.with_recorded(|at| of_main(tensors[at].tensor.clone()))?;
        self.replace(module);
        *self.cache.compared.lock() = Compared::Fully;
        if !self.group().is_main() && self.group().has_own_generators() {
            self.reseed(call.rank())?;
        }
        call.vote()
    }

    /// Gives each device a random stream that follows from its seed, and that no other process has.
    fn reseed(&self, rank: usize) -> Result<(), Error> {
        let placement = self.placement()?;
        for endpoint in &placement.topology.ranks {
            let drawn =
                Tensor::<1>::random([4], Default::default(), (&endpoint.device, DType::F32));
            let drawn =
                crc32fast::hash(self.mesh().transport.read_from(drawn, endpoint)?.as_bytes());
            endpoint.device.seed((rank as u64) << 32 | u64::from(drawn));
        }
        Ok(())
    }
}
