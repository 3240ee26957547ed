//! One replica's backward passes.
//!
//! A loss of one term is differentiated as it is, and its gradients are weighted afterwards, so the replicas need not
//! wait for each other. Terms with different denominators have to be weighted before the backward pass, which mixes
//! them. So for a loss of several terms, the replicas first add up their counts.

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Tensor;

use super::denominators::{Count, Tally};
use super::loss::{Loss, Term, check_single};
use super::overlap::{GradientHook, warn_of_no_overlap};
use super::pipeline::Contribution;
use super::replica::{Done, Replica};
use super::transaction::ReplicaJob;
use crate::compat::{CopiedWeights, Kind, Mute, Probes, WideLookups, cat};
use crate::engine::batch::Shard;
use crate::engine::runtime::{Graphs, Topic};
use crate::engine::weights::Leaves;
use crate::error::Error;
use crate::params::{Role, Values, collect_gradients, visited_tensors};
use crate::util::heap::keep_heap;
use crate::util::tensor::{Flat, cast, is_half, wide, widen};

/// The settings that all replicas of one call use for their backward passes.
#[derive(Clone)]
pub(super) struct Rules {
    /// Whether to let every forward pass end before a backward pass starts. If a closure uses a
    /// tracked tensor from outside, burn merges the replicas' graphs, and a merge during a backward
    /// pass deadlocks. So a closure is run this way until it has succeeded once.
    pub(super) is_careful: bool,
    /// The factor that the loss is multiplied by, so that small gradients do not underflow in f16.
    pub(super) loss_scale: f64,
    pub(super) denominators: Denominators,
}

/// Where the denominators come from, for a loss of several terms.
#[derive(Clone)]
pub(super) enum Denominators {
    /// Each term is divided by its number of items, such as rows or tokens, in all shards of the current batch.
    OfBatch,
    /// Later batches will add items, such as rows or tokens, so each term's items are counted and no backward pass
    /// runs.
    Unknown,
    Given(Vec<f64>),
}

impl Replica<'_> {
    /// Runs `f` and its backward pass on each micro-batch of `job`, and adds the gradients and losses to `own`.
    pub(super) fn train<M: Module, I, O>(
        &self,
        job: ReplicaJob<M, I>,
        rules: &Rules,
        own: &mut Contribution,
        f: impl Fn(&M, I) -> Loss<O>,
    ) -> Result<Done<O>, Error> {
        let net = self.instance(&job.template, Leaves::Own);
        let mut backward = Backward {
            net: &net,
            replica: self,
            rules,
            pieces_left: job.pieces.len(),
            counts: Vec::new(),
            held: Vec::new(),
            own,
        };
        let done = self.each_piece(&net, job.pieces, f, |loss, shard| {
            backward.add_loss(loss.terms, shard).map(|()| loss.output)
        })?;
        backward.finish()?;
        let may_be_late = !self.call.group.is_alone();
        own.needs_weights = self.member.notes.lock().needs_weights;
        own.needs_weights |= may_be_late && self.has_frozen(&net);
        Ok(done)
    }

    /// Runs the model's own `TrainStep::step` on each micro-batch of `job`, and adds the gradients to `own`. The step
    /// runs the backward pass itself, for a loss that is a mean over the micro-batch.
    #[cfg(feature = "train")]
    pub(crate) fn train_by_step<M: Module + burn::train::TrainStep>(
        &self,
        job: ReplicaJob<M, M::Input>,
        own: &mut Contribution,
    ) -> Result<Done<M::Output>, Error> {
        let net = self.instance(&job.template, Leaves::Own);
        // Only `SyncBatchNorm` reads this weight, and it refuses micro-batching, so the first micro-batch is the whole
        // shard.
        self.member.set_loss_weight(job.pieces[0].weight);
        let done = self.each_piece(&net, job.pieces, M::step, |output, shard| {
            // A shard that counts for nothing in the loss has its gradients left out, unless the other shards' losses
            // depend on its rows through `SyncBatchNorm`'s statistics.
            let is_reached = shard.weight == 0.0 && self.member.last_result().is_some();
            let weight = if is_reached { 1.0 } else { shard.weight };
            let grads = crate::params::take_gradients(&net, output.grads);
            own.sums.add(grads, weight);
            own.tallies.push(Tally {
                losses: Vec::new(),
                counts: vec![Count {
                    weight: shard.weight,
                    is_sum: false,
                }],
                divided_by: Vec::new(),
                has_gradients: true,
                dtype: burn::tensor::DType::F32,
            });
            Ok(output.item)
        })?;
        keep_heap(own.sums.largest_bytes());
        Ok(done)
    }

    /// Whether any trainable parameter of `net` is not tracked by autodiff. `net` must be a replica whose trainable
    /// parameters were made new autodiff leaves (`Leaves::Own`).
    fn has_frozen<M: Module>(&self, net: &M) -> bool {
        let entries = &self.call.placement.layout.entries;
        let mut all = entries.iter().zip(visited_tensors(net));
        all.any(|(entry, found)| entry.role == Role::Trainable && !found.tensor.is_tracked())
    }
}

