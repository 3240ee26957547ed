//! An all-gather that runs on into the next call.
//!
//! A clipped update is known only once the backward pass has ended, so its weights have nothing left to hide
//! behind but the next forward pass. They are sent after the vote, when each process has all its spans in host
//! memory, so only the loss of a process can keep them from arriving. A bucket leaves once the one before has come,
//! or the next call's first messages would queue behind them all.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use burn::tensor::TensorData;

use super::across::{Across, Spans, join_spans};
use super::division::Division;
use crate::compat::Late;
use crate::devices::Endpoint;
use crate::error::Error;
use crate::group::Call;
use crate::report::Content;
use crate::tensor::Flat;
use crate::transport::Driver;

pub(crate) struct LateGather {
    call: Call,
    division: Arc<Division>,
    home: (Arc<dyn Driver>, Endpoint),
    /// The entries that will arrive.
    entries: Vec<usize>,
    /// This process's spans, in the order in which they go.
    buckets: Vec<Spans>,
}

impl LateGather {
    /// Does all that can fail. Every process has as many `buckets`.
    pub(crate) fn prepare(
        across: &Across<'_>,
        buckets: Vec<Vec<(usize, Flat)>>,
    ) -> Result<Self, Error> {
        let (call, division) = (across.call, &across.division);
        let is_first = |entry: &usize| {
            division
                .span(*entry, call.rank())
                .is_some_and(|span| span.start == 0)
        };
        let own = buckets
            .iter()
            .flatten()
            .map(|(entry, _)| *entry)
            .filter(is_first);
        let entries = call
            .all_gather("the list of its new weights", Vec::from_iter(own))?
            .concat();
        entries
            .iter()
            .for_each(|&entry| across.count_gathered(entry, Content::Weights));
        let (transport, home) = (
            &across.executor.mesh.transport,
            across.executor.topology.home(),
        );
        Ok(Self {
            call: call.clone(),
            division: division.clone(),
            home: (transport.drivers.devices.clone(), home.clone()),
            entries,
            buckets: buckets
                .into_iter()
                .map(|own| across.read_spans(own))
                .collect::<Result<_, _>>()?,
        })
    }

    /// Follows the vote. It gives the value of each entry.
    pub(crate) fn start(self) -> Vec<(usize, Late)> {
        let (mut senders, mut values) = (HashMap::new(), Vec::new());
        for entry in self.entries {
            let ((sender, receiver), (driver, home)) = (mpsc::channel(), self.home.clone());
            let wait = move || match receiver.recv().expect("each entry is answered") {
                Ok(data) => driver.upload(data, &home).into_flat(),
                Err(error) => panic!("the weights of the last update cannot arrive: {error}"),
            };
            senders.insert(entry, sender);
            values.push((entry, Late::new(wait)));
        }
        self.call.follow_up(move |call| {
            let result = gather(call, &self.division, self.buckets, &mut senders);
            let tell = |error: &Error| {
                senders
                    .values()
                    .for_each(|left| drop(left.send(Err(error.to_string()))))
            };
            result.inspect_err(tell)
        });
        values
    }
}

fn gather(
    call: &Call,
    division: &Division,
    buckets: Vec<Spans>,
    senders: &mut HashMap<usize, Sender<Result<TensorData, String>>>,
) -> Result<(), Error> {
    for own in buckets {
        for (entry, data) in join_spans(call.all_gather_parcels("its new weights", own)?, division)
        {
            // The model may have been dropped.
            let _ = senders.remove(&entry).map(|sender| sender.send(Ok(data)));
        }
    }
    Ok(())
}
