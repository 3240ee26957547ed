//! Keeping the statistics of burn's `BatchNorm` in f32 while it computes in a half type.
//!
//! The layer takes its statistics only in the type of its input, and a moving average stalls in a half type. So each
//! piece starts the statistics from zero, and they end up holding only what the piece has added. The decay of the old
//! values is applied here, in f32, once for each time that the layer has run.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use burn::module::{Module, Param, Reparameterization, Reparameterizer};
use burn::tensor::{DType, Tensor};

use crate::engine::weights::Placement;
use crate::params::{Layer, Values, read_state, replace_tensors};
use crate::util::tensor::{Flat, cast};

/// A reparameterization that leaves its parameter unchanged. Attached to a `BatchNorm`'s `beta`, it counts how often
/// that layer runs.
#[derive(Module, Debug, Default)]
pub(super) struct Counter {
    #[module(skip)]
    runs: Arc<AtomicI32>,
}

impl Reparameterization for Counter {
    const NAME: &str = "counter";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        self.runs.fetch_add(1, Relaxed);
        base
    }
}

pub(super) struct HalfNorms<'a> {
    placement: &'a Placement,
    /// The module's running state at the start of the call.
    before: &'a Values,
    /// The index, among the module's float tensors, just after the parameter that `reparameterize` visited last.
    entry: usize,
    /// Counts the forward passes of each `BatchNorm` that trains. The keys are the indices of its running mean and
    /// variance among the module's float tensors.
    counters: HashMap<usize, Counter>,
}

impl<'a> HalfNorms<'a> {
    /// Prepares `module`, which must not share its running state, to run in `dtype`: a training `BatchNorm` gets a run
    /// counter and statistics of zero, and a frozen one gets its statistics cast.
    pub(super) fn enter<M: Module>(
        module: M,
        dtype: DType,
        placement: &'a Placement,
        before: &'a Values,
    ) -> (M, Self) {
        let entries = &placement.layout.entries;
        let mut norms = Self {
            placement,
            before,
            entry: 0,
            counters: HashMap::new(),
        };
        let module = module.apply_reparameterization(&mut norms);
        let start = |at: usize| {
            let old = before.get(at)?.clone()?;
            match entries[at].layer {
                // The zero has one element, so that a layer which only reads its statistics fails instead of
                // normalising by zeros.
                Layer::TrainingNorm => Some(Flat::zeros([1], (&old.device(), dtype)).into()),
                Layer::FrozenNorm => Some(cast(old, dtype).into()),
                Layer::SyncNorm | Layer::Other => None,
            }
        };
        (replace_tensors(module, entries.len(), start), norms)
    }

    /// Returns `module`, after a forward pass in half precision, with its `BatchNorm` statistics back in their own
    /// type. Each is the old value, decayed once per run of the layer, plus what those runs have added.
    pub(super) fn leave<M: Module>(self, module: M) -> M {
        let Placement { layout, plain, .. } = self.placement;
        let mut added = HashMap::<_, _>::from_iter(read_state(&module, layout));
        replace_tensors(module, layout.entries.len(), |at| {
            let is_cast = layout.entries.get(at)?.layer.is_plain_norm();
            let old = self.before[at].clone().filter(|_| is_cast)?;
            match self.counters.get(&at).map_or(0, |it| it.runs.load(Relaxed)) {
                0 => Some(old.into()),
                runs => {
                    let added = cast(added.remove(&at)?.into_flat(), old.dtype());
                    let left = (1.0 - plain.momentum(layout.entries[at].id)).powi(runs);
                    Some((old * left + added).into())
                }
            }
        })
    }
}

impl Reparameterizer for &mut HalfNorms<'_> {
    type Reparam = Counter;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Counter>) {
        self.entry += 1;
        // Among a `BatchNorm`'s tensors, the running mean and variance are the two that follow `beta`.
        let (both, entries) = ([self.entry, self.entry + 1], &self.placement.layout.entries);
        let layer = |at: usize| Some(entries.get(at)?.layer);
        if both.map(layer) != [Some(Layer::TrainingNorm); 2] {
            return (param, None);
        }
        let counter = Counter::default();
        self.counters.extend(both.map(|at| (at, counter.clone())));
        (param, Some(counter))
    }
}
