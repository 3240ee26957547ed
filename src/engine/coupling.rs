//! Calls whose rows are *coupled* through the model, so that no split can give one device's answer.
//!
//! A plain `BatchNorm` in training is known to couple rows before the call. User-defined running state may not: a
//! closure may only read it, or update it from an `all_reduce`. So the call is split and the state is watched. If a
//! coupling shows, the call fails without changing anything and runs again on the whole batch, as all later calls of
//! that closure do.

use std::collections::{BTreeMap, HashMap, HashSet};

use burn::module::Module;
use burn::tensor::{DType, Tensor};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::loss::ClosureId;
use super::replica::Replica;
use crate::compat::cat;
use crate::engine::batch::Measure;
use crate::engine::weights::Placement;
use crate::error::Error;
use crate::params::{Layer, Layout, places, read_state};
use crate::util::tensor::{Flat, cast};

/// The reason why a call's rows depend on each other, so that its batch cannot be split.
#[derive(Clone)]
pub(super) enum Coupled {
    /// A plain `BatchNorm` trains. The string describes the layer, for messages.
    Norm(String),
    /// The closure updates running state from its own rows. The string is the path of that state in the module.
    State(String),
}

impl Coupled {
    fn explain(&self, outcome: &str) -> String {
        let (cause, cure) = match self {
            Self::Norm(layer) => (
                format!("{layer} normalises by the whole batch"),
                "make it a `SyncBatchNorm`",
            ),
            Self::State(path) => (
                format!("the call changes the running state `{path}` by its own rows"),
                "compute its update from `all_reduce`",
            ),
        };
        format!(
            "{cause}, so {outcome}; {cure}, or set `with_shard_statistics(true)` to have each shard go by \
             its own rows and to average their running state"
        )
    }

    pub(super) fn warning(&self) -> String {
        self.explain("each batch runs whole on one replica, and no faster than on one device")
    }

    /// Returns the error for a batch that has to be split, although its rows depend on each other.
    pub(super) fn refusal(&self) -> Error {
        Error::config(
            self.explain("the batch cannot be split, as a group, micro-batches and a `Kept` do"),
        )
    }
}

pub(crate) struct Coupling {
    /// Whether the user has set `with_shard_statistics(true)`, which lets each shard use its own statistics.
    pub(crate) is_accepted: bool,
    /// What is known to make a batch's rows depend on each other, if anything, keyed by the user's closure and by
    /// whether the module is on an autodiff device.
    known: Mutex<HashMap<(ClosureId, bool), Option<Coupled>>>,
    /// The closures whose `BatchNorm`s have seen several values per channel in a single row, as with images.
    takes_single_rows: Mutex<HashSet<ClosureId>>,
}

/// The changes that one shard or micro-batch has made to user-defined running state.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct StateChanges {
    /// Two checksums of the change to each changed tensor, keyed by its index among the module's float tensors.
    entries: BTreeMap<usize, [f64; 2]>,
    has_all_reduced: bool,
}

/// Describes the first plain `BatchNorm` of `module` that may train, for use in a message.
fn training_norm<M: Module>(module: &M, placement: &Placement) -> Option<String> {
    let Placement { layout, plain, .. } = placement;
    let hidden = || "a BatchNorm in a skipped field".to_owned();
    (layout.training_norm(module)).or(plain.has_hidden_norm.then(hidden))
}

impl Coupling {
    pub(crate) fn new(is_accepted: bool) -> Self {
        Self {
            is_accepted,
            known: Mutex::default(),
            takes_single_rows: Mutex::default(),
        }
    }

    /// Whether shards of one row must still be checked for `closure`, since a plain `BatchNorm` could turn them into
    /// zeros.
    pub(super) fn doubts_single_rows(&self, closure: ClosureId) -> bool {
        self.is_accepted && !self.takes_single_rows.lock().contains(&closure)
    }

    pub(super) fn trust_single_rows(&self, closure: ClosureId) {
        self.takes_single_rows.lock().insert(closure);
    }

    /// Fails if the module trains a plain `BatchNorm`, whose statistics need the whole batch, unless the user has
    /// accepted per-shard statistics.
    pub(crate) fn refuse_norm<M: Module>(
        &self,
        module: &M,
        placement: &Placement,
    ) -> Result<(), Error> {
        let layer = training_norm(module, placement).filter(|_| !self.is_accepted);
        layer.map_or(Ok(()), |layer| Err(Coupled::Norm(layer).refusal()))
    }

    /// Returns what makes the rows of `batch` depend on each other, such as a training `BatchNorm`, as far as that is
    /// known before `closure` runs. Such a batch cannot be split.
    pub(super) fn find<M: Module>(
        &self,
        closure: ClosureId,
        module: &M,
        placement: &Placement,
        batch: &Measure,
    ) -> Option<Coupled> {
        let layout = &placement.layout;
        if self.is_accepted {
            return None;
        }
        if (layout.autodiff || batch.autodiff)
            && let Some(layer) = training_norm(module, placement).or(batch.shared_norm.clone())
        {
            return Some(Coupled::Norm(layer));
        }
        self.of(closure, layout).flatten()
    }

