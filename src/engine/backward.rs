//! One replica's backward passes.
//!
//! A loss of one term is differentiated as it is, and its gradients are weighted afterwards, so the
//! replicas need not wait for each other. Terms with different denominators have to be weighted
//! before the backward pass, which mixes them. So there the replicas first add up their counts.

use burn::module::Module;
use burn::tensor::{DType, Tensor};

use super::loss::{Term, check_single};
use super::overlap::Tap;
use super::tally::{Count, Tally};
use crate::batch::Shard;
use crate::collective::Sums;
use crate::compat::Watermark;
use crate::error::Error;
use crate::params::{Flat, cast, collect_gradients, widen};
use crate::runtime::{Graphs, Member, Topic};

/// What the replicas of one call go by.
pub(crate) struct Rules {
    pub(crate) since: Watermark,
    /// Whether to let every forward pass end before a backward pass starts. If a closure uses a
    /// tracked tensor from outside, burn merges the replicas' graphs, and a merge during a backward
    /// pass deadlocks. So a closure is run this way until it has succeeded once.
    pub(crate) is_careful: bool,
    /// What the gradients are multiplied by, so that small ones survive in f16.
    pub(crate) loss_scale: f64,
    pub(crate) denominators: Denominators,
}

/// What the terms of a loss are divided by, if it has several.
#[derive(Clone)]
pub(crate) enum Denominators {
    /// Their counts in this batch.
    OfBatch,
    /// Later batches will add to the counts, so the terms are counted and not differentiated.
    Unknown,
    Given(Vec<f64>),
}

pub(super) struct Backward<'a, M> {
    net: &'a M,
    member: &'a Member,
    rules: &'a Rules,
    /// The weight of all shards of the batch together.
    batch_weight: f64,
    /// The losses of the pieces that wait for the denominators.
    held: Vec<Vec<(Flat, Count)>>,
    pub(super) sums: Sums,
    tallies: Vec<Tally>,
    pub(super) pieces_left: usize,
    pub(super) tap: Option<&'a Tap>,
}

const HELD: &str = "a loss of several terms with counts of its own keeps the graphs of all \
    micro-batches until the counts are known, which saves no memory";

impl<'a, M: Module> Backward<'a, M> {
    pub(super) fn new(net: &'a M, member: &'a Member, rules: &'a Rules, batch_weight: f64) -> Self {
        Self {
            net,
            member,
            rules,
            batch_weight,
            held: Vec::new(),
            sums: Sums::default(),
            tallies: Vec::new(),
            pieces_left: 0,
            tap: None,
        }
    }

    /// Takes the loss of the next piece.
    pub(super) fn add(&mut self, mut terms: Vec<Term>, shard: &Shard<()>) -> Result<(), Error> {
        for term in &terms {
            check_single("loss", &term.value)?;
        }
        if self.rules.is_careful && self.tallies.is_empty() && self.held.is_empty() {
            self.member.await_forward_passes();
        }
        self.pieces_left -= 1;
        if terms.len() == 1 {
            return self.differentiate(terms.remove(0), shard);
        }

        // Waiting costs little, unless it means keeping the graphs of micro-batches.
        let is_in_pieces = self.member.rendezvous.graphs == Graphs::InPieces;
        let count = |term: &Term| Ok((term.value.clone(), self.count(term, shard)?));
        let counted = terms.iter().map(count).collect::<Result<_, Error>>()?;
        let known = match &self.rules.denominators {
            Denominators::OfBatch => (terms.iter())
                .map(|term| term.denominator(self.batch_weight))
                .collect(),
            Denominators::Unknown => return self.tally(counted, &[], false),
            Denominators::Given(given) => Some(given.clone()),
        };
        let known = known.filter(|_| is_in_pieces && self.held.is_empty());
        self.held.push(counted);
        known.map_or(Ok(()), |denominators| self.release(&denominators, false))
    }

    /// The replica's weighted gradients, and the loss of each piece.
    pub(super) fn finish(mut self) -> Result<(Sums, Vec<Tally>), Error> {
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
        self.drain(&[])?;
        Ok((self.sums, self.tallies))
    }

    /// The denominators of the losses that all replicas hold, and whether any leaves a term out.
    fn exchange_counts(&self, terms: usize) -> (Result<Vec<f64>, String>, bool) {
        let mut held = self.held.iter().flatten();
        let skips = !held.all(|(value, count)| is_differentiated(value, count));
        let own = (
            Vec::from_iter(self.held.iter().map(|terms| counts_of(terms))),
            skips,
        );
        self.member
            .exchange(Topic::Denominators(terms), own, |all| {
                let pieces = all.iter().flat_map(|(pieces, _)| pieces).map(Vec::as_slice);
                let is_uneven = all.iter().any(|(_, skips)| *skips);
                (Count::denominators(pieces), is_uneven)
            })
    }

    fn count(&self, term: &Term, shard: &Shard<()>) -> Result<Count, Error> {
        term.count(shard, &self.member.rendezvous.transport)
    }

