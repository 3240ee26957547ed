//! The exponential moving average of the weights and the running state.
//!
//! The stored average is one update behind: a step folds in the weights that it began with, and reading the average
//! folds in the current weights. So a step never waits for its new weights, and need not know which of them had a
//! gradient. The average catches up before the user changes the weights between two steps.
//!
//! The average of each part is stored on the part's owner, which holds its full-precision value anyway. All other
//! averages are on the home device. A tensor that has never trained has no stored average, since it equals its average.
//! For a sharded weight, each process averages its own slice as if that were the whole tensor.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use burn::module::Module;

use crate::comm::collective::Share;
use crate::compat::cat;
use crate::device::Endpoint;
use crate::device::report::Stage;
use crate::device::transport::Transport;
use crate::engine::runtime::Mesh;
use crate::engine::weights::Placement;
use crate::error::Error;
use crate::params::{Entry, Key, Role, Values, places, read};
use crate::train::optim::ShardedUpdate;
use crate::train::sharded_weights::ShardedWeights;
use crate::util::tensor::{AnyTensor, Flat, cast, widen};

/// The exponential moving average of a model's tensors. The default value is switched off, and stores nothing.
#[derive(Clone, Default)]
pub(crate) struct Average {
    decay: Option<f64>,
    /// Whether the whole average is kept on the home device. In a group it is, so that one process can read it alone.
    stays_home: bool,
    /// Whether the average already includes the module's current weights, so that they must not be folded in again.
    pub(crate) is_current: bool,
    /// The stored average of each tensor, as pieces in the order of the elements.
    pieces: HashMap<Key, Vec<AveragePiece>>,
}

/// The current tensors of a model, whole or sharded, and the devices that hold them.
pub(crate) struct Weights<'a, M> {
    pub(super) module: &'a M,
    pub(super) sharded: Option<&'a ShardedWeights>,
    pub(super) placement: Arc<Placement>,
    pub(super) mesh: &'a Mesh,
}

#[derive(Clone)]
struct AveragePiece {
    range: Range<usize>,
    on: Endpoint,
    value: Flat,
}

impl Average {
    pub(crate) fn new(decay: Option<f64>, stays_home: bool) -> Self {
        Self {
            decay,
            stays_home,
            is_current: false,
            pieces: HashMap::new(),
        }
    }

    pub(crate) fn emptied(&self) -> Self {
        Self::new(self.decay, self.stays_home)
    }

    pub(crate) fn is_on(&self) -> bool {
        self.decay.is_some()
    }

    /// Whether an average of `len` elements is stored for the tensor `key`. A resized tensor has none, and starts anew.
    pub(crate) fn has(&self, key: &Key, len: usize) -> bool {
        let last = self.pieces.get(key).and_then(|pieces| pieces.last());
        last.is_some_and(|piece| piece.range.end == len)
    }

    /// Returns the average to store once `update` is committed, with the weights from before that update folded in.
    /// `values` holds those weights for the owners' parts.
    pub(super) fn next<M: Module>(
        &self,
        weights: &Weights<'_, M>,
        update: &ShardedUpdate<'_>,
        values: &[Share<Flat>],
    ) -> Result<Self, Error> {
        let mut next = self.emptied();
        if !self.is_on() {
            return Ok(next);
        }
        let ShardedUpdate {
            mesh, placement, ..
        } = *update;
        let (entries, devices) = (&placement.layout.entries, &placement.topology.devices);
        let (keys, transport) = (weights.keys(), &*mesh.transport);
        let mut shares = Vec::from_iter(values.iter().filter(|_| !self.stays_home));
        shares.sort_by_key(|share| share.part.range.start);
        let fold = |own: &Endpoint, Share { part, value }: &Share<Flat>| {
            let (key, len) = (&keys[part.entry], entries[part.entry].len);
            self.fold(key, len, &part.range, value.clone(), own, transport)
        };
        let by_owner = shares
            .iter()
            .map(|&share| (update.owner_of(&share.part), share));
        let folded = mesh.stage(Stage::Update, devices, || {
            mesh.on_owners(by_owner, |owner, shares| {
                // `compute` checks for a failure now. No later work reads the averages, so it would otherwise show only
                // at the next `save`.
                let own = &devices[owner.device];
                let fold_all = || shares.into_iter().map(|share| fold(own, share)).collect();
                transport.compute(own, fold_all)
            })
        })?;
        for (Share { part, .. }, value) in shares.iter().zip(folded) {
            let range = part.range.clone();
            let on = devices[update.owner_of(part).device].clone();
            let pieces = next.pieces.entry(keys[part.entry].clone()).or_default();
            pieces.push(AveragePiece { range, on, value });
        }

        let owned = HashSet::<_>::from_iter(shares.iter().map(|share| share.part.entry));
        let changes = |entry: &Entry| matches!(entry.role, Role::Trainable | Role::Statistic);
        let is_left = |at, is_kept| !owned.contains(&at) && (is_kept || changes(&entries[at]));
        let at_home = self.fold_at_home(weights, is_left)?;
        next.set_all(keys, at_home, placement.topology.home());
        Ok(next)
    }

