//! The reducer, which collects each bucket from all replicas and reduces it, on a thread of its own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Instant;

use burn::tensor::StreamId;

use super::background::{Background, warn_of_no_overlap};
use super::hook::{BucketPlan, Contribution, GradientHook, ReadyBucket};
use super::order::GradientOrder;
use crate::comm::collective::Sums;
use crate::device::report::Stage;
use crate::engine::denominators::{Count, Tally, Total};
use crate::engine::destination::Destination;
use crate::engine::pipeline::Pipeline;
use crate::error::Error;
use crate::util::panics::catch_stage;

/// The count of each loss term, for each piece of a batch.
type Counts = Vec<Vec<Count>>;
type ByReplica = BTreeMap<usize, Sums>;
/// The channel on which each replica sends its buckets, in order. A channel closes when its replica will send no more.
type BucketChannels = BTreeMap<usize, Receiver<ReadyBucket>>;

pub(crate) struct Reducer<'a, 'd> {
    pub(crate) pipeline: &'a Pipeline<'a>,
    pub(crate) background: &'a Background,
    /// The gradient sums of the replicas that had rows in earlier batches, but have none in this batch.
    pub(crate) resting: &'a ByReplica,
    /// The losses of earlier batches, whose gradients are in the sums too.
    pub(crate) earlier: &'a [Tally],
    pub(crate) loss_scale: f64,
    pub(crate) destination: &'a mut Destination<'d>,
}

impl Reducer<'_, '_> {
    /// Puts a gradient hook in the contribution of each of `replicas`, and runs `backward` while buckets are reduced.
    /// The returned flag says whether the destination has received all final gradients. A closure's first call only
    /// learns the gradient order.
    pub(crate) fn beside<T>(
        mut self,
        replicas: &[usize],
        mut all: Vec<Contribution>,
        backward: impl FnOnce(Vec<Contribution>) -> Result<(T, Vec<Contribution>), Error>,
    ) -> Result<((T, Vec<Contribution>), bool), Error> {
        let (pipeline, background) = (self.pipeline, self.background);
        let (layout, topology) = (&pipeline.placement.layout, &pipeline.placement.topology);
        let transport = &pipeline.engine.mesh.transport;
        let entries = layout.entries.len();
        let fits = |order: &Arc<GradientOrder>| order.additions.len() == entries;
        let own = background.order.lock().clone().filter(fits);
        let agreed = match pipeline.agreement.call.is_alone() {
            true => own.clone(),
            false => pipeline.agreement.order.clone().filter(fits),
        };
        let plan = agreed.map(|agreed| {
            Arc::new(BucketPlan {
                buckets: agreed.buckets(&layout.entries, pipeline.buckets),
                expected: own.unwrap_or_else(|| Arc::new(GradientOrder::unknown(entries))),
                reducer_failed: AtomicBool::new(false),
            })
        });
        let mut channels = BTreeMap::new();
        for (&replica, own) in replicas.iter().zip(&mut all) {
            let (outlet, receiver) = mpsc::channel();
            channels.insert(replica, receiver);
            let outlet = plan.clone().map(|plan| (plan, outlet));
            let endpoint = topology.endpoint_of(replica);
            own.hook = Some(GradientHook::new(endpoint, entries, transport, outlet));
        }
        let ((done, mut all), has_all) = match plan {
            Some(plan) => self.run_beside(&plan, channels, || backward(all))?,
            None => (backward(all)?, false),
        };

        let finish = |own: &mut Contribution| own.hook.take().map(GradientHook::finish);
        let (seen, are_final): (Vec<_>, Vec<_>) = all
            .iter_mut()
            .filter_map(finish)
            .collect::<Result<_, _>>()?;
        if are_final.contains(&false) {
            warn_of_no_overlap(
                transport,
                "a gradient grew after it had left, as when the layers that run change from call to call",
            );
        }
        // A run that only counted its loss terms had no backward pass, so its empty order must not replace the known
        // one.
        let has_gradients =
            |order: &GradientOrder| order.additions.iter().any(|(count, _)| *count > 0);
        if let Some(order) = seen
            .into_iter()
            .reduce(GradientOrder::merge)
            .filter(has_gradients)
        {
            *background.order.lock() = Some(Arc::new(order));
        }
        Ok(((done, all), has_all && !are_final.contains(&false)))
    }

