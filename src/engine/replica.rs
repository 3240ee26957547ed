//! One replica's part of a call, on its own thread.

use burn::module::Module;

use super::running_state::{Blend, Packed};
use crate::batch::Shard;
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
        let (mut outputs, mut state) = (Vec::new(), Blend::default());
        for (index, piece) in pieces.into_iter().enumerate() {
            let (input, shard) = piece.open();
            let module = self.instance(net, Leaves::AsIs);
            let returned = member.in_turn(index + 1 == count, || closure(&module, input, &shard));
            let output = finish(returned, &shard)?;
            let left = Packed::if_touched(
                (&module, &self.placement.layout),
                self.statistics,
                !self.is_training,
                on,
            )?;
            state.add(left, shard.rows)?;
            outputs.push(shard.map(|()| output));
        }
        Ok(Done {
            outputs,
            endpoint: member.endpoint.clone(),
            state,
        })
    }
}
