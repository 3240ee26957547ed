//! The exponential moving average of the weights and the running state.
//!
//! It is kept one update behind: a step folds in the weights that it began with, and whoever asks for the average
//! folds in the present ones. So it never waits for new weights, and does not care which had a gradient. Before the user
//! changes the weights between two steps, it catches up.
//!
//! Each part's average is with its owner, who has its master anyway. All else is at home. A tensor that has never
//! trained has none, and is its own. Of a sharded weight, each process averages its own span as if that were the tensor.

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

/// By default there is none.
#[derive(Clone, Default)]
pub(crate) struct Average {
    decay: Option<f64>,
    /// Whether all of it is at home, as it is in a group, so that each process can ask for it alone.
    stays_home: bool,
    /// Whether it has caught up, so that the module's present weights are not to be folded in.
    pub(crate) is_current: bool,
    /// The pieces of each tensor, in the order of the elements.
    pieces: HashMap<Key, Vec<Piece>>,
}

/// The tensors of a model.
pub(crate) struct Weights<'a, M> {
    pub(super) module: &'a M,
    pub(super) sharded: Option<&'a ShardedWeights>,
    pub(super) placement: Arc<Placement>,
    pub(super) mesh: &'a Mesh,
}

#[derive(Clone)]
struct Piece {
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

    /// Whether it has one for this tensor. One that has been resized begins again.
    pub(crate) fn has(&self, key: &Key, len: usize) -> bool {
        let last = self.pieces.get(key).and_then(|pieces| pieces.last());
        last.is_some_and(|piece| piece.range.end == len)
    }

    /// What the average is after an update of `weights`. `values` are those of the owners' parts before that update.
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
                // Nothing else reads these, so a failure would show only at the next `save`.
                let own = &devices[owner.device];
                let fold_all = || shares.into_iter().map(|share| fold(own, share)).collect();
                transport.compute(own, fold_all)
            })
        })?;
        for (Share { part, .. }, value) in shares.iter().zip(folded) {
            let range = part.range.clone();
            let on = devices[update.owner_of(part).device].clone();
            let pieces = next.pieces.entry(keys[part.entry].clone()).or_default();
            pieces.push(Piece { range, on, value });
        }

        let owned = HashSet::<_>::from_iter(shares.iter().map(|share| share.part.entry));
        let changes = |entry: &Entry| matches!(entry.role, Role::Trainable | Role::Statistic);
        let is_left = |at, is_kept| !owned.contains(&at) && (is_kept || changes(&entries[at]));
        let at_home = self.fold_at_home(weights, is_left)?;
        next.set_all(keys, at_home, placement.topology.home());
        Ok(next)
    }

    /// The average with `weights` folded in, which the latest update has left and the user is about to change.
    pub(super) fn caught_up<M: Module>(&self, weights: &Weights<'_, M>) -> Result<Self, Error> {
        let mut next = self.clone();
        if !self.is_current && !self.pieces.is_empty() {
            let values = self.fold_at_home(weights, |_, is_kept| is_kept)?;
            next.set_all(weights.keys(), values, weights.placement.topology.home());
            next.is_current = true;
        }
        Ok(next)
    }

    /// The average of each entry that has one, in that entry's type.
    pub(crate) fn values<M: Module>(&self, weights: &Weights<'_, M>) -> Result<Values, Error> {
        let values = self.fold_at_home(weights, |_, is_kept| is_kept)?;
        let values = values.into_iter().zip(&weights.placement.layout.entries);
        Ok(Vec::from_iter(
            values.map(|(value, entry)| Some(cast(value?, entry.dtype))),
        ))
    }

    /// The average of the `wanted` entries with `weights` folded in. `wanted` is given the index of each entry, and
    /// whether an average is kept for it already.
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
                .and_then(|it| it.span_len(at))
                .unwrap_or(entries[at].len)
        };
        let wanted = |at| wanted(at, self.has(&keys[at], len(at)));
        let fold = |(at, value): (usize, Option<Flat>)| {
            let fold = |weights: Flat| {
                // Running state can change its size without a new layout.
                let [len] = weights.dims();
                let new = self.fold(&keys[at], len, &(0..len), weights.clone(), home, transport)?;
                Ok(match entries[at].role {
                    // Such as a running minimum, which begins at infinity.
                    Role::Statistic if !self.is_current && len > 0 => {
                        widen(weights).mask_where(new.clone().is_finite(), new)
                    }
                    _ => new,
                })
            };
            let span = |stand_in| sharded.and_then(|it| it.span(at)).unwrap_or(stand_in);
            value.map(span).map(fold).transpose()
        };
        mesh.compute(Stage::Update, &placement.topology.devices, || {
            read(&weights.module.valid(), false, wanted)
                .into_iter()
                .enumerate()
                .map(fold)
                .collect()
        })
    }

    /// The average of the elements `range` of a tensor that has `len` in all, once their `weights` have gone into it.
    /// The weights and the result are on the device `on`.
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

    /// What is kept for a tensor that it [has](Self::has), in the order of the elements.
    pub(crate) fn pieces(&self, key: &Key) -> impl Iterator<Item = Flat> {
        self.pieces[key].iter().map(|piece| piece.value.clone())
    }

    /// Keeps the `values` that there are, which are at home.
    fn set_all(&mut self, keys: Vec<Key>, values: Values, home: &Endpoint) {
        for (key, value) in keys.into_iter().zip(values) {
            if let Some(value) = value {
                self.set(key, value, home);
            }
        }
    }

    /// Keeps `value`, which is at `home`, as the whole average of a tensor.
    pub(crate) fn set(&mut self, key: Key, value: Flat, home: &Endpoint) {
        let (range, on) = (0..value.dims()[0], home.clone());
        self.pieces.insert(key, vec![Piece { range, on, value }]);
    }
}

impl<M: Module> Weights<'_, M> {
    /// The key of each entry.
    fn keys(&self) -> Vec<Key> {
        let entries = places(self.module)
            .into_iter()
            .zip(&self.placement.layout.entries);
        Vec::from_iter(entries.map(|(place, entry)| (place.path, entry.id)))
    }
}
