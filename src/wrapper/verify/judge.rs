//! Telling a real difference from rounding, and finding its cause.

use burn::module::Module;
use burn::tensor::{DType, Tensor};
use itertools::Itertools;

use super::answer::{Answer, Difference, Quantity, resolution};
use super::cause::RANDOMNESS;
use crate::comm::group::ProcessGroup;
use crate::compat::isolate;
use crate::error::Error;
use crate::params::{Edit, Entry, Role, edit, places, read};
use crate::util::tensor::{Flat, cast, widen};
use crate::wrapper::DataParallel;

/// The perturbations of the weights that show how far rounding can move a result. Each is a seed, which picks the sign
/// for each weight, and a size in machine epsilons. The last seed shrinks every weight. It is used only for TF32, which
/// some kernels truncate rather than round.
const NUDGES: [(f64, f64); 3] = [(2.0, 1.0), (3.0, 1.0), (0.0, 0.5)];

/// A function that runs a module on the whole batch on one device, giving the reference for the replicas' results.
type Oracle<'a, M> = &'a dyn Fn(M) -> Result<Answer, Error>;

impl<M: Module> DataParallel<M> {
    /// Compares the replicas' results `parallel`, computed in `compute_dtype`, with those of `bare`, which runs the
    /// module on one device. A difference is returned as an error with its likely cause. All processes of `group` get
    /// the same verdict.
    pub(super) fn judge(
        &self,
        group: &ProcessGroup,
        compute_dtype: Option<DType>,
        parallel: Answer,
        bare: impl Fn(M) -> Result<Answer, Error>,
        misdeclared: impl FnOnce(&Answer) -> Option<String>,
    ) -> Result<(), Error> {
        let rounded_to = compute_dtype.or(self.product_type(group)?);
        let found = self.compare(&parallel, &bare, rounded_to);
        let is_in_loss = matches!(&found, Ok(Some((first, _))) if first.quantity == Quantity::Loss);
        let is_in_loss = in_all(group, is_in_loss)?;
        let verdict = found.and_then(|found| {
            let Some((first, oracle)) = found else {
                return Ok(());
            };
            let cause = match compute_dtype {
                Some(dtype) => self.blame_rounding(&oracle, &bare, dtype)?,
                None => {
                    let layout = &self.placement()?.layout;
                    let is_split = layout.autodiff && self.engine.coupling.is_accepted;
                    let split_norm = layout.training_norm(&self.module).filter(|_| is_split);
                    let declared = is_in_loss.then(|| misdeclared(&oracle)).flatten();
                    declared.unwrap_or_else(|| first.guess_cause(split_norm))
                }
            };
            Err(first.into_error(cause))
        });
        group.call(|call| verdict.and_then(|()| call.vote()))
    }

    /// Compares the replicas' results `parallel` with those of `bare`, a run on one device. Returns the first
    /// difference that rounding does not explain, with `bare`'s results. Fails if two runs of `bare` differ from each
    /// other too.
    fn compare(
        &self,
        parallel: &Answer,
        bare: Oracle<'_, M>,
        compute_dtype: Option<DType>,
    ) -> Result<Option<(Difference, Answer)>, Error> {
        let plain = || bare(self.altered(|_| false, |_, weight| weight)?);
        let mut oracle = plain()?;
        if let Some(dtype) = compute_dtype {
            oracle.coarsen(dtype);
        }
        let Some(first) = parallel.difference(&oracle) else {
            return Ok(None);
        };
        if plain()?.difference(&oracle).is_some() {
            return Err(first.into_error(RANDOMNESS.to_owned()));
        }
        self.measure_rounding(&mut oracle, bare, compute_dtype)?;
        Ok(parallel.difference(&oracle).map(|first| (first, oracle)))
    }

    /// Returns the type to which a device in `group` may round the inputs of a matrix product, if any device may.
    ///
    /// NVIDIA's cards can multiply f32 in TF32, which keeps ten bits as `Flex32` does. burn picks a kernel for each
    /// shape by timing, so a shard may be rounded where the whole batch is not. A remote worker may also have an NVIDIA
    /// card.
    pub(super) fn product_type(&self, group: &ProcessGroup) -> Result<Option<DType>, Error> {
        let placement = self.placement()?;
        let (devices, entries) = (&placement.topology.devices, &placement.layout.entries);
        let is_exact = devices.iter().all(|on| on.kind.is_cpu())
            || entries.iter().all(|of| of.dtype != DType::F32);
        Ok((!in_all(group, is_exact)?).then_some(DType::Flex32))
    }