    fn of(&self, closure: ClosureId, layout: &Layout) -> Option<Option<Coupled>> {
        let key = Some((closure, layout.autodiff)).filter(|_| layout.has_own_state())?;
        self.known.lock().get(&key).cloned()
    }

    /// Whether an earlier call has shown how `closure` changes the module's running state.
    pub(crate) fn has_watched(&self, closure: ClosureId, layout: &Layout) -> bool {
        self.of(closure, layout).is_some()
    }

    /// Runs `call`, and runs it once more if it failed on discovering that the batch's rows depend on each other. The
    /// second run does not split the batch.
    pub(crate) fn retry<T>(
        &self,
        closure: ClosureId,
        layout: &Layout,
        mut call: impl FnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let is_coupled = || self.of(closure, layout).flatten().is_some();
        let was_coupled = is_coupled();
        match call() {
            Err(_) if !was_coupled && is_coupled() => call(),
            outcome => outcome,
        }
    }

    /// Checks whether any shard or micro-batch (`pieces`) has updated running state from its own rows, which means that
    /// the batch cannot be split. Returns that finding, and remembers it for `closure`.
    pub(super) fn observe<M: Module>(
        &self,
        closure: ClosureId,
        module: &M,
        layout: &Layout,
        pieces: &[StateChanges],
    ) -> Result<Option<Coupled>, Error> {
        let path = |entry: usize| places(module).swap_remove(entry).path;
        let id = |entry: usize| layout.entries[entry].id;
        for &entry in pieces.iter().flat_map(|piece| piece.entries.keys()) {
            let is_twin = |&other: &usize| other != entry && id(other) == id(entry);
            if let Some(twin) = (0..layout.entries.len()).find(is_twin) {
                return Err(Error::config(format!(
                    "`{}` and `{}` are clones of one running state, and a replica cannot change both at \
                     once; keep it in one field and use that field in both places",
                    path(twin.min(entry)),
                    path(twin.max(entry))
                )));
            }
        }
        if self.is_accepted {
            return Ok(None);
        }
        let coupled = pieces.iter().find_map(|piece| piece.own_change(pieces));
        let coupled = coupled.map(|entry| Coupled::State(path(entry)));
        let mut known = self.known.lock();
        let known = known.entry((closure, layout.autodiff)).or_default();
        *known = known.take().or(coupled.clone());
        Ok(coupled)
    }
}

impl StateChanges {
    /// Measures how `replica` has changed the user-defined running state of `module`.
    pub(super) fn of<M: Module>(module: &M, replica: &Replica<'_>) -> Result<Self, Error> {
        let layout = &replica.call.placement.layout;
        let (mut indices, mut sums) = (Vec::new(), Vec::new());
        for (at, after) in read_state(module, layout) {
            if layout.entries[at].layer == Layer::Other && after.len() > 0 {
                let before = replica.statistics()[at].clone();
                indices.push(at);
                sums.extend(checksums(before, after.into_flat()));
            }
        }
        let sums = (!sums.is_empty()).then(|| replica.read(cat(sums)));
        let sums = sums.transpose()?.unwrap_or_default();
        let each = indices.into_iter().zip(sums.as_chunks().0.iter().copied());
        Ok(Self {
            entries: each.filter(|(_, [size, _])| *size != 0.0).collect(),
            has_all_reduced: replica.member.notes.lock().has_all_reduced,
        })
    }

    /// Returns the index of the first running-state tensor that this micro-batch has updated from its own rows. A
    /// change that all micro-batches (`pieces`) have made alike after an `all_reduce` is ignored.
    fn own_change(&self, pieces: &[Self]) -> Option<usize> {
        let is_own = |(entry, change): &(&usize, &[f64; 2])| {
            !self.has_all_reduced || !pieces.iter().all(|other| other.has(entry, change))
        };
        self.entries.iter().find(is_own).map(|(entry, _)| *entry)
    }

    /// Whether this micro-batch has made the same `change`, up to rounding, to the running-state tensor at index
    /// `entry`.
    fn has(&self, entry: &usize, change: &[f64; 2]) -> bool {
        let is_near = |(a, b): (&f64, &f64)| {
            (a - b).abs() <= 1e-3 * change[0] || !(a.is_finite() || b.is_finite())
        };
        (self.entries.get(entry)).is_some_and(|own| own.iter().zip(change).all(is_near))
    }
}

/// Returns two checksums of the change from `before` to `after`: the sum of its absolute values, and a sum weighted by
/// position.
fn checksums(before: Option<Flat>, after: Flat) -> [Flat; 2] {
    // A plain subtraction is not enough, since a state may begin at infinity or change its size.
    let is_alike = |old: &Flat| (old.dims(), old.dtype()) == (after.dims(), after.dtype());
    let change = match before.filter(is_alike) {
        Some(old) => (after.clone() - old.clone().mask_fill(old.clone().is_inf(), 0.0))
            .mask_fill(after.equal(old), 0.0),
        None => after.abs() + 1.0,
    };
    let change = cast(change, DType::F32);
    let positions = Tensor::arange(1..change.dims()[0] as i64 + 1, &change.device());
    let weights = cast(positions.float(), DType::F32).sin();
    [change.clone().abs().sum(), (change * weights).sum()]
}
