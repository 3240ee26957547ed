//! Checking that all processes of a group still have one model.

use burn::module::Module;
use burn::tensor::{DType, Tensor, TensorData};
use itertools::izip;

use super::DataParallel;
use crate::comm::group::{Call, MAIN};
use crate::compat::float_settings;
use crate::device::report::Stage;
use crate::engine::weights::Compared;
use crate::error::Error;
use crate::params::{Entry, Place, Role, places, visited_tensors};
use crate::util::tensor::{AnyTensor, cast};

/// How many elements of each parameter the processes compare, to see that their weights still agree after each has run
/// its own optimizer step.
const SAMPLE: usize = 32;

/// How far rounding in one step on a GPU may move a tensor from the main process's copy, as a fraction of its norm.
const ROUNDING: f64 = 1e-3;

const SAME_MODEL: &str = "build the same model in all processes, and make each later change in all; a \
    number that is meant to differ belongs in the batch";
const SAME_WEIGHTS: &str = "make each change in all processes, with the same optimizer and learning \
    rate, or `load` a checkpoint; unlike devices round a plain optimizer's step differently, so there \
    use a `Trainer` or a `ShardedOptimizer`";

impl<M: Module> DataParallel<M> {
    /// Fails if the processes' models differ in structure or weights. Compares them only if they may have changed since
    /// the last comparison.
    pub(crate) fn check_same(&self, call: &Call) -> Result<(), Error> {
        let compared = *self.cache.compared.lock();
        if call.is_alone() || compared == Compared::Fully {
            return Ok(());
        }
        self.check_forms(call)?;
        let sum_up = || match compared {
            Compared::BeforeItsStep => self.sampled_checksums(),
            _ => self.checksums(),
        };
        let checksums = self.mesh().stage(Stage::Replicate, &[], sum_up)?;
        let has_gpu = !self.placement()?.topology.home().kind.is_cpu();
        let bytes = checksums.iter().flat_map(|(_, sum)| sum.to_le_bytes());
        let digest = crc32fast::hash(&Vec::from_iter(bytes));
        let all = call.all_gather("its checksums", (digest, has_gpu))?;
        let are_equal = all.iter().all(|(other, _)| *other == digest);
        let may_round = all.iter().any(|(_, has_gpu)| *has_gpu);
        let positions = checksums.iter().map(|(at, _)| *at);
        if !(are_equal || (may_round && self.follow_main(call, positions)?)) {
            let places = places(&self.module);
            let fact = |(at, sum): (usize, u32)| {
                let path = &places[at].path;
                format!("values in `{path}` whose checksum is {sum:08x}")
            };
            let facts = Vec::from_iter(checksums.into_iter().map(fact));
            call.agree("its weights", &facts, SAME_WEIGHTS, ())?;
        }
        *self.cache.compared.lock() = Compared::Fully;
        Ok(())
    }

    /// Returns whether, in every process, the tensors at `positions` differ from the main process's by rounding alone.
    /// If so, the next optimizer step starts from the main process's weights, so that the differences cannot add up.
    ///
    /// A sum on a GPU has no fixed order, so an optimizer that takes a norm can differ in its last bits even between
    /// identical cards.
    fn follow_main(
        &self,
        call: &Call,
        positions: impl Iterator<Item = usize>,
    ) -> Result<bool, Error> {
        let (placement, transport) = (self.placement()?, &self.mesh().transport);
        let (entries, tensors) = (&placement.layout.entries, visited_tensors(&self.module));
        let (mut main_weights, mut is_rounding) = (vec![None; entries.len()], true);
        for at in positions {
            let own = transport.read(tensors[at].tensor.clone())?;
            let send = || Ok(((), vec![own.clone()]));
            let main = call.broadcast(MAIN, "the main weights", send)?.1.remove(0);
            is_rounding &= is_rounding_of(&own, &main);
            let trains = entries.get(at).is_some_and(|it| it.role == Role::Trainable);
            if trains && main != own {
                let home = placement.topology.home();
                let upload = || Ok(transport.drivers.devices.upload(main, home).into_flat());
                main_weights[at] = Some(transport.compute(home, upload)?);
                transport.publish([home])?;
            }
        }
        let all_round = call.all("its rounding", is_rounding)?;
        *self.cache.main_weights.lock() = all_round.then_some(main_weights);
        Ok(all_round)
    }

    /// Fails unless the modules of all processes agree in their settings and in each tensor's name, role, type and
    /// shape. The types of int and bool tensors are left out, since they differ between back ends.
    pub(super) fn check_forms(&self, call: &Call) -> Result<(), Error> {
        let layout = &self.placement()?.layout;
        let mut facts = Vec::new();
        for (at, Place { path, shape, .. }) in places(&self.module).iter().enumerate() {
            let kind = match layout.entries.get(at).map(|it: &Entry| (it.role, it.dtype)) {
                Some((Role::Trainable, dtype)) => format!("trainable {dtype:?}"),
                Some((Role::Statistic, dtype)) => format!("running {dtype:?}"),
                Some((Role::Constant | Role::Derived, dtype)) => format!("frozen {dtype:?}"),
                None => "ints or bools".to_owned(),
            };
            facts.push(format!("`{path}` as {kind} {:?}", shape.as_slice()));
        }
        facts.extend(layout.synchronised.then(|| "a `SyncBatchNorm`".to_owned()));
        for setting in float_settings(&self.module) {
            facts.push(format!("the setting `{setting}`"));
        }
        call.agree("its model", &facts, SAME_MODEL, ()).map(drop)
    }

    /// Returns a checksum of each tensor of the module, with the tensor's index in visiting order.
    fn checksums(&self) -> Result<Vec<(usize, u32)>, Error> {
        let mut checksums = Vec::new();
        for (at, found) in visited_tensors(&self.module).into_iter().enumerate() {
            let is_float = matches!(found.tensor, AnyTensor::Float(_));
            let mut data = self.mesh().transport.read(found.tensor)?;
            if !is_float {
                data = data.convert::<i64>();
            }
            checksums.push((at, crc32fast::hash(data.as_bytes())));
        }
        Ok(checksums)
    }

    /// Returns each trainable parameter's index among the module's tensors and a checksum of a few of its elements, in
    /// one read from the device. A sample is enough after an optimizer step, which changes every element.
    fn sampled_checksums(&self) -> Result<Vec<(usize, u32)>, Error> {
        let entries = &self.placement()?.layout.entries;
        let (mut sampled, mut samples) = (Vec::new(), Vec::new());
        for (at, entry, found) in izip!(0.., entries, visited_tensors(&self.module)) {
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
}

/// Whether this process's tensor `own` is within the relative distance [`ROUNDING`] of rank 0's, `main`. Ints and bools
/// have to be equal.
fn is_rounding_of(own: &TensorData, main: &TensorData) -> bool {
    let pairs = || own.iter::<f64>().zip(main.iter::<f64>());
    let differing = pairs().filter(|(own, main)| own.to_bits() != main.to_bits());
    let gap: f64 = differing.map(|(own, main)| (own - main).powi(2)).sum();
    let size: f64 = pairs().map(|(_, main)| main * main).sum();
    gap == 0.0 || (own.dtype().is_float() && gap.sqrt() <= ROUNDING * size.sqrt())
}
