//! Where the gradient pipeline ends.

use burn::tensor::DType;

use crate::comm::collective::{Addends, Communicator, Handle, RankedSums, Share};
use crate::device::report::Content;
use crate::error::Error;
use crate::params::{Entry, Values};
use crate::util::tensor::cast;

/// What takes the gradients of an update, one bucket of parameters at a time.
pub(crate) struct Destination<'a> {
    communicator: &'a dyn Communicator,
    entries: &'a [Entry],
    /// The type that the gradients travel in, if that is not their own.
    pub(crate) dtype: Option<DType>,
    /// Whether whole gradients are put together in `totals`, as `par_backward` needs for a plain optimizer. If not,
    /// each part stays in `buckets`, on the device that will update it.
    pub(crate) gathers: bool,
    /// The reduce-scatters that are under way.
    travelling: Vec<Handle<'a, Vec<Share<Addends>>>>,
    /// The gradients that are with their owners.
    pub(crate) buckets: Vec<Vec<Share<Addends>>>,
    /// The whole gradients that are at home, in their entries' types.
    pub(crate) totals: Values,
}

impl<'a> Destination<'a> {
    pub(crate) fn new(communicator: &'a dyn Communicator, entries: &'a [Entry]) -> Self {
        Self {
            communicator,
            entries,
            dtype: None,
            gathers: false,
            travelling: Vec::new(),
            buckets: Vec::new(),
            totals: vec![None; entries.len()],
        }
    }

    /// Takes sums that add up to the gradients of some parameters.
    pub(super) fn reduce(&mut self, bucket: RankedSums) -> Result<(), Error> {
        let handle = self.communicator.reduce_scatter(bucket, self.dtype)?;
        self.travelling.push(handle);
        match self.communicator.is_asynchronous() {
            true => Ok(()),
            false => self.finish(),
        }
    }

    /// Waits until all buckets so far have arrived.
    pub(super) fn finish(&mut self) -> Result<(), Error> {
        for handle in self.travelling.drain(..) {
            self.buckets.push(handle()?);
        }
        if self.gathers && !self.buckets.is_empty() {
            let shares = self.buckets.drain(..).flatten().collect();
            self.gather(shares)?;
        }
        Ok(())
    }

    /// Puts the whole gradients that `shares` are parts of among the totals.
    pub(crate) fn gather(&mut self, shares: Vec<Share<Addends>>) -> Result<(), Error> {
        let total = |Share { part, value }: Share<Addends>| {
            let value = cast(value.into_total(1.0)?, self.entries[part.entry].dtype);
            Some(Share { part, value })
        };
        let shares = shares.into_iter().filter_map(total).collect();
        for whole in self.communicator.gather(shares, Content::Gradients)?()? {
            self.totals[whole.index] = Some(whole.at_home());
        }
        Ok(())
    }

    /// Forgets what it has been given, which will come again.
    pub(super) fn reset(&mut self) {
        self.travelling.clear();
        self.buckets.clear();
        self.totals.fill(None);
    }
}
