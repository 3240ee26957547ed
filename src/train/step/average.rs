//! The exponential moving average of the weights and the running state.
//!
//! The stored average is one update behind: a step folds in the weights that it began with, and reading the average
//! folds in the current weights. So a step never waits for its new weights, and need not know which of them had a
//! gradient. The average catches up before the user changes the weights between two steps.
//!
//! The average of each slice is stored on the slice's owner, which holds its full-precision value anyway. All other
//! averages are on the home device. A tensor that has never trained has no stored average, since it equals its average.
//! For a sharded weight, each process averages its own elements as if they were the whole tensor.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use burn::module::Module;

use super::TrainState;
use crate::comm::collective::Sliced;
use crate::compat::cat;
use crate::device::Endpoint;
use crate::device::report::Stage;
use crate::device::transport::Transport;
use crate::error::Error;
use crate::params::{Entry, Key, Layout, Role, Values, places, read};
use crate::train::optim::ShardedUpdate;
use crate::util::tensor::{AnyTensor, Flat, cast, widen};

/// The exponential moving average of a model's tensors. The default value is switched off, and stores nothing.
#[derive(Default)]
pub(crate) struct Average {
    pub(crate) decay: Option<f64>,
    /// Whether the moving average already includes the module's current weights, so that they must not be averaged in
    /// again.
    pub(crate) is_current: bool,
    /// The moving average of each tensor, as consecutive slices that may lie on different devices.
    pieces: HashMap<Key, Vec<AveragePiece>>,
}

struct AveragePiece {
    range: Range<usize>,
    on: Endpoint,
    value: Flat,
}

impl<M: Module> TrainState<M> {
    /// Returns the moving average (EMA) to store if this optimizer step succeeds. It lags by one step, so it is updated
    /// with the weights from before the step. `values` holds those, for the slices that this process updates.
    pub(super) fn next_average(
        &self,
        update: &ShardedUpdate<'_>,
        values: &[Sliced<Flat>],
    ) -> Result<Average, Error> {
        let (average, mut next) = (&self.average, self.average.emptied());
        if !average.is_on() {
            return Ok(next);
        }
        let (mesh, placement) = (update.mesh, update.placement);
        let (entries, devices) = (&placement.layout.entries, &placement.topology.devices);
        let (keys, transport) = (self.keys(&placement.layout), &*mesh.transport);
        // With several processes, each keeps the whole moving average on its model's own device, so that it can read
        // the average without the others.
        let stays_home = !self.model.group().is_alone();
        let mut slices = Vec::from_iter(values.iter().filter(|_| !stays_home));
        slices.sort_by_key(|sliced| sliced.slice.range.start);
        let fold = |own: &Endpoint, Sliced { slice, value }: &Sliced<Flat>| {
            let (key, len) = (&keys[slice.entry], entries[slice.entry].len);
            average.fold(key, len, &slice.range, value.clone(), own, transport)
        };
        let by_owner = slices.iter().map(|&it| (update.owner_of(&it.slice), it));
        let folded = mesh.stage(Stage::Update, devices, || {
            mesh.on_owners(by_owner, |owner, slices| {
                // `compute` checks for a device failure now. No later work reads the moving averages, so a failure
                // would otherwise show only at the next `save`.
                let own = &devices[owner.device];
                let fold_all = || slices.into_iter().map(|sliced| fold(own, sliced)).collect();
                transport.compute(own, fold_all)
            })
        })?;
        for (Sliced { slice, .. }, value) in slices.iter().zip(folded) {
            let range = slice.range.clone();
            let on = devices[update.owner_of(slice).device].clone();
            let pieces = next.pieces.entry(keys[slice.entry].clone()).or_default();
            pieces.push(AveragePiece { range, on, value });
        }

        let owned = HashSet::<_>::from_iter(slices.iter().map(|sliced| sliced.slice.entry));
        let changes = |entry: &Entry| matches!(entry.role, Role::Trainable | Role::Statistic);
        let is_left = |at, is_kept| !owned.contains(&at) && (is_kept || changes(&entries[at]));
        next.set_all(keys, self.fold_at_home(is_left)?, placement.topology.home());
        Ok(next)
    }

    /// Updates the moving average (EMA), which lags by one step, with the current weights, before the user changes
    /// them. A failure changes nothing.
    pub(super) fn catch_up_average(&mut self) -> Result<(), Error> {
        if self.average.is_current || self.average.pieces.is_empty() {
            return Ok(());
        }
        let fold = || self.fold_at_home(|_, is_kept| is_kept);
        let (values, placement) = (self.model.attempt(fold)?, self.model.placement()?);
        let (keys, home) = (self.keys(&placement.layout), placement.topology.home());
        self.average.set_all(keys, values, home);
        self.average.is_current = true;
        Ok(())
    }

