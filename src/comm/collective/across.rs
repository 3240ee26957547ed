//! The communicator of a group, whose processes exchange through host memory.
//!
//! A process adds up its own replicas first. Each slice then goes straight to the process that needs it, and sums are
//! made in the order of the processes.

use std::collections::{BTreeMap, BTreeSet};

use burn::tensor::{DType, TensorData};

use super::communicator::{Communicator, Handle, NewWeights, Sliced, Updated};
use super::late::LateGather;
use super::local::Local;
use super::partial::{Addends, DeviceSums, Partial};
use super::partition::Slice;
use super::reduce_scatter::Summand;
use crate::comm::group::{Call, Payload};
use crate::device::report::Content;
use crate::device::transport::Transport;
use crate::device::{Endpoint, HOME};
use crate::error::Error;
use crate::util::bytes::concatenate;
use crate::util::heap::keep_heap;
use crate::util::tensor::Flat;

const GRADIENTS: &str = "its gradients";
const SLICES: &str = "the results of its gradients";

pub(super) struct Across<'a> {
    pub(super) call: &'a Call,
    pub(super) transport: &'a Transport,
    pub(super) local: Local<'a>,
    /// Whether the all-gather of new weights runs on into the next forward pass, rather than end within the step.
    pub(super) overlaps: bool,
}

/// The header sent with one process's gradient for a parameter slice: which slice, its scale factor and its weight.
type TermLabel = Sliced<Partial<()>>;

impl Communicator for Across<'_> {
    fn reduce_scatter(
        &self,
        bucket: DeviceSums,
        dtype: Option<DType>,
    ) -> Result<Handle<'_, Vec<Sliced<Addends>>>, Error> {
        let call = self.call;
        let mut labels = vec![Vec::new(); call.size()];
        let mut terms = vec![Vec::new(); call.size()];
        for (summand, sum) in self.add_replicas(bucket, dtype)? {
            for slice in self.local.partition.slices_of(summand.entry) {
                let term = sum.clone().slice(slice.range.clone());
                labels[slice.process].push(Sliced::new(slice, term.with(())));
                terms[slice.process].push((term.tensor, self.endpoint(summand.owner)));
            }
        }
        let kept = std::mem::take(&mut terms[call.rank()]);
        let leaving = call.peers().flat_map(|to| std::mem::take(&mut terms[to]));
        let mut leaving = self
            .read(leaving.collect(), Content::Gradients, 1)?
            .into_iter();
        for to in call.peers() {
            let data = leaving.by_ref().take(labels[to].len()).collect();
            call.send([to], GRADIENTS, &labels[to], data);
        }
        let own = labels.swap_remove(call.rank());
        Ok(Box::new(|| self.add_processes(own, kept)))
    }

    fn all_gather(
        &self,
        buckets: Vec<Vec<Sliced<Flat>>>,
        dtype: Option<DType>,
    ) -> Result<NewWeights, Error> {
        let local = &self.local;
        if !self.overlaps {
            let mut masters = Vec::new();
            for bucket in buckets {
                masters.extend(self.gather(bucket, Content::Weights)?()?);
            }
            return Ok(NewWeights::from_masters(masters, local.entries, dtype));
        }
        let first_slices = buckets
            .iter()
            .flatten()
            .filter(|sliced| sliced.slice.range.start == 0);
        let own = Vec::from_iter(first_slices.map(|sliced| sliced.slice.entry));
        let entries = self
            .call
            .all_gather("the list of its new weights", own)?
            .concat();
        for &entry in &entries {
            self.count_arrival(entry, Content::Weights);
        }
        let buckets = buckets
            .into_iter()
            .map(|bucket| self.read_slices(bucket, Content::Weights));
        let late = LateGather {
            call: self.call.clone(),
            driver: self.transport.drivers.devices.clone(),
            home: self.endpoint(HOME).clone(),
            buffers: self.transport.buffers.clone(),
            entries,
            buckets: buckets.collect::<Result<_, _>>()?,
        };
        Ok(NewWeights {
            late: Some(late),
            ..NewWeights::default()
        })
    }

    fn gather(
        &self,
        slices: Vec<Sliced<Flat>>,
        content: Content,
    ) -> Result<Handle<'_, Vec<Updated>>, Error> {
        let driver = &self.transport.drivers.devices;
        let upload = move |(index, data): (usize, Vec<TensorData>)| {
            self.count_arrival(index, content);
            let len = self.local.partition.len_of(index);
            keep_heap(data[0].as_bytes().len());
            let data = concatenate(&data, [len]);
            let copies = vec![driver.upload(data, self.endpoint(HOME))];
            Updated { index, copies }
        };
        let arrival = all_gather_slices(self.call, self.read_slices(slices, content)?);
        Ok(Box::new(move || {
            Ok(arrival()?.into_iter().map(upload).collect())
        }))
    }
}

