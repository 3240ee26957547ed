//! Where the gradient pipeline ends.

use crate::collective::{RankedSums, reduce_to_home};
use crate::error::Error;
use crate::params::{Entry, Values};
use crate::report::Stage;
use crate::runtime::{Executor, HOME};

/// What takes the gradients of an update: all at once, or with overlap one bucket of parameters at a time.
pub(crate) trait Destination: Send {
    /// Takes sums that add up to the gradients of some parameters. They are on the ranks of the pipeline's executor.
    fn reduce(&mut self, sums: RankedSums) -> Result<(), Error>;

    /// Goes on with what it has been given, while the backward pass still runs.
    fn work_ahead(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// Forgets what it has been given, which will come again.
    fn reset(&mut self);
}

/// Leaves the gradients at home, for any optimizer.
pub(crate) struct AtHome<'a> {
    executor: Executor<'a>,
    entries: &'a [Entry],
    totals: Values,
}

impl<'a> AtHome<'a> {
    pub(crate) fn new(executor: Executor<'a>, entries: &'a [Entry]) -> Self {
        Self {
            executor,
            entries,
            totals: vec![None; entries.len()],
        }
    }

    pub(crate) fn finish(self) -> Result<Values, Error> {
        let Executor { mesh, topology, .. } = self.executor;
        mesh.compute(Stage::Reduce, &topology.ranks[..=HOME], || Ok(self.totals))
    }
}

impl Destination for AtHome<'_> {
    fn reduce(&mut self, sums: RankedSums) -> Result<(), Error> {
        let new = reduce_to_home(self.executor, sums, self.entries)?;
        for (total, new) in self.totals.iter_mut().zip(new) {
            *total = new.or(total.take());
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.totals.fill(None);
    }
}
