//! The sums and maxima that `SyncBatchNorm` and `all_reduce` need, made by NCCL on the CUDA cards.
//!
//! NCCL needs one tensor from each card. So it is used only if every card of every process runs exactly one replica
//! in this call. Otherwise the values pass through host memory.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::member::{Member, or_abort};
use super::rendezvous::Topic;
use crate::comm::group::Reduce;
use crate::comm::nccl::{self, NcclComm, NcclOp, Operation};
use crate::compat::cat;
use crate::util::tensor::{AnyTensor, Flat, cast, widen};

/// An all-reduce through NCCL that is ready to run: all replicas have arrived at the same layer or `all_reduce` call.
pub(crate) struct OnCards<'a> {
    member: &'a Member,
    topic: Topic,
    comm: Arc<NcclComm>,
    /// The sum of the numbers that all replicas passed to `meet_on_cards`.
    pub(crate) total: f64,
}

impl Member {
    /// Waits for all replicas, sums their `number`s and connects NCCL for an all-reduce. Returns `None` if the
    /// all-reduce must go through host memory instead, without waiting if that is already known.
    pub(crate) fn meet_on_cards(&self, topic: &Topic, number: f64) -> Option<OnCards<'_>> {
        let rendezvous = &self.rendezvous;
        let (peers, known) = (&rendezvous.peers, &rendezvous.comm);
        let has_no_cards = rendezvous.devices.iter().all(|on| !on.kind.is_cube());
        if matches!(known.get(), Some(None)) || (peers.call.is_alone() && has_no_cards) {
            return None;
        }
        let total = self.exchange_in_group(topic.clone(), number, |numbers| {
            let connect = || nccl::connect(&peers.call, &rendezvous.devices, &rendezvous.transport);
            known.get_or_init(|| or_abort(connect()));
            numbers.iter().sum()
        });
        Some(OnCards {
            member: self,
            topic: topic.clone(),
            comm: known.get()?.clone()?,
            total,
        })
    }
}

impl OnCards<'_> {
    /// All-reduces the replicas' tensors with `op`. The result is untracked, and has the same bits on every card.
    pub(crate) fn reduce<const D: usize>(&self, own: Tensor<D>, op: Reduce) -> Tensor<D> {
        let (shape, dtype) = (own.shape(), own.dtype());
        let own = widen(AnyTensor::from(own.without_autodiff()).into_flat());
        let combined = match op {
            Reduce::Sum => self.run(own, NcclOp::Sum),
            Reduce::Max => self.max(own),
            Reduce::Min => -self.max(-own),
        };
        cast(combined, dtype).reshape(shape)
    }

    /// Returns the elementwise maximum over all replicas. NCCL's maximum ignores NaN, so a NaN flag for each element is
    /// reduced too.
    fn max(&self, own: Flat) -> Flat {
        let [len] = own.dims();
        let flags = cast(own.clone().is_nan().float(), own.dtype());
        let both = self.run(cat(vec![own, flags]), NcclOp::Max);
        let has_nan = both.clone().slice(len..).greater_elem(0.0);
        both.slice(..len).mask_fill(has_nan, f64::NAN)
    }

    fn run(&self, own: Flat, kind: NcclOp) -> Flat {
        let Self { member, comm, .. } = self;
        let (card, [len]) = (&member.endpoint, own.dims());
        let output = Flat::empty([len], (&card.device, own.dtype()));
        let operation = Operation::new(kind, len, &own, &output);
        let place = comm.cards.iter().position(|known| known == card);
        member.exchange(self.topic.clone(), (place, operation), |mut all| {
            all.sort_by_key(|(place, _)| *place);
            let job = all.into_iter().map(|(_, operation)| vec![operation]);
            let (call, transport) = (&member.rendezvous.peers.call, &member.rendezvous.transport);
            or_abort(comm.run(job.collect(), call, transport));
        });
        output
    }
}