    /// Returns the average with the current `weights` folded in. It is called before the user changes the weights.
    pub(super) fn caught_up<M: Module>(&self, weights: &Weights<'_, M>) -> Result<Self, Error> {
        let mut next = self.clone();
        if !self.is_current && !self.pieces.is_empty() {
            let values = self.fold_at_home(weights, |_, is_kept| is_kept)?;
            next.set_all(weights.keys(), values, weights.placement.topology.home());
            next.is_current = true;
        }
        Ok(next)
    }

    /// Returns the up-to-date average of each tensor that has one, in that tensor's type and in the order of the
    /// layout.
    pub(crate) fn values<M: Module>(&self, weights: &Weights<'_, M>) -> Result<Values, Error> {
        let values = self.fold_at_home(weights, |_, is_kept| is_kept)?;
        let values = values.into_iter().zip(&weights.placement.layout.entries);
        Ok(Vec::from_iter(
            values.map(|(value, entry)| Some(cast(value?, entry.dtype))),
        ))
    }

    /// Returns the average of the `wanted` tensors with `weights` folded in, on the home device. `wanted` receives each
    /// tensor's index in the layout, and whether an average is already stored for it.
    fn fold_at_home<M: Module>(
        &self,
        weights: &Weights<'_, M>,
        wanted: impl Fn(usize, bool) -> bool,
    ) -> Result<Values, Error> {
        let Weights {
            placement,
            mesh,
            sharded,
            ..
        } = weights;
        let (home, transport) = (placement.topology.home(), &mesh.transport);
        let (keys, entries) = (weights.keys(), &placement.layout.entries);
        let len = |at: usize| {
            sharded
                .and_then(|it| it.slice_len(at))
                .unwrap_or(entries[at].len)
        };
        let wanted = |at| wanted(at, self.has(&keys[at], len(at)));
        let fold = |(at, value): (usize, Option<Flat>)| {
            let fold = |weights: Flat| {
                // The length comes from the tensor, because running state can change its size without a new layout.
                let [len] = weights.dims();
                let new = self.fold(&keys[at], len, &(0..len), weights.clone(), home, transport)?;
                Ok(match entries[at].role {
                    // Where the average is not finite, it restarts from the current value. A running minimum, for
                    // example, begins at infinity.
                    Role::Statistic if !self.is_current && len > 0 => {
                        widen(weights).mask_where(new.clone().is_finite(), new)
                    }
                    _ => new,
                })
            };
            let slice = |stand_in| sharded.and_then(|it| it.own_slice(at)).unwrap_or(stand_in);
            value.map(slice).map(fold).transpose()
        };
        mesh.compute(Stage::Update, &placement.topology.devices, || {
            read(&weights.module.valid(), false, wanted)
                .into_iter()
                .enumerate()
                .map(fold)
                .collect()
        })
    }

    /// Returns the average of the elements `range` of the tensor `key`, with their current `weights` folded in. `len`
    /// is the length of the whole tensor. The weights and the result are on the device `on`.
    fn fold(
        &self,
        key: &Key,
        len: usize,
        range: &Range<usize>,
        weights: Flat,
        on: &Endpoint,
        transport: &Transport,
    ) -> Result<Flat, Error> {
        let value = widen(weights);
        let Some(decay) = self
            .decay
            .filter(|_| self.has(key, len) && !range.is_empty())
        else {
            return Ok(value);
        };
        let (pieces, mut old) = (&self.pieces[key], Vec::new());
        let first = pieces.partition_point(|piece| piece.range.end <= range.start);
        let last = pieces.partition_point(|piece| piece.range.start < range.end);
        for piece in &pieces[first..last] {
            let start = range.start.max(piece.range.start) - piece.range.start;
            let end = range.end.min(piece.range.end) - piece.range.start;
            let common = AnyTensor::from(piece.value.clone()).slice(start..end);
            old.push(transport.send_from(common.into_flat(), &piece.on, on, None)?);
        }
        let old = cast(cat(old), value.dtype());
        Ok(match self.is_current {
            true => old,
            false => old.clone() + (value - old) * (1.0 - decay),
        })
    }

    /// The stored pieces of the average of the tensor `key`, in the order of the elements. Panics if there are none.
    pub(crate) fn pieces(&self, key: &Key) -> impl Iterator<Item = Flat> {
        self.pieces[key].iter().map(|piece| piece.value.clone())
    }

    /// Stores each of `values` that is `Some`, on the device `home`, as the whole average of the tensor with its key.
    fn set_all(&mut self, keys: Vec<Key>, values: Values, home: &Endpoint) {
        for (key, value) in keys.into_iter().zip(values) {
            if let Some(value) = value {
                self.set(key, value, home);
            }
        }
    }

    /// Stores `value`, which is on the device `home`, as the whole average of the tensor `key`.
    pub(crate) fn set(&mut self, key: Key, value: Flat, home: &Endpoint) {
        let (range, on) = (0..value.dims()[0], home.clone());
        let piece = AveragePiece { range, on, value };
        self.pieces.insert(key, vec![piece]);
    }
}

impl<M: Module> Weights<'_, M> {
    /// The path and the id of each tensor, in the order of the module's layout.
    fn keys(&self) -> Vec<Key> {
        let entries = places(self.module)
            .into_iter()
            .zip(&self.placement.layout.entries);
        Vec::from_iter(entries.map(|(place, entry)| (place.path, entry.id)))
    }
}
