//! The gradients of several batches, left on the replicas.
//!
//! Each batch is a transaction of its own, on a copy of the module, so running state moves from batch
//! to batch as in a loop on one device. Each replica adds to its own sums, and nothing is sent.

use burn::module::Module;
use burn::tensor::DType;

use super::tally::{Count, Tally};
use super::{
    ClosureId, Denominators, Engine, Loss, PerReplica, Pump, Rules, Side, Sink, Spread, Total,
    Transaction,
};
use crate::batch::{Gather, Scatter, Tracking};
use crate::collective::Sums;
use crate::error::Error;
use crate::runtime::Graphs;
use crate::store::Replicas;

/// What the batches of one update go by.
pub(crate) struct Training<'a, M> {
    pub(crate) engine: &'a Engine,
    /// Makes the module to train, with running state of its own.
    pub(crate) module: &'a dyn Fn() -> Result<M, Error>,
    pub(crate) replicas: &'a Replicas<M>,
    pub(crate) closure: ClosureId,
    /// The type that float inputs are cast to.
    pub(crate) float: Option<DType>,
    pub(crate) loss_scale: f64,
    /// With overlap, what takes the gradients while the last batch's backward pass runs.
    pub(crate) early: Option<(&'a Side, Sink<'a>)>,
}

pub(crate) struct Accumulated<M, O> {
    /// The module with the running state that the batches have left.
    pub(crate) module: M,
    pub(crate) outputs: Vec<O>,
    /// Added up, these are the gradients of all batches as one.
    pub(crate) sums: PerReplica<Sums>,
    pub(crate) loss: f64,
    /// Whether they have been taken early.
    pub(crate) is_pumped: bool,
}

impl<M: Module> Training<'_, M> {
    /// `batches` is not empty.
    pub(crate) fn accumulate<I: Scatter + Clone, O: Gather>(
        &mut self,
        batches: &[I],
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<Accumulated<M, O>, Error> {
        let first = match batches.len() {
            1 => Denominators::OfBatch,
            _ => Denominators::Unknown,
        };
        let (mut all, mut tallies) = self.pass(batches, &first, f)?;
        if batches.len() > 1 && tallies.iter().any(|tally| tally.counts.len() > 1) {
            let counted = denominators(&tallies)?;
            drop(all);
            (all, tallies) = self.pass(batches, &Denominators::Given(counted.clone()), f)?;
            if denominators(&tallies)? != counted {
                return Err(Error::loss(
                    "its counts changed between the two runs that `step_over` needs for a loss of \
                     several terms; draw random masks before the call, and pass them in the batch",
                ));
            }
        }
        let total = Total::of(&tallies)?;
        for (_, sums) in &mut all.sums {
            sums.divide(total.divisor * self.loss_scale);
        }
        all.loss = total.loss;
        self.engine.proven.lock().insert(self.closure);
        Ok(all)
    }

    fn pass<I: Scatter + Clone, O: Gather>(
        &mut self,
        batches: &[I],
        denominators: &Denominators,
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<(Accumulated<M, O>, Vec<Tally>), Error> {
        let module = (self.module)()?;
        let (mut outputs, mut sums, mut tallies) = (Vec::new(), Vec::new(), Vec::<Tally>::new());
        let mut is_pumped = false;
        for (index, batch) in batches.iter().cloned().enumerate() {
            let rules = Rules {
                loss_scale: self.loss_scale,
                denominators: denominators.clone(),
                ..self.engine.rules(Some(self.closure))
            };
            let model = (&module, self.replicas);
            let batch = (batch, Spread::Split);
            let (mut call, jobs) =
                Transaction::begin(self.engine, model, batch, Graphs::Separate, self.float)?;
            let placement = call.placement.clone();
            let early = self.early.as_mut().filter(|_| index + 1 == batches.len());
            let pump = early.map(|(side, sink)| Pump {
                engine: self.engine,
                placement: &placement,
                side,
                closure: self.closure,
                earlier: tallies.iter().map(|tally| tally.counts.clone()).collect(),
                loss_scale: self.loss_scale,
                sink: &mut **sink,
            });
            let learnt = call.learn(&module, (jobs, sums), (&rules, pump), f)?;
            outputs.push(call.gather(learnt.outputs, Tracking::Drop)?);
            call.commit(&module);
            (sums, is_pumped) = (learnt.sums, learnt.is_pumped);
            tallies.extend(learnt.tallies);
        }
        let all = Accumulated {
            module,
            outputs,
            sums,
            loss: f64::NAN,
            is_pumped,
        };
        Ok((all, tallies))
    }
}

fn denominators(tallies: &[Tally]) -> Result<Vec<f64>, Error> {
    let counts = tallies.iter().map(|tally| tally.counts.as_slice());
    Count::denominators(counts).map_err(Error::loss)
}
