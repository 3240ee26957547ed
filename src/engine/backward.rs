//! One replica's backward passes.
//!
//! A loss of one term is differentiated as it is, and its gradients are weighted afterwards, so the replicas need not
//! wait for each other. Terms with different denominators have to be weighted before the backward pass, which mixes
//! them. So for a loss of several terms, the replicas first add up their counts.

use std::sync::atomic::Ordering::Relaxed;

use burn::module::Module;
use burn::tensor::Tensor;

use super::denominators::{Count, Tally};
use super::loss::{Loss, Term, check_single};
use super::overlap::{Contribution, GradientHook, warn_of_no_overlap};
use crate::compat::{CopiedWeights, Kind, Mute, Probes, Watermark, WideLookups, cat};
use crate::engine::batch::{Gather, Shard};
use crate::engine::runtime::{Graphs, Member, Topic};
use crate::error::Error;
use crate::params::collect_gradients;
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
    /// The point in autodiff's history at which the current batch began.
    pub(super) since: Watermark,
    /// The total weight of the shards of the current batch.
    pub(super) batch_weight: f64,
}

/// Where the denominators come from, for a loss of several terms.
#[derive(Clone)]
pub(super) enum Denominators {
    /// Each term is divided by the sum of its counts in the current batch.
    OfBatch,
    /// Later batches will add to the counts, so the terms are counted and not differentiated.
    Unknown,
    Given(Vec<f64>),
}

/// The value that a training closure returns for one piece of a shard, from which the gradients are computed.
pub(crate) trait Objective {
    type Output: Gather;

    /// Runs on the replica's thread just before the user's closure is called on a piece.
    fn begin(_member: &Member, _shard: &Shard<()>) {}

    fn differentiate<M: Module>(
        self,
        backward: &mut Backward<'_, M>,
        shard: &Shard<()>,
    ) -> Result<Self::Output, Error>;
}

impl<O: Gather> Objective for Loss<O> {
    type Output = O;

    fn differentiate<M: Module>(
        self,
        backward: &mut Backward<'_, M>,
        shard: &Shard<()>,
    ) -> Result<O, Error> {
        backward.add_loss(self.terms, shard).map(|()| self.output)
    }
}

pub(crate) struct Backward<'a, M> {
    net: &'a M,
    member: &'a Member,
    rules: &'a Rules,
    pieces_left: usize,
    /// The loss terms of each piece whose backward pass is put off until the denominators are known.
    held: Vec<Vec<(Flat, Count)>>,
    own: &'a mut Contribution,
}

/// The weight that the gradients of one backward pass have in the update.
#[derive(Clone, Copy)]
enum PassWeight<'a> {
    /// The gradients' `weight` and their losses' `counts` are known in advance, so buckets can be sent during the pass.
    Known {
        weight: f64,
        counts: &'a [Vec<Count>],
    },
    /// The weight is read from the device only after the backward pass has been queued.
    Later,
    /// The shard's own loss counts for nothing, and the pass only carries the other shards' gradients through its rows.
    OthersOnly,
}

const HELD: &str = "a loss of several terms with counts of its own keeps the graphs of all \
    micro-batches until the counts are known, which saves no memory";

impl<'a, M: Module> Backward<'a, M> {
    pub(super) fn new(
        net: &'a M,
        pieces: usize,
        member: &'a Member,
        rules: &'a Rules,
        own: &'a mut Contribution,
    ) -> Self {
        Self {
            net,
            member,
            rules,
            pieces_left: pieces,
            held: Vec::new(),
            own,
        }
    }

    /// Adds `grads`, which the model's own code has computed for a loss that is a mean over the rows of `shard`.
    #[cfg(feature = "train")]
    pub(crate) fn add_gradients(&mut self, grads: burn::optim::GradientsParams, shard: &Shard<()>) {
        // A shard of weight 0 is left out, unless the others' losses reach its rows through shared statistics.
        let is_reached = shard.weight == 0.0 && self.member.last_result().is_some();
        let weight = if is_reached { 1.0 } else { shard.weight };
        self.own
            .sums
            .add(crate::params::take_gradients(self.net, grads), weight);
        self.own.tallies.push(Tally {
            losses: Vec::new(),
            counts: vec![Count {
                weight: shard.weight,
                is_sum: false,
            }],
            divided_by: Vec::new(),
            has_gradients: true,
            dtype: burn::tensor::DType::F32,
        });
    }

