//! Gradient accumulation: several batches in one update.
//!
//! Each batch is a transaction of its own, on a copy of the module, so running state moves from batch
//! to batch as in a loop on one device. Each replica adds to its own sums, and no gradient is sent.
//!
//! In a group, the batches with the same index in all processes form one batch. A process that has no batch of that
//! index still takes part in the collectives, without rows.

use std::sync::atomic::Ordering::Relaxed;

use burn::module::Module;
use burn::tensor::DType;

use super::backward::Denominators;
use super::denominators::Count;
use super::loss::{Loss, closure_id};
use super::pipeline::Accumulator;
use super::running_state::{NewState, Packed};
use super::transaction::{Setup, Transaction};
use crate::compat::free_dead_graphs;
use crate::device::report::Stage;
use crate::engine::batch::{Gather, Scatter};
use crate::engine::runtime::Graphs;
use crate::engine::weights::WeightCache;
use crate::error::Error;
use crate::params::visited_tensors;

impl Accumulator<'_> {
    /// Runs `f` and its backward pass on each of `batches`, and accumulates the gradients. Returns the module with the
    /// running state that the batches have left, and the output of each batch.
    ///
    /// `module` makes the module to train, with running state of its own and its weights in `compute_dtype`.
    pub(crate) fn add_batches<M: Module, I: Scatter + Clone, O: Gather>(
        &mut self,
        module: &dyn Fn() -> Result<M, Error>,
        cache: &WeightCache<M>,
        compute_dtype: Option<DType>,
        batches: &[I],
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<(M, Vec<O>), Error> {
        let (engine, placement) = (&self.pipeline.engine, &self.pipeline.placement);
        let agreement = self.pipeline.agreement;
        let closure = agreement.closure.unwrap_or(closure_id(f));
        let setup = Setup::new(closure, Graphs::Separate, compute_dtype);
        let count = agreement.batches();
        let run_each = |all: &mut Self| {
            all.clear();
            let (module, mut outputs) = (module()?, Vec::new());
            if engine.awaits_weights.load(Relaxed) {
                drop(visited_tensors(&module));
            }
            for index in 0..count {
                let is_last = index + 1 == count;
                let Some(batch) = batches.get(index).cloned() else {
                    all.sit_out(&module, is_last)?;
                    continue;
                };
                let (mut call, jobs) = Transaction::begin(engine, &module, cache, batch, setup)?;
                call.join(agreement, index)?;
                outputs.push(all.add_batch(&mut call, &module, jobs, is_last, f)?);
                call.commit(&module);
                if all.is_only_counting() {
                    free_dead_graphs(&placement.topology.home().device);
                }
            }
            all.end_batches().map(|()| (module, outputs))
        };
        if count > 1 {
            self.rules.denominators = Denominators::Unknown;
        }
        let (coupling, layout) = (&engine.coupling, &placement.layout);
        let mut first = match agreement.call.is_alone() {
            true => coupling.retry(closure, layout, || run_each(self))?,
            false => run_each(self)?,
        };
        if self.needs_weights {
            engine.awaits_weights.store(true, Relaxed);
            first = run_each(self)?;
        }
        if !self.is_only_counting() {
            return Ok(first);
        }
        // A loss of several terms needs each term's total number of items before any backward pass. The first run of
        // the batches only found those denominators, so a second run computes the gradients.
        let counted = self.denominators()?;
        drop(first);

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

    /// Whether this run of the batches skips the backward passes, and only finds the denominators of a loss that has
    /// several terms.
    fn is_only_counting(&self) -> bool {
        matches!(self.rules.denominators, Denominators::Unknown)
            && self.tallies.iter().any(|tally| tally.counts.len() > 1)
    }

    /// Takes part in the collectives of a batch for which this process has no rows, and writes the running state that
    /// the other processes computed to `module`.
    fn sit_out<M: Module>(&mut self, module: &M, is_last: bool) -> Result<(), Error> {
        self.contribute(&[], is_last, |none| Ok(((), none)))?;
        let (mesh, placement) = (&self.pipeline.engine.mesh, &self.pipeline.placement);
        let (call, unchanged) = (&self.pipeline.agreement.call, NewState::default());
        let blended = mesh.compute(Stage::Reduce, &placement.topology.devices, || {
            let state = unchanged.blend_in_group(call, 0, module, placement, &mesh.transport)?;
            Ok(state.map(Packed::unpack))
        })?;
        if let Some((_, state)) = blended {
            state.write_to(module);
        }
        Ok(())
    }

    fn denominators(&self) -> Result<Vec<f64>, Error> {
        Count::denominators(self.tallies.iter().map(|tally| &tally.counts))
    }
}
