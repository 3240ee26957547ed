//! The collectives among the processes of a group, above those among each one's ranks.
//!
//! Tensors leave from the home and arrive there, through host memory. Each goes straight to the process that
//! needs it, and sums are made in the order of the processes.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::tensor::{DType, TensorData};

use super::division::Division;
use super::partial::{Addends, Partial};
use super::reduce::{RankedSums, partials_at_home};
use crate::error::Error;
use crate::group::{Call, Parcel, concatenate};
use crate::params::{Entry, Values};
use crate::report::Content;
use crate::runtime::Executor;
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
    pub(crate) entries: &'a [Entry],
}

impl Across<'_> {
    /// The total over all processes of this one's span, by entry. It has none of an entry that none has used.
    /// Terms travel as `dtype`, or else in their parameters' types.
    pub(crate) fn reduce_scatter(
        &self,
        sums: RankedSums,
        dtype: Option<DType>,
    ) -> Result<Values, Error> {
        let (call, own) = (self.call, self.call.rank());
        let mut parcels = vec![(Vec::new(), Vec::new()); call.size()];
        let mut kept = Vec::new();
        for (entry, sum) in partials_at_home(self.executor, sums, self.entries, dtype)? {
            let label = (entry, sum.scale, sum.weight);
            for (process, span) in self.division.spans(entry) {
                let term = AnyTensor::from(sum.tensor.clone()).slice(span).into_flat();
                parcels[process].0.push(label);
                match process == own {
                    true => kept.push(term),
                    false => parcels[process]
                        .1
                        .push(self.download(term, Content::Gradients)?),
                }
            }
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
                false => Vec::from_iter(
                    data.into_iter()
                        .map(|data| self.upload(data, Content::Gradients)),
                ),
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

    /// The whole of each entry whose spans the processes give, unless one of them gives `None`.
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
            (entry, self.tensor(whole))
        };
        Ok(all.map(|all| join_spans(all, &self.division).map(upload).collect()))
    }

    pub(super) fn read_spans(&self, own: Vec<(usize, Flat)>) -> Result<Spans, Error> {
        own.into_iter()
            .map(|(entry, span)| Ok((entry, self.read(span)?)))
            .collect()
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
            content,
            (own * (self.call.size() - 1) + len - own) * dtype.size(),
        );
    }

    fn download(&self, tensor: Flat, content: Content) -> Result<TensorData, Error> {
        self.read(tensor)
            .inspect(|data| self.count(content, data.as_bytes().len()))
    }

    fn upload(&self, data: TensorData, content: Content) -> Flat {
        self.count(content, data.as_bytes().len());
        self.tensor(data)
    }

    fn read(&self, tensor: Flat) -> Result<TensorData, Error> {
        let Executor { mesh, topology, .. } = self.executor;
        mesh.transport.read_from(tensor, topology.home())
    }

    fn tensor(&self, data: TensorData) -> Flat {
        let Executor { mesh, topology, .. } = self.executor;
        mesh.transport
            .drivers
            .devices
            .upload(data, topology.home())
            .into_flat()
    }

    fn count(&self, content: Content, bytes: usize) {
        let Executor { mesh, topology, .. } = self.executor;
        mesh.transport
            .meter
            .transfer([topology.home()], content, bytes);
    }
}