    /// Returns the up-to-date moving average (EMA) of each tensor that has one, in that tensor's type and in the order
    /// of the module's float tensors. Returns `None` if no moving average is kept.
    pub(crate) fn average_values(&self) -> Result<Option<Values>, Error> {
        if !self.average.is_on() {
            return Ok(None);
        }
        let fold = || self.fold_at_home(|_, is_kept| is_kept);
        let (values, placement) = (self.model().attempt(fold)?, self.model.placement()?);
        let values = values.into_iter().zip(&placement.layout.entries);
        let values = values.map(|(value, entry)| Some(cast(value?, entry.dtype)));
        Ok(Some(values.collect()))
    }

    /// Returns the moving average (EMA) of the `wanted` weights, updated with their current values, on the model's own
    /// device. `wanted` receives each tensor's index among the module's float tensors, and whether it has an average
    /// yet.
    fn fold_at_home(&self, wanted: impl Fn(usize, bool) -> bool) -> Result<Values, Error> {
        let (average, sharded) = (&self.average, self.sharded.as_ref());
        let (placement, mesh) = (self.model.placement()?, self.model.mesh());
        let (home, transport) = (placement.topology.home(), &mesh.transport);
        let (keys, entries) = (self.keys(&placement.layout), &placement.layout.entries);
        let wanted = |at: usize| {
            let own_len = sharded.and_then(|it| it.own_len(at));
            let len = own_len.unwrap_or(entries[at].len);
            wanted(at, average.has(&keys[at], len))
        };
        let fold = |(at, value): (usize, Option<Flat>)| {
            let Some(value) = value else { return Ok(None) };
            let weights = sharded.and_then(|it| it.own_elements(at)).unwrap_or(value);
            // The length comes from the tensor itself, because a running statistic may have been resized since
            // `entries` was listed.
            let [len] = weights.dims();
            let new = average.fold(&keys[at], len, &(0..len), weights.clone(), home, transport)?;
            // Where the moving average of a running statistic is not finite, it restarts from the current value. A
            // running minimum, for example, begins at infinity.
            if entries[at].role == Role::Statistic && !average.is_current && len > 0 {
                let is_finite = new.clone().is_finite();
                return Ok(Some(widen(weights).mask_where(is_finite, new)));
            }
            Ok(Some(new))
        };
        mesh.compute(Stage::Update, &placement.topology.devices, || {
            let weights = read(&M::valid(&self.model), wanted);
            weights.into_iter().enumerate().map(fold).collect()
        })
    }

    /// Returns the path and the id of each of the model's float tensors, in visiting order.
    fn keys(&self, layout: &Layout) -> Vec<Key> {
        let entries = places::<M>(&self.model).into_iter().zip(&layout.entries);
        Vec::from_iter(entries.map(|(place, entry)| (place.path, entry.id)))
    }
}

impl Average {
    pub(crate) fn emptied(&self) -> Self {
        Self {
            decay: self.decay,
            ..Self::default()
        }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.decay.is_some()
    }

    /// Whether a moving average of `len` elements is stored for the tensor `key`. A resized tensor has none, so its
    /// average starts anew.
    pub(crate) fn has(&self, key: &Key, len: usize) -> bool {
        let last = self.pieces.get(key).and_then(|pieces| pieces.last());
        last.is_some_and(|piece| piece.range.end == len)
    }

    /// Returns the moving average (EMA) of the elements `range` of the tensor `key`, updated with their current
    /// `weights`. `len` is the length of the whole tensor. The weights and the result are on the device `on`.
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
        let has_old = self.has(key, len) && !range.is_empty();
        let Some(decay) = self.decay.filter(|_| has_old) else {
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

    /// The consecutive slices in which the moving average of the tensor `key` is stored. Panics if there are none.
    pub(crate) fn pieces(&self, key: &Key) -> impl Iterator<Item = Flat> {
        self.pieces[key].iter().map(|piece| piece.value.clone())
    }

    /// Stores each of `values` that is `Some` as the whole moving average of the tensor at the same index in `keys`.
    /// The values are on `home`, the model's own device.
    fn set_all(&mut self, keys: Vec<Key>, values: Values, home: &Endpoint) {
        for (key, value) in keys.into_iter().zip(values) {
            if let Some(value) = value {
                self.set(key, value, home);
            }
        }
    }

    /// Stores `value` as the whole moving average of the tensor `key`. It is on `home`, the model's own device.
    pub(crate) fn set(&mut self, key: Key, value: Flat, home: &Endpoint) {
        let (range, on) = (0..value.dims()[0], home.clone());
        let piece = AveragePiece { range, on, value };
        self.pieces.insert(key, vec![piece]);
    }
}
