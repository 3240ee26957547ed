//! One replica's part of a call, on its own thread.

use burn::module::Module;

use super::coupling::Changes;
use super::half_norms::HalfNorms;
use super::running_state::{Blend, Packed};
use crate::batch::Shard;
use crate::compat::cells;
use crate::devices::Endpoint;
use crate::error::Error;
use crate::params::{Role, Values, visited_tensors};
use crate::runtime::Member;
use crate::weights::{Leaves, Placement};

pub(crate) struct Replica<'a> {
    pub(crate) index: usize,
    pub(crate) member: &'a Member,
    pub(super) placement: &'a Placement,
    /// The running state on its rank, as the call found it.
    pub(super) statistics: &'a Values,
    /// Whether layers are in training mode.
    pub(super) is_training: bool,
}

/// What one replica has made of its pieces.
pub(crate) struct Done<O> {
    pub(super) outputs: Vec<Shard<O>>,
    pub(super) endpoint: Endpoint,
    pub(super) state: Blend,
    /// Those of each piece, if the module has running state of the user's own.
    pub(super) changes: Vec<Changes>,
}

impl Replica<'_> {
    /// The module to run, from `template`, which is on this replica's rank.
    pub(crate) fn instance<M: Module>(&self, template: &M, leaves: Leaves) -> M {
        self.placement.instance(template, self.statistics, leaves)
    }

    /// Whether a trainable parameter of `net`, an instance with leaves of its own, tracks nothing.
    pub(super) fn has_frozen<M: Module>(&self, net: &M) -> bool {
        let mut all = self
            .placement
            .layout
            .entries
            .iter()
            .zip(visited_tensors(net));
        all.any(|(entry, found)| entry.role == Role::Trainable && !found.tensor.is_tracked())
    }

    /// Runs the user's `closure` on each piece, and then `finish` on what it returns. The pieces share
    /// the leaves of `net`, and each starts from the running state that the call found.
    pub(crate) fn each_piece<M: Module, I, T, O>(
        &self,
        net: &M,
        pieces: Vec<Shard<I>>,
        closure: impl Fn(&M, I, &Shard<()>) -> T,
        mut finish: impl FnMut(T, &Shard<()>) -> Result<O, Error>,
    ) -> Result<Done<O>, Error> {
        let (member, count) = (self.member, pieces.len());
        let on = (&*member.rendezvous.transport, &member.endpoint);
        let Placement { layout, plain, .. } = self.placement;
        let has_norms = || {
            layout
                .entries
                .iter()
                .any(|entry| entry.layer.is_plain_norm())
        };
        let half = member.compute_dtype().filter(|_| has_norms());
        let (mut outputs, mut state, mut changes) = (Vec::new(), Blend::default(), Vec::new());
        for (index, piece) in pieces.into_iter().enumerate() {
            let (input, shard) = piece.open();
            let (mut module, mut norms) = (self.instance(net, Leaves::AsIs), None);
            if let Some(dtype) = half {
                let entered = HalfNorms::enter(module, dtype, (self.placement, self.statistics));
                (module, norms) = (entered.0, Some(entered.1));
            }
            let before = plain.has_cells.then(|| cells(&module));
            let returned = member.in_turn(index + 1 == count, || closure(&module, input, &shard));
            before.map_or(Ok(()), |before| check_cells(&before, &cells(&module)))?;
            let output = finish(returned, &shard)?;
            let module = norms
                .into_iter()
                .fold(module, |module, norms| norms.leave(module));
            let left =
                Packed::if_touched((&module, layout), self.statistics, !self.is_training, on)?;
            if layout.has_own_state() {
                let found = left
                    .as_ref()
                    .map(|_| Changes::of((&module, layout), self.statistics, member));
                changes.push(found.transpose()?.unwrap_or_default());
            }
            state.add(left, shard.rows)?;
            outputs.push(shard.map(|()| output));
        }
        Ok(Done {
            outputs,
            endpoint: member.endpoint.clone(),
            state,
            changes,
        })
    }
}

/// Refuses a write to a cell, which a replica has only a copy of.
fn check_cells(before: &[(String, String)], after: &[(String, String)]) -> Result<(), Error> {
    match before
        .iter()
        .zip(after)
        .find(|(before, after)| before != after)
    {
        None => Ok(()),
        Some(((field, _), _)) => Err(Error::config(format!(
            "a replica wrote to the cell in the field `{field}`, which is only its own copy, so the write \
             would be lost; put the value behind an `Arc` with a `Mutex` or an atomic, keep it in a \
             `RunningState`, or return it from the closure"
        ))),
    }
}
