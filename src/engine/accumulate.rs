//! Several batches in one update.
//!
//! Each batch is a transaction of its own, on a copy of the module, so running state moves from batch
//! to batch as in a loop on one device. Each replica adds to its own sums, and nothing is sent.

use burn::module::Module;
use burn::tensor::DType;

use super::backward::Denominators;
use super::denominators::Count;
use super::loss::Loss;
use super::pipeline::Accumulator;
use super::plan::Spread;
use super::transaction::Transaction;
use crate::batch::{Gather, Scatter};
use crate::error::Error;
use crate::runtime::Graphs;
use crate::weights::WeightCache;

impl Accumulator<'_> {
    /// `module` makes the module to train, with running state of its own. Float inputs are cast to `float`.
    /// This gives the module with the running state that `batches` have left, and the output of each.
    pub(crate) fn add_batches<M: Module, I: Scatter + Clone, O: Gather>(
        &mut self,
        (module, cache): (&dyn Fn() -> Result<M, Error>, &WeightCache<M>),
        float: Option<DType>,
        batches: &[I],
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<(M, Vec<O>), Error> {
        let engine = &self.pipeline.engine;
        let run_each = |all: &mut Self| {
            let (module, mut outputs) = (module()?, Vec::new());
            for (index, batch) in batches.iter().cloned().enumerate() {
                let (model, batch) = ((&module, cache), (batch, Spread::Split));
                let (mut call, jobs) =
                    Transaction::begin(engine, model, batch, Graphs::Separate, float)?;
                let is_last = index + 1 == batches.len();
                outputs.push(all.add_batch((&mut call, &module), jobs, is_last, f)?);
                call.commit(&module);
            }
            Ok((module, outputs))
        };
        if batches.len() > 1 {
            self.rules.denominators = Denominators::Unknown;
        }
        let first = run_each(self)?;
        if batches.len() == 1 || self.tallies.iter().all(|tally| tally.counts.len() <= 1) {
            return Ok(first);
        }
        // A loss of several terms has only been counted so far.
        let counted = self.denominators()?;
        drop(first);
        self.clear();
        self.rules.denominators = Denominators::Given(counted.clone());
        let second = run_each(self)?;
        if self.denominators()? != counted {
            return Err(Error::loss(
                "its counts changed between the two runs that `step_over` needs for a loss of \
                 several terms; draw random masks before the call, and pass them in the batch",
            ));
        }
        Ok(second)
    }

    fn denominators(&self) -> Result<Vec<f64>, Error> {
        let counts = self.tallies.iter().map(|tally| tally.counts.as_slice());
        Count::denominators(counts).map_err(Error::loss)
    }
}
