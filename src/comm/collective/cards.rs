//! The communicator among CUDA cards, of one process or of a group. NCCL moves the tensors from card to card.
//!
//! Nothing is packed. NCCL reads each gradient where the backward pass has left it, and writes each new weight into its
//! own tensor. The calls for one bucket make one job, which NCCL fuses. The process group's messages carry only the
//! lists of entries, with their scales and weights.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use burn::tensor::DType;
use itertools::Itertools;

use super::communicator::{Communicator, Handle, NewWeights, Sliced, Updated};
use super::copy::Way;
use super::local::Local;
use super::partial::{Addends, DeviceSums, Partial, Sums};
use super::partition::Slice;
use crate::comm::group::Call;
use crate::comm::nccl::{CardBuffer, GpuJob, NcclComm, NcclOp, Operation};
use crate::device::report::Content;
use crate::device::transport::Transport;
use crate::error::Error;
use crate::util::tensor::{AnyTensor, Flat};

pub(super) struct Cards<'a> {
    call: &'a Call,
    transport: &'a Transport,
    local: Local<'a>,
    comm: Arc<NcclComm>,
    /// The NCCL rank of each GPU that updates parameters, indexed by process and then by `Slice::owner`.
    nccl_ranks: Vec<Vec<usize>>,
}

/// A range of a parameter's elements that travels in one call to NCCL.
struct Extent {
    /// The NCCL rank that is the root of a reduce or broadcast. `None` means a reduce-scatter or all-gather, in which
    /// each rank in turn has the next `len` elements.
    root: Option<usize>,
    start: usize,
    len: usize,
}

impl Communicator for Cards<'_> {
    fn reduce_scatter(
        &self,
        bucket: DeviceSums,
        dtype: Option<DType>,
    ) -> Result<Handle<'_, Vec<Sliced<Addends>>>, Error> {
        let (cards, entries) = (&self.comm.cards, self.local.entries);
        let mut by_card = vec![Sums::default(); cards.len()];
        for (card, sums) in bucket {
            for (entry, term) in sums.0 {
                by_card[card].add_term(entry, term);
            }
        }
        let (mut job, mut slices) = (self.comm.new_job(), Vec::new());
        for (entry, (scale, weight)) in self.agree_on_factors(&by_card)? {
            // A sum could overflow f16, so in that compute type the cards add up their contributions to the mean. Those
            // could underflow without loss scaling, which a model that is itself in f16 lacks, so its gradients travel
            // in f32.
            let (dtype, scale) = match (dtype, entries[entry].dtype) {
                (Some(DType::F16), _) => (DType::F16, weight),
                (None, DType::F16) => (DType::F32, scale),
                (dtype, own) => (dtype.unwrap_or(own), scale),
            };
            let on = |card: usize| (&cards[card].device, dtype);
            let whole = |card: usize| match by_card[card].0.remove(&entry) {
                Some(term) => term.divide(scale, dtype),
                None => Flat::zeros([self.local.partition.len_of(entry)], on(card)),
            };
            let wholes = Vec::from_iter((0..cards.len()).map(whole));
            let room = |slice: &Slice| {
                let card = self.local.device_of(slice);
                Sliced::new(slice, Flat::empty([slice.range.len()], on(card)))
            };
            let own = Vec::from_iter(self.local.own_slices(entry).iter().map(room));
            self.add_operations(&mut job, entry, &wholes, &own, Way::ToOwners);
            self.comm
                .count_lap(&wholes[0], Content::Gradients, self.transport);
            for sliced in own {
                let sum = Partial {
                    tensor: sliced.value,
                    scale,
                    weight,
                };
                slices.push(Sliced::new(&sliced.slice, Addends::new([sum])));
            }
        }
        self.start(job, slices)
    }

    fn is_asynchronous(&self) -> bool {
        true
    }

    fn all_gather(
        &self,
        buckets: Vec<Vec<Sliced<Flat>>>,
        dtype: Option<DType>,
    ) -> Result<NewWeights, Error> {
        let masters =
            self.gather_on_all(buckets.into_iter().flatten().collect(), Content::Weights)?()?;
        Ok(NewWeights {
            are_computed: dtype.is_none(),
            ..NewWeights::from_masters(masters, self.local.entries, dtype)
        })
    }

    fn gather(
        &self,
        slices: Vec<Sliced<Flat>>,
        content: Content,
    ) -> Result<Handle<'_, Vec<Updated>>, Error> {
        if self.call.is_alone() {
            return self.local.gather(slices, content);
        }
        self.gather_on_all(slices, content)
    }
}

impl<'a> Cards<'a> {
    /// Creates the communicator, and exchanges the NCCL ranks of the GPUs that update parameters. The NCCL communicator
    /// must connect the devices of `local` and those of the other processes of the collective `call`.
    pub(super) fn new(
        local: Local<'a>,
        call: &'a Call,
        comm: Arc<NcclComm>,
    ) -> Result<Self, Error> {
        let own = Vec::from_iter(local.owner_devices.iter().map(|card| comm.first + card));
        Ok(Self {
            nccl_ranks: call.all_gather("the cards of its owners", own)?,
            call,
            transport: local.collective.transport,
            local,
            comm,
        })
    }