    /// Records in `oracle`, the single-device reference results, how far rounding alone can move them. To find out,
    /// reruns the model through `bare` with each weight moved by about one machine epsilon of its own type or of
    /// `compute_dtype`, whichever is larger.
    pub(super) fn measure_rounding(
        &self,
        oracle: &mut Answer,
        bare: Oracle<'_, M>,
        compute_dtype: Option<DType>,
    ) -> Result<(), Error> {
        let exempt = match compute_dtype {
            Some(_) => self.frozen_vectors()?,
            None => Vec::new(),
        };
        let count = NUDGES.len() - usize::from(compute_dtype != Some(DType::Flex32));
        for &(seed, part) in &NUDGES[..count] {
            let nudge = |at: usize, weight: Flat| {
                let (dtype, weight) = (weight.dtype(), widen(weight));
                let places = Tensor::arange(0..weight.dims()[0] as i64, &weight.device()).float();
                let signs = ((places + at as f64 + 0.5) * seed - 1.0).sin().sign();
                let signs = cast(signs, weight.dtype());
                let step = resolution(dtype).max(compute_dtype.map_or(0.0, resolution));
                cast(weight * (signs * (step * part) + 1.0), dtype)
            };
            oracle.allow_for(&bare(self.altered(|at| !exempt.contains(&at), nudge)?)?);
        }
        Ok(())
    }

    /// Returns the indices, among the module's tensors, of the frozen parameters that are vectors. These may be
    /// constants rather than weights, such as a table of frequencies.
    fn frozen_vectors(&self) -> Result<Vec<usize>, Error> {
        let entries = &self.placement()?.layout.entries;
        let found = entries
            .iter()
            .zip(places(&self.module))
            .positions(|(entry, place)| {
                entry.role == Role::Constant && place.shape.as_slice().contains(&entry.len)
            });
        Ok(found.collect())
    }

    /// Explains to the user why computing in `dtype` gives a wrong result. Bisects for a frozen parameter whose
    /// rounding alone makes `bare`, a run on one device, differ from the reference results `oracle`.
    fn blame_rounding(
        &self,
        oracle: &Answer,
        bare: Oracle<'_, M>,
        dtype: DType,
    ) -> Result<String, Error> {
        let round = |_, weight: Flat| cast(cast(weight.clone(), dtype), weight.dtype());
        let spoils = |entries: &[usize]| -> Result<bool, Error> {
            let rounded = self.altered(|at| entries.contains(&at), round)?;
            Ok(!entries.is_empty() && bare(rounded)?.difference(oracle).is_some())
        };
        let all = self.frozen_vectors()?;
        let mut suspects = &all[..];
        while suspects.len() > 1 {
            let (first, second) = suspects.split_at(suspects.len() / 2);
            suspects = if spoils(first)? { first } else { second };
        }
        Ok(match spoils(suspects)? {
            true => format!(
                "the cause is the frozen parameter `{}`, which is rounded to {dtype:?} as every `Param` is; \
                 keep such a constant in a plain `Tensor` field, compute with it in f32, and `autocast` the result",
                places(&self.module)[suspects[0]].path
            ),
            false => format!(
                "the cause is rounding in {dtype:?}, since f32 gives the right answer; keep that part in f32 with \
                 `cast(DType::F32)`, and pass only what meets a weight through `autocast`"
            ),
        })
    }

    /// Returns a copy of the module with its own autodiff leaves and running statistics, in which `change` is applied
    /// to each weight whose index among the module's tensors is `chosen`.
    fn altered(
        &self,
        chosen: impl Fn(usize) -> bool,
        change: impl Fn(usize, Flat) -> Flat,
    ) -> Result<M, Error> {
        let (placement, net) = (self.placement()?, isolate(&self.module));
        let entries = &placement.layout.entries;
        let is_weight =
            |it: &Entry| it.role != Role::Statistic && it.dtype.is_float() && it.len > 0;
        let mut weights = read(&net, |at| chosen(at) && is_weight(&entries[at]));
        Ok(edit(net, |at| match weights[at].take() {
            Some(weight) => Edit::Update(change(at, weight)),
            None if entries[at].role == Role::Trainable => Edit::Leaf,
            None => Edit::Keep,
        }))
    }
}

/// Returns whether `is_so` is true in every process of `group`. This is a collective call.
pub(super) fn in_all(group: &ProcessGroup, is_so: bool) -> Result<bool, Error> {
    group.call(|call| call.all("the verdict", is_so))
}