    /// Differentiates the loss of the next piece, or holds it until its denominators are known.
    fn add_loss(&mut self, mut terms: Vec<Term>, shard: &Shard<()>) -> Result<(), Error> {
        for term in &terms {
            check_single("loss", &term.value)?;
        }
        if self.rules.is_careful && self.own.tallies.is_empty() && self.held.is_empty() {
            self.member.await_forward_passes();
        }
        self.pieces_left -= 1;
        if terms.len() == 1 {
            return self.differentiate(terms.remove(0), shard);
        }

        // Holding a loss until the counts are exchanged costs little, unless it keeps the graphs of micro-batches
        // alive. So only micro-batches use denominators that are known in advance.
        let is_in_pieces = self.member.rendezvous.graphs == Graphs::InPieces;
        let count = |term: &Term| Ok((term.value.clone(), self.count(term, shard)?));
        let counted = terms.iter().map(count).collect::<Result<_, Error>>()?;
        let known = match &self.rules.denominators {
            Denominators::OfBatch => (terms.iter())
                .map(|term| term.denominator(self.rules.batch_weight))
                .collect(),
            Denominators::Unknown => return self.tally(counted, &[], false),
            Denominators::Given(given) => Some(given.clone()),
        };
        let known = known.filter(|_| is_in_pieces && self.held.is_empty());
        self.held.push(counted);
        known.map_or(Ok(()), |denominators| self.release(&denominators, false))
    }

    /// Differentiates the losses that were held for their denominators, and sends any remaining buckets to the reducer.
    pub(super) fn finish(mut self) -> Result<(), Error> {
        if let Some(first) = self.held.first() {
            if self.held.len() > 1 {
                self.member.rendezvous.transport.meter.warn(HELD);
            }
            let (of_batch, is_uneven) = self.exchange_counts(first.len());
            let of_batch = of_batch.map_err(Error::loss)?;
            match &self.rules.denominators {
                Denominators::Given(given) => self.release(given, is_uneven)?,
                _ => self.release(&of_batch, is_uneven)?,
            }
        }
        keep_heap(self.own.sums.largest_bytes());
        self.drain(&[])
    }

    /// Exchanges the counts of the held losses with all replicas. Returns each term's denominator, and whether any
    /// replica leaves a term out of its backward pass.
    fn exchange_counts(&self, terms: usize) -> (Result<Vec<f64>, String>, bool) {
        let mut held = self.held.iter().flatten();
        let skips = !held.all(|(value, count)| is_differentiated(value, count));
        let own = (
            Vec::from_iter(self.held.iter().map(|terms| counts_of(terms))),
            skips,
        );
        self.member
            .exchange_in_group(Topic::Denominators(terms), own, |all| {
                let pieces = all.iter().flat_map(|(pieces, _)| pieces).map(Vec::as_slice);
                let is_uneven = all.iter().any(|(_, skips)| *skips);
                (Count::denominators(pieces), is_uneven)
            })
    }

    fn count(&self, term: &Term, shard: &Shard<()>) -> Result<Count, Error> {
        term.count(shard, &self.member.rendezvous.transport)
    }