/// Each term of one micro-batch's loss: its value, and how many items it is a mean over.
type Terms = Vec<(Flat, Count)>;

struct Backward<'a, M> {
    net: &'a M,
    replica: &'a Replica<'a>,
    rules: &'a Rules,
    pieces_left: usize,
    /// For each micro-batch so far, how many items each loss term is a mean over. The thread that reduces gradients
    /// during the backward pass needs these to scale the first bucket.
    counts: Vec<Vec<Count>>,
    /// The losses whose backward pass is put off until each term's number of items in the whole batch is known.
    held: Vec<Terms>,
    own: &'a mut Contribution,
}

const HELD: &str = "a loss of several terms with counts of its own keeps the graphs of all \
    micro-batches until the counts are known, which saves no memory";

impl<M: Module> Backward<'_, M> {
    /// Runs the backward pass of the next micro-batch's loss. A loss of several terms may be held back until each
    /// term's number of items in the whole batch is known.
    fn add_loss(&mut self, mut terms: Vec<Term>, shard: &Shard<()>) -> Result<(), Error> {
        let Replica { member, call, .. } = self.replica;
        for term in &terms {
            check_single("loss", &term.value)?;
        }
        if self.rules.is_careful && self.counts.is_empty() {
            member.await_forward_passes();
        }
        self.pieces_left -= 1;
        if terms.len() == 1 {
            return self.differentiate(terms.remove(0), shard);
        }

        let transport = &member.rendezvous.transport;
        let count = |term: &Term| Ok((term.value.clone(), term.count(shard, transport)?));
        let counted = terms.iter().map(count).collect::<Result<_, Error>>()?;
        self.counts.push(counts_of(&counted));
        let known = match &self.rules.denominators {
            Denominators::OfBatch => terms.iter().map(|it| it.denominator(call.weight)).collect(),
            Denominators::Unknown => return self.record(Vec::new(), 1.0, vec![counted], &[]),
            Denominators::Given(given) => Some(given.clone()),
        };
        // Holding a loss until the replicas have exchanged their numbers of items costs little, unless it keeps the
        // graphs of micro-batches alive. So only micro-batches use denominators that are known in advance.
        let known = known.filter(|_| call.setup.graphs == Graphs::InPieces && self.held.is_empty());
        self.held.push(counted);
        known.map_or(Ok(()), |denominators| self.release(&denominators, false))
    }

    /// Runs the backward pass of the losses that waited for all replicas' numbers of items, and hands any unsent
    /// buckets of gradients to the thread that reduces them.
    fn finish(mut self) -> Result<(), Error> {
        let member = self.replica.member;
        if let Some(first) = self.held.first() {
            if self.held.len() > 1 {
                member.rendezvous.transport.meter.warn(HELD);
            }
            // Each replica tells the others how many items each loss term covers, and whether it leaves a term out of
            // its backward pass.
            let is_left_out =
                |(value, count): &(Flat, Count)| count.weight == 0.0 || !value.is_tracked();
            let skips = self.held.iter().flatten().any(is_left_out);
            let own = (Vec::from_iter(self.held.iter().map(counts_of)), skips);
            let all = member.exchange_in_group(Topic::Denominators(first.len()), own, Arc::new);
            let of_batch = Count::denominators(all.iter().flat_map(|(pieces, _)| pieces))?;
            let is_uneven = all.iter().any(|(_, skips)| *skips);
            match &self.rules.denominators {
                Denominators::Given(given) => self.release(given, is_uneven)?,
                _ => self.release(&of_batch, is_uneven)?,
            }
        }
        keep_heap(self.own.sums.largest_bytes());
        self.drain()
    }

    /// Runs the backward pass of a loss that has one term, and adds the weighted gradients to the replica's sums.
    fn differentiate(&mut self, term: Term, shard: &Shard<()>) -> Result<(), Error> {
        let (member, loss) = (self.replica.member, term.value.clone());
        let shared = member.last_result();
        // Reading the number of items that the loss covers can wait for the device, so the backward pass is queued
        // first, unless it needs that number to weight what it sends.
        let needs_count =
            shared.is_some() || self.last_hook().is_some() || !member.fetched_weights().is_empty();
        let queued = (!needs_count).then(|| self.gradients(loss.clone(), 1.0, None));
        let queued = queued.transpose()?;
        let count = term.count(shard, &member.rendezvous.transport)?;
        self.counts.push(vec![count]);
        let is_left_out = count.weight == 0.0;
        member.set_loss_weight(if is_left_out { 1.0 } else { count.weight });
        let (grads, weight) = match (queued, shared) {
            (Some(grads), _) => (grads, count.weight),
            // A shard of weight 0 still affects the other shards' losses through `SyncBatchNorm`'s statistics. So the
            // shard runs a backward pass too, in which its own loss counts for nothing.
            (None, Some(shared)) if is_left_out => {
                // `Mute` keeps the loss out of the backward pass even if the loss is NaN. It is not available on a back
                // end whose feature is enabled only on burn, and not on this crate.
                let exchange = member.notes.lock().last_exchange;
                let mute = exchange.and_then(|exchange| Mute::new(self.net, exchange));
                let mut root = self.zero_through(shared);
                if loss.is_tracked() && (mute.is_some() || self.is_finite(&loss)?) {
                    root = cast(root, loss.dtype()) + loss * 0.0;
                }
                (self.gradients(root, 1.0, mute)?, 1.0)
            }
            (None, _) => (self.gradients(loss, count.weight, None)?, count.weight),
        };
        self.record(grads, weight, vec![vec![(term.value, count)]], &[])
    }

    /// Runs one backward pass for all losses that were held back, with each term weighted by its share of the items in
    /// `denominators`. `is_uneven` says that some replica leaves a term out of its backward pass.
    fn release(&mut self, denominators: &[f64], is_uneven: bool) -> Result<(), Error> {
        let held = std::mem::take(&mut self.held);
        let mut parts = Vec::new();
        for ((value, count), &total) in held.iter().flat_map(|it| it.iter().zip(denominators)) {
            // A term over no items is kept, so that the parameters which only it reaches get a gradient of zero. It is
            // dropped if it is not finite, since it would spread NaN.
            if value.is_tracked() && total > 0.0 && (count.weight > 0.0 || self.is_finite(value)?) {
                parts.push(widen(value.clone()) * (count.weight / total));
            }
        }
        // The other replicas wait for this replica at every `SyncBatchNorm`, so its backward pass must reach them all.
        let shared = self.replica.member.last_result().filter(|_| is_uneven);
        parts.extend(shared.map(|shared| self.zero_through(shared)));
        let mut grads = Vec::new();
        if let Some(dtype) = parts.first().map(Tensor::dtype) {
            let parts = parts.into_iter().map(|part| cast(part, dtype));
            grads = self.gradients(Tensor::cat(parts.collect(), 0).sum(), 1.0, None)?;
        }
        self.record(grads, 1.0, held, denominators)
    }

    /// Returns a loss of zero that depends on `shared`, the result of a `SyncBatchNorm`'s collective. Its backward pass
    /// takes part in that collective and all earlier ones, where the other replicas wait.
    fn zero_through(&self, shared: Tensor<2>) -> Flat {
        (shared.sum() * 0.0).to_device(&self.replica.member.endpoint.device)
    }

    fn is_finite(&self, loss: &Flat) -> Result<bool, Error> {
        Ok(self.replica.read(loss.clone())?[0].is_finite())
    }

    /// Returns the hook that sends gradients during the backward pass, but only once no later micro-batch will add to
    /// this replica's gradients.
    fn last_hook(&self) -> Option<&GradientHook> {
        let is_last = self.pieces_left == 0 && self.held.is_empty();
        self.own.hook.as_ref().filter(|_| is_last)
    }

    /// Hands the unsent buckets of gradients to the thread that reduces them, if communication overlaps the backward
    /// pass and this replica's gradients are complete.
    fn drain(&self) -> Result<(), Error> {
        let drain = |hook: &GradientHook| hook.drain(&self.own.sums, &self.counts);
        self.last_hook().map_or(Ok(()), drain)
    }

    /// Runs the backward pass from `root`, and returns the gradients by index among the module's float tensors.
    /// Gradients that are sent while it runs are multiplied by `weight`.
    fn gradients(&self, mut root: Flat, weight: f64, mute: Option<Mute>) -> Result<Values, Error> {
        let Replica { member, call, .. } = self.replica;
        if !root.is_tracked() {
            return Ok(Vec::new());
        }
        if self.rules.loss_scale != 1.0 {
            root = widen(root) * self.rules.loss_scale;
        }
        // A backward pass that waits for other replicas, as in `SyncBatchNorm`, sends no gradients early: the hook
        // could stall it, and its collectives must not run at the same time as those that reduce gradients.
        let waits = member.last_result().is_some();
        if self.own.hook.is_some() && waits {
            let cause = "the replicas wait for each other in the backward pass";
            warn_of_no_overlap(&member.rendezvous.transport, cause);
        }
        let hook = self.last_hook().filter(|_| weight > 0.0 && !waits);
        let is_in_half = call.setup.compute_dtype.is_some_and(is_half);
        let mut probes = Probes {
            listener: hook.map(|hook| hook.listen(self.net, &self.own.sums, weight, &self.counts)),
            lookups: is_in_half.then(|| WideLookups::new(self.net, member.fetched_weights())),
            copies: CopiedWeights::new(self.net, member.fetched_weights()),
            looks_ahead: waits,
            mute,
            has_reached_outside: false,
        };
        member.notes.lock().sum_weight = Some(weight);
        let grads = call.since.backward(root, &mut probes);
        member.notes.lock().sum_weight = None;
        member.notes.lock().needs_weights |= probes.copies.is_some_and(|it| it.found);
        let mut grads = collect_gradients(self.net, grads?);
        for (entry, grad) in probes.lookups.into_iter().flat_map(|it| it.aside) {
            grads[entry] = Some(grad);
        }
        Ok(grads)
    }

    /// Adds `weight * grads` to the replica's accumulated gradients, and records the losses of the micro-batches
    /// (`pieces`) that they come from.
    fn record(
        &mut self,
        grads: Values,
        weight: f64,
        pieces: Vec<Terms>,
        divided_by: &[f64],
    ) -> Result<(), Error> {
        let has_gradients = grads.iter().any(Option::is_some);
        self.own.sums.add(grads, weight);
        self.drain()?;
        for terms in pieces {
            let (values, counts): (Vec<_>, _) = terms.into_iter().unzip();
            let dtype = values[0].dtype();
            let plain = |value: Flat| cast(value.without_autodiff(), wide(dtype));
            let values = cat(values.into_iter().map(plain).collect());
            let mut losses = Vec::new();
            match self.replica.member.endpoint.kind {
                Kind::Cuda => self.own.unread.push(values),
                _ => losses = self.replica.read(values)?,
            }
            self.own.tallies.push(Tally {
                losses,
                counts,
                divided_by: divided_by.to_vec(),
                has_gradients,
                dtype,
            });
        }
        Ok(())
    }
}

fn counts_of(terms: &Terms) -> Vec<Count> {
    terms.iter().map(|(_, count)| *count).collect()
}
