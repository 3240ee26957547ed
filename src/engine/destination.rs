//! Where the gradient pipeline ends.

use std::sync::Arc;

use crate::collective::{Across, Division, RankedSums, reduce_to_home};
use crate::error::Error;
use crate::group::Call;
use crate::params::{Entry, Values};
use crate::report::{Content, Stage};
use crate::runtime::{Executor, HOME};
use crate::tensor::cast;

/// What takes the gradients of an update: all at once, or with overlap one bucket of parameters at a time.
pub(crate) trait Destination: Send {
    /// Takes sums that add up to the gradients of some parameters. They are on the ranks of the pipeline's executor.
    fn reduce(&mut self, sums: RankedSums) -> Result<(), Error>;

    /// Goes on with what it has been given, while the backward pass still runs.
    fn work_ahead(&mut self, _is_last: bool) -> Result<(), Error> {
        Ok(())
    }

    /// Forgets what it has been given, which will come again.
    fn reset(&mut self);
}

/// Leaves the gradients at home, for any optimizer.
pub(crate) struct AtHome<'a> {
    executor: Executor<'a>,
    entries: &'a [Entry],
    /// `None` if the process is alone.
    across: Option<Across<'a>>,
    totals: Values,
}

impl<'a> AtHome<'a> {
    pub(crate) fn new(executor: Executor<'a>, entries: &'a [Entry], call: &'a Call) -> Self {
        let across = (!call.is_alone()).then(|| {
            let division = Division::new(entries, call.size(), |_| true);
            Across::new(call, Arc::new(division), executor, entries)
        });
        Self {
            executor,
            entries,
            across,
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
        let with_entries = |all: Values| {
            all.into_iter()
                .enumerate()
                .filter_map(|(at, total)| Some((at, total?)))
        };
        let new = match &self.across {
            None => with_entries(reduce_to_home(self.executor, sums, self.entries)?).collect(),
            Some(across) => {
                let spans = with_entries(across.reduce_scatter(sums, None)?);
                let spans = spans.map(|(at, span)| (at, cast(span, self.entries[at].dtype)));
                across
                    .all_gather(Some(spans.collect()), Content::Gradients)?
                    .unwrap_or_default()
            }
        };
        for (entry, total) in new {
            self.totals[entry] = Some(total);
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.totals.fill(None);
    }
}