impl Across<'_> {
    /// Adds up the gradients of this process's replicas on the model's own device. Returns the sum for each parameter
    /// that they have used, ready to be sent.
    fn add_replicas(
        &self,
        bucket: DeviceSums,
        dtype: Option<DType>,
    ) -> Result<Vec<(Summand, Partial)>, Error> {
        let (collective, entries) = (self.local.collective, self.local.entries);
        let used = BTreeSet::from_iter(bucket.iter().flat_map(|(_, sums)| sums.entries()));
        let summands = Vec::from_iter(used.into_iter().map(|entry| Summand {
            entry,
            range: 0..self.local.partition.len_of(entry),
            dtype: dtype.unwrap_or(entries[entry].dtype),
            owner: HOME,
        }));
        let terms = collective.reduce_scatter(bucket, &summands)?;
        let narrow = |(summand, terms): (Summand, Addends)| {
            let sum = terms.sum()?.narrow(summand.dtype);
            Some((summand, sum))
        };
        Ok(summands.into_iter().zip(terms).filter_map(narrow).collect())
    }

    /// Receives the other processes' gradients for the parameter slices that this process updates, and adds them to
    /// this process's own gradients, `kept`. `own` says which slice each of `kept` belongs to.
    fn add_processes(
        &self,
        own: Vec<TermLabel>,
        kept: Vec<(Flat, &Endpoint)>,
    ) -> Result<Vec<Sliced<Addends>>, Error> {
        let transport = self.transport;
        // Each of `kept` is a view of a whole gradient. Cloning it leaves a second handle, so the sum cannot be
        // computed in place, where it would keep the whole gradient in memory.
        let mut kept = kept.iter().cloned();
        let mut all = BTreeMap::new();
        for (labels, data) in self.call.receive_all(GRADIENTS, (own, Vec::new()))? {
            let mut data = data.into_iter();
            for label in labels {
                let slice = &label.slice;
                let owner = self.endpoint(self.local.device_of(slice));
                let tensor = match data.next() {
                    Some(data) => {
                        self.count(owner, Content::Gradients, data.as_bytes().len());
                        transport.drivers.devices.upload(data, owner).into_flat()
                    }
                    None => {
                        let (term, source) = kept.next().expect("a term without data was kept");
                        transport.send_from(term, source, owner, Some(Content::Gradients))?
                    }
                };
                let sliced = all.entry((slice.entry, slice.range.start));
                let sliced = sliced.or_insert_with(|| Sliced::new(slice, Addends::default()));
                sliced.value.terms.push(label.value.with(tensor));
            }
        }
        // The N processes' contributions are added up at once, since they take the memory of a whole gradient and their
        // total only 1/N of it. A lone contribution is copied, since it may be a view of a larger buffer.
        for sliced in all.values_mut() {
            if let [only] = &mut sliced.value.terms[..] {
                only.tensor = only.tensor.zeros_like() + only.tensor.clone();
            }
            sliced.value.add_up();
        }
        Ok(all.into_values().collect())
    }

    /// Reads the values of `slices` into host memory, as a message for all other processes.
    fn read_slices(
        &self,
        slices: Vec<Sliced<Flat>>,
        content: Content,
    ) -> Result<Payload<Vec<Slice>>, Error> {
        let locate = |Sliced { slice, value }| {
            let owner = self.endpoint(self.local.device_of(&slice));
            (slice, (value, owner))
        };
        let (labels, values) = slices.into_iter().map(locate).unzip();
        Ok((labels, self.read(values, content, self.call.size() - 1)?))
    }

    /// Reads `tensors` into host memory, and counts each in the traffic report as sent to `receivers` processes.
    fn read(
        &self,
        tensors: Vec<(Flat, &Endpoint)>,
        content: Content,
        receivers: usize,
    ) -> Result<Vec<TensorData>, Error> {
        for (tensor, source) in &tensors {
            let bytes = tensor.dims()[0] * tensor.dtype().size();
            self.count(source, content, receivers * bytes);
        }
        self.transport.read_all(tensors)
    }

    /// Counts in the traffic report the other processes' slices of the parameter at index `entry`, which arrive on the
    /// model's own device in the parameter's own type.
    fn count_arrival(&self, entry: usize, content: Content) {
        let len = self.local.partition.len_of(entry);
        let dtype = self.local.entries[entry].dtype;
        let slices = self.local.own_slices(entry);
        let own: usize = slices.iter().map(|slice| slice.range.len()).sum();
        self.count(self.endpoint(HOME), content, (len - own) * dtype.size());
    }

    fn count(&self, endpoint: &Endpoint, content: Content, bytes: usize) {
        self.transport.meter.transfer([endpoint], content, bytes);
    }

    fn endpoint(&self, device: usize) -> &Endpoint {
        &self.local.collective.devices[device]
    }
}

/// Starts an all-gather by sending this process's parameter slices to all other processes. The handle returns all
/// slices of each parameter, in the order of the elements, by the parameter's index.
pub(super) fn all_gather_slices(
    call: &Call,
    own: Payload<Vec<Slice>>,
) -> Handle<'_, BTreeMap<usize, Vec<TensorData>>> {
    let own = call.send_to_all(SLICES, own);
    Box::new(|| {
        // Within a parameter, rank order is also the order of the elements, so its slices need no sorting.
        let mut by_entry = BTreeMap::<_, Vec<_>>::new();
        for (slices, data) in call.receive_all(SLICES, own)? {
            for (slice, data) in slices.into_iter().zip(data) {
                by_entry.entry(slice.entry).or_default().push(data);
            }
        }
        Ok(by_entry)
    })
}
