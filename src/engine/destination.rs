//! The last stage of the gradient pipeline, which reduce-scatters each bucket and can gather the results at home.

use burn::tensor::DType;

use crate::comm::collective::{Addends, Communicator, DeviceSums, Handle, Sliced};
use crate::device::report::Content;
use crate::error::Error;
use crate::params::{Entry, Values};
use crate::util::tensor::cast;

/// Reduces the gradients of an update, one bucket of parameters at a time, and holds the results.
pub(crate) struct Destination<'a> {
    communicator: &'a dyn Communicator,
    entries: &'a [Entry],
    /// The type that the gradients are sent in, or `None` to send each in its own type.
    pub(crate) dtype: Option<DType>,
    /// Whether whole gradients are gathered on the model's own device, as `par_backward` needs for a plain optimizer.
    /// If not, each reduced slice stays on the device that will update that slice of the parameter.
    pub(crate) gathers: bool,
    /// The reduce-scatters that are under way.
    travelling: Vec<Handle<'a, Vec<Sliced<Addends>>>>,
    /// For each bucket, the reduced slices of its gradients, each on the device that updates that slice of the
    /// parameter.
    pub(crate) buckets: Vec<Vec<Sliced<Addends>>>,
    /// The whole gradients that have been gathered on the model's own device, each in its parameter's type.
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

    /// Starts the reduce-scatter of one bucket of gradients, and waits for it unless the communicator is asynchronous.
    pub(super) fn reduce(&mut self, bucket: DeviceSums) -> Result<(), Error> {
        let handle = self.communicator.reduce_scatter(bucket, self.dtype)?;
        self.travelling.push(handle);
        match self.communicator.is_asynchronous() {
            true => Ok(()),
            false => self.finish(),
        }
    }

    /// Waits for all reduce-scatters that have started. If `gathers` is set, it then gathers whole gradients on the
    /// model's own device.
    pub(super) fn finish(&mut self) -> Result<(), Error> {
        for handle in self.travelling.drain(..) {
            self.buckets.push(handle()?);
        }
        if self.gathers && !self.buckets.is_empty() {
            let slices = self.buckets.drain(..).flatten().collect();
            self.gather(slices)?;
        }
        Ok(())
    }

    /// Gathers the reduce-scattered `slices` into whole gradients on the model's own device, and keeps those
    /// in `totals`.
    pub(crate) fn gather(&mut self, slices: Vec<Sliced<Addends>>) -> Result<(), Error> {
        let total = |Sliced { slice, value }: Sliced<Addends>| {
            let value = cast(value.into_total(1.0)?, self.entries[slice.entry].dtype);
            Some(Sliced { slice, value })
        };
        let slices = slices.into_iter().filter_map(total).collect();
        for whole in self.communicator.gather(slices, Content::Gradients)?()? {
            self.totals[whole.index] = Some(whole.at_home());
        }
        Ok(())
    }

    /// Drops all gradients received so far, so that the reduction can start over.
    pub(super) fn reset(&mut self) {
        self.travelling.clear();
        self.buckets.clear();
        self.totals.fill(None);
    }
}
