//! The collectives among the processes of a group, above those among each one's ranks.
//!
//! Tensors leave and arrive through host memory, each at its *port*. That is the home, but CUDA cards share the
//! ports, so that all their links to the host are used. Each tensor goes straight to the process that needs it,
//! and sums are made in the order of the processes.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::tensor::{DType, TensorData};

use super::Collective;
use super::division::Division;
use super::partial::{Addends, Partial};
use super::reduce::{RankedSums, balance, partials_at};
use crate::devices::Endpoint;
use crate::error::Error;
use crate::group::{Call, Parcel, concatenate};
use crate::params::{Entry, Values};
use crate::report::Content;
use crate::runtime::{Executor, HOME};
use crate::tensor::{AnyTensor, Flat};

const GRADIENTS: &str = "its gradients";
const NEW_VALUES: &str = "the results of its gradients";

/// Some entries, and one process's span of each.
pub(super) type Spans = Parcel<Vec<usize>>;

/// The whole of each entry, from the spans of all processes.
pub(super) fn join_spans(
    all: Vec<Spans>,
    division: &Division,
) -> impl Iterator<Item = (usize, TensorData)> {
    let mut by_entry = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (process, (entries, spans)) in all.into_iter().enumerate() {
        for (entry, span) in entries.into_iter().zip(spans) {
            by_entry.entry(entry).or_default().insert(process, span);
        }
    }
    by_entry.into_iter().map(|(entry, mut spans)| {
        let in_order = division
            .spans(entry)
            .map(|(process, _)| spans.remove(&process));
        let spans: Vec<_> = in_order
            .collect::<Option<_>>()
            .expect("all spans of an entry have a gradient");
        let len: usize = spans.iter().map(TensorData::num_elements).sum();
        (entry, concatenate(&spans, [len].into()))
    })
}

pub(crate) struct Across<'a> {
    pub(crate) call: &'a Call,
    pub(crate) division: Arc<Division>,
    pub(crate) executor: Executor<'a>,
    entries: &'a [Entry],
    /// The rank of each entry's port.
    pub(crate) ports: Vec<usize>,
}

impl<'a> Across<'a> {
    pub(crate) fn new(
        call: &'a Call,
        division: Arc<Division>,
        executor: Executor<'a>,
        entries: &'a [Entry],
    ) -> Self {
        let ports = match Collective::from(executor).is_on_cards() {
            true => {
                let size = |entry: &Entry| if entry.is_tracked() { entry.len } else { 0 };
                balance(
                    &Vec::from_iter(entries.iter().map(size)),
                    executor.topology.ranks.len(),
                )
            }
            false => vec![HOME; entries.len()],
        };
        Self {
            call,
            division,
            executor,
            entries,
            ports,
        }
    }

    /// The total over all processes of this one's span, by entry and at its port. It has none of an entry that none
    /// has used. Terms travel as `dtype`, or else in their parameters' types.
    pub(crate) fn reduce_scatter(
        &self,
        sums: RankedSums,
        dtype: Option<DType>,
    ) -> Result<Values, Error> {
        let (call, own) = (self.call, self.call.rank());
        let mut parcels = vec![(Vec::new(), Vec::new()); call.size()];
        let (mut kept, mut leaving, mut addresses) = (Vec::new(), Vec::new(), Vec::new());
        for (entry, sum) in partials_at(self.executor, sums, (self.entries, &self.ports), dtype)? {
            for (process, span) in self.division.spans(entry) {
                let term = AnyTensor::from(sum.tensor.clone()).slice(span).into_flat();
                parcels[process].0.push((entry, sum.scale, sum.weight));
                if process == own {
                    kept.push(term);
                } else {
                    leaving.push((entry, term));
                    addresses.push(process);
                }
            }
        }
        let (entries, data) = self.read_spans(leaving)?;
        for ((process, entry), data) in addresses.into_iter().zip(entries).zip(data) {
            self.count(entry, Content::Gradients, data.as_bytes().len());
            parcels[process].1.push(data);
        }
        for to in call.peers() {
            let (labels, terms) = std::mem::take(&mut parcels[to]);
            call.send([to], GRADIENTS, (&labels, terms));
        }

        let mut all = vec![Addends::default(); self.entries.len()];
        let arrived = call.receive_all(GRADIENTS, parcels.swap_remove(own))?;
        for (process, (labels, data)) in arrived.into_iter().enumerate() {
            let terms = match process == own {
                true => std::mem::take(&mut kept),
                false => {
                    Vec::from_iter(data.into_iter().zip(&labels).map(|(data, &(entry, ..))| {
                        self.count(entry, Content::Gradients, data.as_bytes().len());
                        self.upload(data, self.port(entry))
                    }))
                }
            };
            for ((entry, scale, weight), tensor) in labels.into_iter().zip(terms) {
                all[entry].0.push(Partial {
                    tensor,
                    scale,
                    weight,
                });
            }
        }
        Ok(all.into_iter().map(|mut terms| terms.total()).collect())
    }

    /// The whole of each entry whose spans the processes give, unless one of them gives `None`. Weights arrive at their
    /// ports, and gradients at home.
    pub(crate) fn all_gather(
        &self,
        own: Option<Vec<(usize, Flat)>>,
        content: Content,
    ) -> Result<Option<Vec<(usize, Flat)>>, Error> {
        let is_given = own.is_some();
        let (entries, spans) = self.read_spans(own.unwrap_or_default())?;
        let all = self
            .call
            .all_gather_parcels(NEW_VALUES, (is_given.then_some(entries), spans))?;
        let all: Option<Vec<Spans>> = all
            .into_iter()
            .map(|(entries, spans)| Some((entries?, spans)))
            .collect();
        let upload = |(entry, whole)| {
            self.count_gathered(entry, content);
            let rank = if matches!(content, Content::Weights) {
                self.ports[entry]
            } else {
                HOME
            };
            (
                entry,
                self.upload(whole, &self.executor.topology.ranks[rank]),
            )
        };
        Ok(all.map(|all| join_spans(all, &self.division).map(upload).collect()))
    }

    pub(super) fn read_spans(&self, own: Vec<(usize, Flat)>) -> Result<Spans, Error> {
        let (entries, spans) = own
            .into_iter()
            .map(|(entry, span)| (entry, (span, self.port(entry))))
            .unzip();
        Ok((entries, self.executor.mesh.transport.read_all(spans)?))
    }

    /// Counts this process's traffic in an all-gather of `entry`.
    pub(super) fn count_gathered(&self, entry: usize, content: Content) {
        let own = self
            .division
            .span(entry, self.call.rank())
            .unwrap_or_default()
            .len();
        let Entry { len, dtype, .. } = self.entries[entry];
        self.count(
            entry,
            content,
            (own * (self.call.size() - 1) + len - own) * dtype.size(),
        );
    }

    fn port(&self, entry: usize) -> &'a Endpoint {
        &self.executor.topology.ranks[self.ports[entry]]
    }

    fn upload(&self, data: TensorData, to: &Endpoint) -> Flat {
        self.executor
            .mesh
            .transport
            .drivers
            .devices
            .upload(data, to)
            .into_flat()
    }

    fn count(&self, entry: usize, content: Content, bytes: usize) {
        self.executor
            .mesh
            .transport
            .meter
            .transfer([self.port(entry)], content, bytes);
    }
}