    /// Runs the backward pass of a loss that has one term, and adds the weighted gradients to the replica's sums.
    fn differentiate(&mut self, term: Term, shard: &Shard<()>) -> Result<(), Error> {
        let loss = term.value.clone();
        let shared = self.member.last_result();
        // Reading a count waits for the device, so the backward pass is queued first unless the pass needs the count.
        let needs_count = shared.is_some()
            || self.last_hook().is_some()
            || !self.member.fetched_weights().is_empty();
        let queued = (!needs_count)
            .then(|| self.gradients(loss.clone(), PassWeight::Later))
            .transpose()?;
        let count = self.count(&term, shard)?;
        self.member.set_loss_weight(if count.weight > 0.0 {
            count.weight
        } else {
            1.0
        });
        let (grads, weight) = match (queued, shared) {
            (Some(grads), _) => (grads, count.weight),
            // A shard of weight 0 still affects the other shards' losses through `SyncBatchNorm`'s statistics. So the
            // shard runs a backward pass too, in which its own loss counts for nothing.
            (None, Some(shared)) if count.weight == 0.0 => {
                let mut root = self.zero_through(shared);
                if loss.is_tracked() && (self.mute().is_some() || self.is_finite(&loss)?) {
                    root = cast(root, loss.dtype()) + loss * 0.0;
                }
                (self.gradients(root, PassWeight::OthersOnly)?, 1.0)
            }
            (None, _) => {
                let pass = PassWeight::Known {
                    weight: count.weight,
                    counts: &[vec![count]],
                };
                (self.gradients(loss, pass)?, count.weight)
            }
        };
        let has_gradients = grads.iter().any(Option::is_some);
        self.own.sums.add(grads, weight);
        self.drain(&[vec![count]])?;
        self.tally(vec![(term.value, count)], &[], has_gradients)
    }

    /// Runs one backward pass for all held losses, with each term weighted by its count over its denominator.
    /// `is_uneven` says that some replica leaves a term out of its pass.
    fn release(&mut self, denominators: &[f64], is_uneven: bool) -> Result<(), Error> {
        let held = std::mem::take(&mut self.held);
        let terms = held.iter().flat_map(|terms| terms.iter().zip(denominators));
        let mut parts = Vec::new();
        for ((value, count), total) in
            terms.filter(|((value, _), total)| value.is_tracked() && **total > 0.0)
        {
            // A term with a count of 0 is kept, so that the parameters which only it reaches get a gradient of zero.
            // The term is dropped if it is not finite, since it would spread NaN.
            if count.weight > 0.0 || self.is_finite(value)? {
                parts.push(widen(value.clone()) * (count.weight / total));
            }
        }
        // The other replicas wait for this replica at every `SyncBatchNorm`, so its backward pass must reach them all.
        let shared = self.member.last_result().filter(|_| is_uneven);
        parts.extend(shared.map(|shared| self.zero_through(shared)));
        let counts = Vec::from_iter(held.iter().map(|terms| counts_of(terms)));
        let grads = match parts.first().map(Tensor::dtype) {
            Some(dtype) => {
                let parts = parts.into_iter().map(|part| cast(part, dtype));
                let pass = PassWeight::Known {
                    weight: 1.0,
                    counts: &counts,
                };
                self.gradients(Tensor::cat(parts.collect(), 0).sum(), pass)?
            }
            None => Vec::new(),
        };
        let has_gradients = grads.iter().any(Option::is_some);
        self.own.sums.add(grads, 1.0);
        self.drain(&counts)?;
        (held.into_iter()).try_for_each(|terms| self.tally(terms, denominators, has_gradients))
    }

    /// Returns a loss of zero whose backward pass reaches every exchange among the replicas, up to the exchange that
    /// produced `shared`.
    fn zero_through(&self, shared: Tensor<2>) -> Flat {
        (shared.sum() * 0.0).to_device(&self.member.endpoint.device)
    }

    fn is_finite(&self, loss: &Flat) -> Result<bool, Error> {
        let (transport, own) = (&self.member.rendezvous.transport, &self.member.endpoint);
        transport.read_number(loss.clone(), own).map(f64::is_finite)
    }

    /// Returns a probe that keeps this shard's own loss out of a backward pass, even if that loss is NaN. Returns
    /// `None` on a back end that is enabled only on burn, and not on this crate.
    fn mute(&self) -> Option<Mute> {
        let exchange = self.member.notes.lock().last_exchange?;
        Mute::new(self.net, exchange)
    }

    /// Returns the overlap hook, but only once no later piece will add to this replica's gradients.
    fn last_hook(&self) -> Option<&GradientHook> {
        self.own
            .hook
            .as_ref()
            .filter(|_| self.pieces_left == 0 && self.held.is_empty())
    }

