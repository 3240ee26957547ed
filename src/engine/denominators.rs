//! What the loss and its gradients are divided by, so that shards of any sizes give one device's answer.
//!
//! Each piece of each shard reports a *count* for each term of its loss. A term's *denominator* is the
//! sum of its counts over the whole update.

use burn::tensor::DType;
use serde::{Deserialize, Serialize};

use super::loss::{Term, check_single};
use crate::device::transport::Transport;
use crate::engine::batch::Shard;
use crate::error::Error;

/// How many items, such as rows or tokens, one loss term of one micro-batch is a mean over, and whether the term is a
/// sum instead.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Count {
    pub(crate) weight: f64,
    pub(super) is_sum: bool,
}

impl Count {
    /// Returns the denominator of each loss term: its number of items summed over all micro-batches (`pieces`), or 1
    /// for a `Loss::sum`.
    pub(crate) fn denominators<'a>(
        mut pieces: impl Iterator<Item = &'a Vec<Self>>,
    ) -> Result<Vec<f64>, Error> {
        let mut totals = pieces.next().cloned().unwrap_or_default();
        for counts in pieces {
            if counts.len() != totals.len() {
                return Err(Error::loss(format!(
                    "one shard returned {} terms and another {}; return the same terms from all, \
                     with a count of 0 where there is nothing to count",
                    totals.len(),
                    counts.len()
                )));
            }
            for (total, count) in totals.iter_mut().zip(counts) {
                if total.is_sum != count.is_sum {
                    return Err(Error::loss(
                        "one shard returned `Loss::sum` and another a mean; return the same kind \
                         from all",
                    ));
                }
                total.weight += count.weight;
            }
        }
        let denominator = |total: &Self| if total.is_sum { 1.0 } else { total.weight };
        Ok(totals.iter().map(denominator).collect())
    }
}

/// The loss of one shard or micro-batch: each term's value, and how many items it is a mean over.
#[derive(Serialize, Deserialize)]
pub(crate) struct Tally {
    pub(crate) losses: Vec<f64>,
    pub(super) counts: Vec<Count>,
    /// The denominators that were applied before the backward pass. It is empty unless the loss has several terms.
    pub(super) divided_by: Vec<f64>,
    pub(super) has_gradients: bool,
    pub(super) dtype: DType,
}

impl Tally {
    /// Reads each loss term's value and number of items, for a loss that is only evaluated, without a backward pass.
    pub(crate) fn read(
        terms: &[Term],
        shard: &Shard<()>,
        transport: &Transport,
    ) -> Result<Self, Error> {
        let read = |term: &Term| {
            check_single("loss", &term.value)?;
            let loss = transport.read_number(term.value.clone(), &shard.endpoint)?;
            Ok((loss, term.count(shard, transport)?))
        };
        let (losses, counts) = terms.iter().map(read).collect::<Result<_, Error>>()?;
        Ok(Self {
            losses,
            counts,
            divided_by: Vec::new(),
            has_gradients: true,
            dtype: terms.first().map_or(DType::F32, |term| term.value.dtype()),
        })
    }
}

/// The loss of the whole batch.
pub(crate) struct Total {
    pub(crate) loss: f64,
    /// The number that the summed gradients must still be divided by.
    pub(crate) divisor: f64,
    pub(crate) dtype: DType,
}

impl Total {
    /// Returns the number to divide the summed gradients by. It is 1 for a loss of several terms, since those were
    /// divided before the backward pass.
    pub(super) fn divisor(denominators: &[f64]) -> f64 {
        match denominators {
            [only] => *only,
            _ => 1.0,
        }
    }

    /// Combines the losses of all shards and micro-batches (`tallies`) into the loss of the whole batch. If there are
    /// none, the loss is 0 and the gradients' divisor 1.
    pub(crate) fn of(tallies: &[Tally]) -> Result<Self, Error> {
        let denominators = Count::denominators(tallies.iter().map(|tally| &tally.counts))?;
        let differs = |(used, total): (&f64, &f64)| (used - total).abs() > 1e-9 * total;
        let is_misdivided = |tally: &Tally| tally.divided_by.iter().zip(&denominators).any(differs);
        if tallies.iter().any(is_misdivided) {
            return Err(Error::loss(
                "a term is a `Loss::mean` in one micro-batch and has a count in another; return the \
                 same kind from all",
            ));
        }
        let is_counted = |tally: &&Tally| tally.counts.iter().any(|count| count.weight > 0.0);
        let mut counted = tallies.iter().filter(is_counted).peekable();
        if counted.peek().is_some() && !counted.any(|tally| tally.has_gradients) {
            return Err(unconnected());
        }

        let mut loss = 0.0;
        for Tally { losses, counts, .. } in tallies {
            let terms = losses.iter().zip(counts).zip(&denominators);
            for ((value, count), total) in terms.filter(|((_, count), _)| count.weight > 0.0) {
                loss += value * (count.weight / total);
            }
        }
        Ok(Self {
            loss,
            divisor: Self::divisor(&denominators),
            dtype: tallies.first().map_or(DType::F32, |tally| tally.dtype),
        })
    }
}

pub(crate) fn unconnected() -> Error {
    Error::loss(
        "it depends on no trainable parameter; compute it with the module that the closure \
         receives, and do not detach it",
    )
}