    /// The backward pass of a loss of one term.
    fn differentiate(&mut self, term: Term, shard: &Shard<()>) -> Result<(), Error> {
        let (grads, count, weight) = match self.member.last_result() {
            None if self.last_tap().is_some() => match self.count(&term, shard)? {
                count if count.weight == 0.0 => {
                    (self.gradients(term.value.clone(), None)?, count, 0.0)
                }
                count => {
                    let tapped = Some((count.weight, &[vec![count]][..]));
                    (
                        self.gradients(term.value.clone(), tapped)?,
                        count,
                        count.weight,
                    )
                }
            },
            // Reading a weight waits for the device, so the backward pass is queued first.
            None => {
                let grads = self.gradients(term.value.clone(), None)?;
                self.count(&term, shard)
                    .map(|count| (grads, count, count.weight))?
            }
            // Through the shared statistics, the rows of a shard that is left out still have a part
            // in the other shards' losses. It joins the backward pass with no loss of its own.
            Some(shared) => match self.count(&term, shard)? {
                count if count.weight == 0.0 => {
                    (self.gradients(shared.sum() * 0.0, None)?, count, 1.0)
                }
                count => {
                    self.member.set_loss_weight(count.weight);
                    (
                        self.gradients(term.value.clone(), None)?,
                        count,
                        count.weight,
                    )
                }
            },
        };
        let has_gradients = grads.iter().any(Option::is_some);
        if weight > 0.0 {
            self.sums.add(grads, weight);
        }
        self.drain(&[vec![count]])?;
        self.tally(vec![(term.value, count)], &[], has_gradients)
    }

    /// One backward pass for all the losses that are held. It `is_uneven` if any replica leaves a
    /// term out of its own.
    fn release(&mut self, denominators: &[f64], is_uneven: bool) -> Result<(), Error> {
        let held = std::mem::take(&mut self.held);
        let terms = held.iter().flat_map(|terms| terms.iter().zip(denominators));
        let counted = terms.filter(|((value, count), _)| is_differentiated(value, count));
        let parts =
            counted.map(|((value, count), total)| widen(value.clone()) * (count.weight / total));
        // The other replicas wait for this one at every shared layer, whichever terms it has.
        let shared = self
            .member
            .last_result()
            .filter(|_| is_uneven)
            .map(|shared| (shared.sum() * 0.0).to_device(&self.member.endpoint.device));
        let parts: Vec<_> = parts.chain(shared).collect();
        let counts = Vec::from_iter(held.iter().map(|terms| counts_of(terms)));
        let grads = match parts.first().map(Tensor::dtype) {
            Some(dtype) => {
                let parts = parts.into_iter().map(|part| cast(part, dtype));
                self.gradients(Tensor::cat(parts.collect(), 0).sum(), Some((1.0, &counts)))?
            }
            None => Vec::new(),
        };
        let has_gradients = grads.iter().any(Option::is_some);
        self.sums.add(grads, 1.0);
        self.drain(&counts)?;
        (held.into_iter()).try_for_each(|terms| self.tally(terms, denominators, has_gradients))
    }

    /// The tap, once no more pieces will add to the sums.
    fn last_tap(&self) -> Option<&Tap> {
        self.tap
            .filter(|_| self.pieces_left == 0 && self.held.is_empty())
    }

    /// The counts of the pieces that have been tallied, and `more`.
    fn counts(&self, more: &[Vec<Count>]) -> Vec<Vec<Count>> {
        let tallied = self.tallies.iter().map(|tally| &tally.counts);
        tallied.chain(more).cloned().collect()
    }

    fn drain(&self, counts: &[Vec<Count>]) -> Result<(), Error> {
        (self.last_tap()).map_or(Ok(()), |tap| tap.drain(&self.sums, self.counts(counts)))
    }

    /// `tapped` has the weight of these gradients and the counts of their losses, if they may go early.
    fn gradients(
        &self,
        mut root: Flat,
        tapped: Option<(f64, &[Vec<Count>])>,
    ) -> Result<Vec<Option<Flat>>, Error> {
        if !root.is_tracked() {
            return Ok(Vec::new());
        }
        if self.rules.loss_scale != 1.0 {
            root = widen(root) * self.rules.loss_scale;
        }
        let listener = (self.last_tap().zip(tapped)).map(|(tap, (weight, counts))| {
            tap.listen(self.net, (&self.sums, weight), self.counts(counts))
        });
        Ok(collect_gradients(
            self.net,
            self.rules.since.backward(root, listener)?,
        ))
    }

    fn tally(
        &mut self,
        terms: Vec<(Flat, Count)>,
        divided_by: &[f64],
        has_gradients: bool,
    ) -> Result<(), Error> {
        let (values, counts): (Vec<_>, _) = terms.into_iter().unzip();
        let dtype = values[0].dtype();
        let wide = if dtype == DType::F64 {
            dtype
        } else {
            DType::F32
        };
        let mut values: Vec<_> =
            (values.into_iter().map(|v| cast(v.without_autodiff(), wide))).collect();
        let values = match values.len() {
            1 => values.remove(0),
            _ => Tensor::cat(values, 0),
        };
        let Member {
            rendezvous,
            endpoint,
            ..
        } = self.member;
        self.tallies.push(Tally {
            losses: rendezvous
                .transport
                .read_from(values, endpoint)?
                .iter()
                .collect(),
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