    /// Runs `backward` on this thread and the reducer on another. The returned flag says whether every bucket was
    /// reduced.
    fn run_beside<T>(
        &mut self,
        plan: &BucketPlan,
        channels: BucketChannels,
        backward: impl FnOnce() -> Result<T, Error>,
    ) -> Result<(T, bool), Error> {
        let (pipeline, topology) = (self.pipeline, &self.pipeline.placement.topology);
        let transport = &pipeline.engine.mesh.transport;
        let (caller, call) = (StreamId::current(), &pipeline.agreement.call);
        let stream = self.background.stream.as_ref().map_or(caller, |own| own.id);
        let reduce = move || {
            let run = || {
                transport.follow(caller, &topology.devices)?;
                self.run(plan, &channels)
            };
            let outcome = stream.executes(|| catch_stage(Stage::Reduce.name(), run));
            // The error is reported before the flag is set, since replicas that see the flag fail with a vaguer error.
            let outcome = outcome.inspect_err(|error| call.fail(error));
            plan.reducer_failed.store(outcome.is_err(), SeqCst);
            if !matches!(outcome, Ok(Some(_))) {
                stream.executes(|| transport.drain(&topology.devices));
            }
            outcome
        };
        let (done, end, reduced) = thread::scope(|scope| {
            let reducer = scope.spawn(reduce);
            // A failed backward pass is reported to the group at once, since the reducer may be waiting for another
            // process that is waiting for this process.
            let tell = |error| {
                let error = transport.diagnose(error, &topology.devices);
                call.fail(&error);
                error
            };
            let (done, end) = (backward().map_err(tell), Instant::now());
            let join = || match reducer.join().expect("panics are caught")? {
                Some(spans) => transport
                    .follow(stream, &topology.devices)
                    .map(|()| Some(spans)),
                None => Ok(None),
            };
            (done, end, transport.meter.time(Stage::Reduce, join, |_| ()))
        });
        match (done, reduced) {
            // A replica knows why its device failed, where the reducer only sees that it has gone quiet.
            (Err(error), Ok(_)) | (Err(error @ Error::Device { .. }), _) => Err(error),
            (_, Err(error)) => Err(transport.diagnose(error, &topology.devices)),
            // A single process can reduce its gradients again, but in a group the others have gone on to the next
            // bucket.
            (Ok(_), Ok(None)) if !call.is_alone() => {
                Err(Error::loss("its gradients could not be sent"))
            }
            (Ok(done), Ok(spans)) => {
                let hidden =
                    |span: &Range<Instant>| end.min(span.end).saturating_duration_since(span.start);
                transport
                    .meter
                    .hide(spans.iter().flatten().map(hidden).sum());
                Ok((done, spans.is_some()))
            }
        }
    }

    /// Passes each bucket to the destination, and returns the time spans of that work. Returns `None` if a replica
    /// ended before it had sent all its buckets.
    fn run(
        &mut self,
        plan: &BucketPlan,
        channels: &BucketChannels,
    ) -> Result<Option<Vec<Range<Instant>>>, Error> {
        let (mut spans, mut divisor) = (Vec::new(), None);
        let device_of = &self.pipeline.placement.topology.device_of;
        self.destination.reset();
        for entries in &plan.buckets {
            let Some((mut all, counts)) = self.collect(channels)? else {
                return Ok(None);
            };
            let start = Instant::now();
            let divisor = *divisor.insert(divisor.map_or_else(|| self.divisor(counts), Ok)?);
            all.extend(
                self.resting
                    .iter()
                    .map(|(replica, sums)| (*replica, sums.select(entries))),
            );
            all.values_mut().for_each(|sums| sums.divide(divisor));
            let by_device = all
                .into_iter()
                .map(|(replica, sums)| (device_of[replica], sums));
            self.destination.reduce(by_device.collect())?;
            spans.push(start..Instant::now());
        }
        let start = Instant::now();
        self.destination.finish()?;
        spans.push(start..Instant::now());
        Ok(Some(spans))
    }

    /// Returns the number to divide the gradient sums by. It all-gathers the `counts` of this process's pieces,
    /// together with the counts of earlier batches.
    fn divisor(&self, counts: Counts) -> Result<f64, Error> {
        let earlier = self.earlier.iter().map(|tally| tally.counts.clone());
        let own = Vec::from_iter(earlier.chain(counts));
        let call = &self.pipeline.agreement.call;
        let all = call.all_gather("the counts of its loss", own)?;
        let denominators = Count::denominators(all.iter().flatten().map(Vec::as_slice));
        Ok(Total::divisor(&denominators.map_err(Error::loss)?) * self.loss_scale)
    }

    /// Waits for the next bucket from every replica, and returns their sums, usable in the current stream, and their
    /// counts. Returns `None` if a replica ended without sending the bucket.
    fn collect(&self, channels: &BucketChannels) -> Result<Option<(ByReplica, Counts)>, Error> {
        let transport = &self.pipeline.engine.mesh.transport;
        let (mut all, mut counts) = (ByReplica::new(), Counts::new());
        for (&replica, receiver) in channels {
            let Ok(bucket) = receiver.recv() else {
                return Ok(None);
            };
            let endpoint = self.pipeline.placement.topology.endpoint_of(replica);
            let sums = match bucket.stream {
                // Sums from this stream need no check for faults here: NCCL checks them when it pins them, and the
                // route through the host when it reads them.
                stream if stream == StreamId::current() => bucket.sums,
                stream => stream.executes(|| transport.compute(endpoint, || Ok(bucket.sums)))?,
            };
            all.insert(replica, sums);
            counts.extend(bucket.counts);
        }
        Ok(Some((all, counts)))
    }
}