    /// Returns the loss counts of the pieces that are already recorded, followed by `more`.
    fn counts(&self, more: &[Vec<Count>]) -> Vec<Vec<Count>> {
        let tallied = self.own.tallies.iter().map(|tally| &tally.counts);
        tallied.chain(more).cloned().collect()
    }

    fn drain(&self, counts: &[Vec<Count>]) -> Result<(), Error> {
        (self.last_hook()).map_or(Ok(()), |hook| {
            hook.drain(&self.own.sums, self.counts(counts))
        })
    }

    /// Runs the backward pass from `root`, and returns the gradient of each entry of the module.
    fn gradients(&self, mut root: Flat, pass: PassWeight<'_>) -> Result<Vec<Option<Flat>>, Error> {
        let (weight, early) = match pass {
            PassWeight::Known { weight, counts } => {
                (weight, (weight > 0.0).then_some((weight, counts)))
            }
            PassWeight::Later | PassWeight::OthersOnly => (1.0, None),
        };
        if !root.is_tracked() {
            return Ok(Vec::new());
        }
        if self.rules.loss_scale != 1.0 {
            root = widen(root) * self.rules.loss_scale;
        }
        // A backward pass that waits for other replicas sends no buckets early: the hook could stall the pass, and the
        // pass's exchanges must not run at the same time as the reducer's.
        let waits = self.member.last_result().is_some();
        let early = early.filter(|_| !waits);
        if self.own.hook.is_some() && waits {
            warn_of_no_overlap(
                &self.member.rendezvous.transport,
                "the replicas wait for each other in the backward pass",
            );
        }
        let listener = (self.last_hook().zip(early)).map(|(hook, (weight, counts))| {
            hook.listen(self.net, &self.own.sums, weight, self.counts(counts))
        });
        let lookups = self
            .member
            .compute_dtype()
            .filter(|dtype| is_half(*dtype))
            .map(|_| WideLookups::new(self.net, self.member.fetched_weights()));
        let aside = lookups.as_ref().map(|lookups| lookups.aside.clone());
        let copies = CopiedWeights::new(self.net, self.member.fetched_weights());
        let has_copy = copies.as_ref().map(|copies| copies.found.clone());
        let probes = Probes {
            listener,
            lookups,
            looks_ahead: waits,
            mute: matches!(pass, PassWeight::OthersOnly)
                .then(|| self.mute())
                .flatten(),
            copies,
        };
        self.member.notes.lock().sum_weight = Some(weight);
        let grads = self.rules.since.backward(root, probes);
        self.member.notes.lock().sum_weight = None;
        self.member.notes.lock().needs_weights |= has_copy.is_some_and(|it| it.load(Relaxed));
        let mut grads = collect_gradients(self.net, grads?);
        for (entry, grad) in aside
            .map(|aside| std::mem::take(&mut *aside.lock()))
            .unwrap_or_default()
        {
            grads[entry] = Some(grad);
        }
        Ok(grads)
    }

    fn tally(
        &mut self,
        terms: Vec<(Flat, Count)>,
        divided_by: &[f64],
        has_gradients: bool,
    ) -> Result<(), Error> {
        let (values, counts): (Vec<_>, _) = terms.into_iter().unzip();
        let dtype = values[0].dtype();
        let plain = |value: Flat| cast(value.without_autodiff(), wide(dtype));
        let values = cat(values.into_iter().map(plain).collect());
        let transport = &self.member.rendezvous.transport;
        let own = &self.member.endpoint;
        let mut losses = Vec::new();
        match own.kind {
            Kind::Cuda => self.own.unread.push(values),
            _ => losses.extend(transport.read_from(values, own)?.iter::<f64>()),
        }
        self.own.tallies.push(Tally {
            losses,
            counts,
            divided_by: divided_by.to_vec(),
            has_gradients,
            dtype,
        });
        Ok(())
    }
}

fn is_differentiated(value: &Flat, count: &Count) -> bool {
    count.weight > 0.0 && value.is_tracked()
}

fn counts_of(terms: &[(Flat, Count)]) -> Vec<Count> {
    terms.iter().map(|(_, count)| *count).collect()
}