    /// Returns, for each parameter with a gradient on any GPU of any process, the largest pending scale factor of those
    /// gradients and their total weight in the mean. NCCL adds plain tensors, so the caller brings all gradients to
    /// that scale. With batch shards of equal size they already have it.
    fn agree_on_factors(&self, by_card: &[Sums]) -> Result<BTreeMap<usize, (f64, f64)>, Error> {
        let merge = |all: Vec<(usize, (f64, f64))>| {
            let mut merged = BTreeMap::<_, (f64, f64)>::new();
            for (entry, (scale, weight)) in all {
                let (largest, total) = merged.entry(entry).or_default();
                *largest = largest.max(scale);
                *total += weight;
            }
            merged
        };
        let terms = by_card.iter().flat_map(|sums| &sums.0);
        let own = terms.map(|(&entry, term)| (entry, (term.scale, term.weight)));
        let all = self
            .call
            .all_gather("its gradients", merge(own.collect()))?;
        Ok(merge(all.into_iter().flatten().collect()))
    }

    /// All-gathers onto every GPU each parameter of which any process passes `slices`.
    fn gather_on_all(
        &self,
        slices: Vec<Sliced<Flat>>,
        content: Content,
    ) -> Result<Handle<'_, Vec<Updated>>, Error> {
        let mut by_entry = slices.into_iter().into_group_map_by(|it| it.slice.entry);
        let own = Vec::from_iter(by_entry.keys().copied());
        let entries = self.call.all_gather("the results of its gradients", own)?;
        let (mut job, mut all) = (self.comm.new_job(), Vec::new());
        for index in BTreeSet::from_iter(entries.concat()) {
            let len = self.local.partition.len_of(index);
            let dtype = self.local.entries[index].dtype;
            let cards = self.comm.cards.iter();
            let wholes =
                Vec::from_iter(cards.map(|card| Flat::empty([len], (&card.device, dtype))));
            let own = by_entry.remove(&index).unwrap_or_default();
            self.add_operations(&mut job, index, &wholes, &own, Way::FromOwners);
            self.comm.count_lap(&wholes[0], content, self.transport);
            let copies = wholes.into_iter().map(AnyTensor::from).collect();
            all.push(Updated { index, copies });
        }
        self.start(job, all)
    }

    /// Submits `job`, a group of NCCL calls. The handle waits for them and then returns `result`, whose tensors they
    /// write.
    fn start<T: Send + 'a>(&self, job: GpuJob, result: T) -> Result<Handle<'_, T>, Error> {
        let running = self.comm.submit(job, self.call, self.transport)?;
        Ok(Box::new(|| {
            self.comm.wait(running, self.transport).map(|()| result)
        }))
    }

    /// Adds to `job` the NCCL calls that reduce or gather, as `way` says, the parameter at index `entry`. `wholes` has
    /// the whole tensor on each GPU, and `slices` has this process's slices of it.
    fn add_operations(
        &self,
        job: &mut GpuJob,
        entry: usize,
        wholes: &[Flat],
        slices: &[Sliced<Flat>],
        way: Way,
    ) {
        let in_slice = |start: usize| {
            let sliced = slices
                .iter()
                .find(|sliced| sliced.slice.range.contains(&start));
            sliced.map(|sliced| CardBuffer::at(&sliced.value, start - sliced.slice.range.start))
        };
        for Extent { root, start, len } in self.extents(self.local.partition.slices_of(entry)) {
            for ((operations, whole), card) in job.iter_mut().zip(wholes).zip(self.comm.first..) {
                let own = match root {
                    None => in_slice(card * len),
                    Some(root) => in_slice(start).filter(|_| root == card),
                };
                let whole = Some(CardBuffer::at(whole, start));
                let (kind, input, output) = match (way, root) {
                    (Way::ToOwners, None) => (NcclOp::ReduceScatter, whole, own),
                    (Way::ToOwners, Some(root)) => (NcclOp::Reduce(root), whole, own),
                    (Way::FromOwners, None) => (NcclOp::AllGather, own, whole),
                    (Way::FromOwners, Some(root)) => (NcclOp::Broadcast(root), own, whole),
                };
                operations.push(Operation {
                    kind,
                    len,
                    input,
                    output,
                });
            }
        }
    }

    /// Returns the ranges in which a parameter that is cut into `slices` travels, one NCCL call each. A parameter that
    /// is cut evenly over all GPUs takes two calls: one for the equal slices, and one for the last GPU's remainder. Any
    /// other takes a call per slice.
    fn extents(&self, slices: &[Slice]) -> Vec<Extent> {
        let card_of = |slice: &Slice| self.nccl_ranks[slice.process][slice.owner];
        let rest = |slice: &Slice, start| Extent {
            root: Some(card_of(slice)),
            start,
            len: slice.range.end - start,
        };
        let (len, size) = (slices[0].range.len(), self.comm.size);
        let is_in_place = |(card, slice): (usize, &Slice)| {
            card_of(slice) == card && slice.range.start == card * len && slice.range.len() >= len
        };
        if slices.len() == size && slices.iter().enumerate().all(is_in_place) {
            let even = Extent {
                root: None,
                start: 0,
                len,
            };
            return vec![even, rest(&slices[size - 1], size * len)];
        }
        slices
            .iter()
            .map(|slice| rest(slice, slice.range.start))
            .collect()
    }
}
