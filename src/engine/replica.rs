//! One replica's part of a call, on its own thread.

use burn::module::Module;

use super::coupling::StateChanges;
use super::half_norms::HalfNorms;
use super::running_state::Blend;
use super::transaction::Transaction;
use crate::compat::cells;
use crate::engine::batch::Shard;
use crate::engine::runtime::Member;
use crate::engine::weights::{Leaves, Placement};
use crate::error::Error;
use crate::params::{Layer, Values, read_state};
use crate::util::tensor::Flat;

pub(crate) struct Replica<'a> {
    pub(crate) index: usize,
    /// The index of the replica's device among the distinct devices that the model uses.
    pub(super) device: usize,
    pub(crate) member: &'a Member,
    pub(super) call: &'a Transaction<'a>,
}

/// The outputs and running state that one replica has computed from its micro-batches.
pub(crate) struct Done<O> {
    pub(super) outputs: Vec<Shard<O>>,
    /// The index of the device that holds `state`.
    pub(super) device: usize,
    pub(super) state: Blend,
    /// How each micro-batch changed user-defined running state. It is empty if the module has no state of that kind.
    pub(super) changes: Vec<StateChanges>,
    pub(super) has_passed_single_row: bool,
}

impl Replica<'_> {
    /// Returns the module for this replica to run: a clone of `template`, which must be on the replica's device, with
    /// running state of its own. `leaves` says how autodiff tracks its parameters.
    pub(crate) fn instance<M: Module>(&self, template: &M, leaves: Leaves) -> M {
        let placement = &self.call.placement;
        placement.instance(template, self.statistics(), leaves)
    }

    /// The running state on this replica's device at the start of the call.
    pub(super) fn statistics(&self) -> &Values {
        &self.call.statistics[self.device]
    }

    /// Reads the elements of `tensor`, which waits for the replica's device.
    pub(super) fn read(&self, tensor: Flat) -> Result<Vec<f64>, Error> {
        let transport = &self.member.rendezvous.transport;
        let data = transport.read_from(tensor, &self.member.endpoint)?;
        Ok(data.iter().collect())
    }

    /// Runs the user's `closure` on each micro-batch (`pieces`), and then `finish` on what the closure returns. The
    /// micro-batches share the autodiff leaves of `net`, and each starts from the same running state.
    pub(crate) fn each_piece<M: Module, I, T, O>(
        &self,
        net: &M,
        pieces: Vec<Shard<I>>,
        closure: impl Fn(&M, I) -> T,
        mut finish: impl FnMut(T, &Shard<()>) -> Result<O, Error>,
    ) -> Result<Done<O>, Error> {
        let Self { member, call, .. } = *self;
        let Placement { layout, plain, .. } = &*call.placement;
        let count = pieces.len();
        let has_norms = || layout.entries.iter().any(|it| it.layer.is_plain_norm());
        let half = call.setup.compute_dtype.filter(|_| has_norms());
        // An unsplit batch of one row behaves as it does on one device, so only split batches are checked.
        let is_split = count > 1 || !member.rendezvous.is_of_one();
        let is_doubted = call.engine.coupling.doubts_single_rows(call.setup.closure);
        let checks_single_rows = is_doubted && call.plan.is_training && is_split;
        let mut done = Done {
            outputs: Vec::new(),
            device: self.device,
            state: Blend::default(),
            changes: Vec::new(),
            has_passed_single_row: false,
        };
        for (index, piece) in pieces.into_iter().enumerate() {
            let (input, shard) = piece.open();
            let mut module = self.instance(net, Leaves::AsIs);
            let mut norms = None;
            if let Some(dtype) = half {
                let entered = HalfNorms::enter(module, dtype, &call.placement, self.statistics());
                (module, norms) = (entered.0, Some(entered.1));
            }
            let before = plain.has_cells.then(|| cells(&module));
            let returned = member.in_turn(index + 1 == count, || closure(&module, input));
            before.map_or(Ok(()), |before| check_cells(&before, &cells(&module)))?;
            let output = finish(returned, &shard)?;
            if let Some(norms) = norms {
                module = norms.leave(module);
            }
            if shard.rows == 1 && checks_single_rows && !done.has_passed_single_row {
                done.has_passed_single_row = self.check_variances(&module)?;
            }
            let touched = call.touched_state(&module, self.device)?;
            if layout.has_own_state() {
                let changes = touched.as_ref().map(|_| StateChanges::of(&module, self));
                done.changes.push(changes.transpose()?.unwrap_or_default());
            }
            done.state.add(touched, shard.rows)?;
            done.outputs.push(shard.map(|()| output));
        }
        Ok(done)
    }

    /// Fails if a `BatchNorm` of `module` has seen only one value per channel. Otherwise returns whether any has run.
    ///
    /// No hook sees a `BatchNorm`'s input. But a single value has no variance, so the running variance will only have
    /// decayed.
    fn check_variances<M: Module>(&self, module: &M) -> Result<bool, Error> {
        let (Placement { layout, plain, .. }, mut has_run) = (&*self.call.placement, false);
        let mut statistics = read_state(module, layout);
        statistics.retain(|(at, _)| layout.entries[*at].layer == Layer::TrainingNorm);
        // Each `BatchNorm` lists its mean and then its variance, so every second statistic is a variance.
        for (at, variance) in statistics.into_iter().skip(1).step_by(2) {
            let Some(old) = self.statistics()[at].clone() else {
                continue;
            };
            let (old, new) = (self.read(old)?, self.read(variance.into_flat())?);
            let left = 1.0 - plain.momentum(layout.entries[at].id);
            let has_grown = |(old, new): (&f64, &f64)| *new > old * left * (1.0 + 1e-6);
            if old != new && !old.iter().zip(&new).any(has_grown) {
                return Err(Error::config(
                    "a shard has one row with one value per channel, which BatchNorm turns into zeros; give each \
                     process and each micro-batch 2 or more rows, or use `SyncBatchNorm`",
                ));
            }
            has_run |= old != new;
        }
        Ok(has_run)
    }
}

/// Fails if the closure has written to a `Cell` field. The replica has only a copy of the cell, so the write would be
/// lost.
fn check_cells(before: &[(String, String)], after: &[(String, String)]) -> Result<(), Error> {
    match before.iter().zip(after).find(|(old, new)| old != new) {
        None => Ok(()),
        Some(((field, _), _)) => Err(Error::config(format!(
            "a replica wrote to the cell in the field `{field}`, which is only its own copy, so the write \
             would be lost; put the value behind an `Arc` with a `Mutex` or an atomic, keep it in a \
             `RunningState`, or return it from the closure"
        ))),
    }
}
