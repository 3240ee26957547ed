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
use super::hook::{BucketPlan, GradientHook, ReadyBucket};
use super::order::GradientOrder;
use crate::comm::collective::Sums;
use crate::device::report::Stage;
use crate::engine::denominators::{Count, Total};
use crate::engine::pipeline::{Accumulator, Contribution};
use crate::error::Error;
use crate::util::panics::catch_stage;

/// For each micro-batch, how many items each loss term is a mean over.
type Counts = Vec<Vec<Count>>;
type ByReplica = BTreeMap<usize, Sums>;
/// The channel on which each replica sends its buckets, in order. A channel closes when its replica will send no more.
type BucketChannels = BTreeMap<usize, Receiver<ReadyBucket>>;

impl Accumulator<'_> {
    /// Gives each replica a gradient hook, and runs `backward` while another thread reduces the finished buckets. Sets
    /// `is_reduced` if all gradients were reduced with their final values. The first time that a training closure runs,
    /// the hooks only record the order in which its gradients finish.
    pub(crate) fn overlap<T>(
        &mut self,
        background: &Background,
        mut all: Vec<Contribution>,
        backward: impl FnOnce(Vec<Contribution>) -> Result<(T, Vec<Contribution>), Error>,
    ) -> Result<(T, Vec<Contribution>), Error> {
        let (pipeline, orders) = (self.pipeline, &self.pipeline.engine.orders);
        let (layout, topology) = (&pipeline.placement.layout, &pipeline.placement.topology);
        let transport = &pipeline.engine.mesh.transport;
        let entries = layout.entries.len();
        let fits = |order: &Arc<GradientOrder>| order.additions.len() == entries;
        let expected = orders.lock().get(&background.closure).cloned().filter(fits);
        let agreed = match pipeline.agreement.call.is_alone() {
            true => expected.clone(),
            false => pipeline.agreement.order.clone().filter(fits),
        };
        let plan = agreed.map(|agreed| {
            Arc::new(BucketPlan {
                buckets: agreed.buckets(&layout.entries, pipeline.buckets),
                expected,
                reducer_failed: AtomicBool::new(false),
            })
        });
        let mut channels = BTreeMap::new();
        for own in &mut all {
            let (outlet, receiver) = mpsc::channel();
            channels.insert(own.replica, receiver);
            let outlet = plan.clone().map(|plan| (plan, outlet));
            own.hook = Some(GradientHook::new(entries, outlet));
        }
        let ((done, mut all), has_all) = match plan {
            Some(plan) => self.beside_reducer(background, &plan, channels, || backward(all))?,
            None => (backward(all)?, false),
        };

        let (mut seen, mut are_final) = (GradientOrder::new(entries), true);
        for own in &mut all {
            let hook = own.hook.take().expect("every replica was given a hook");
            let (order, is_final) = hook.finish(transport, topology.endpoint_of(own.replica))?;
            seen.merge(order);
            are_final &= is_final;
        }
        if !are_final {
            warn_of_no_overlap(
                transport,
                "a gradient grew after it had left, as when the layers that run change from call to call",
            );
        }
        // A run that only found the loss's denominators had no backward pass, so its empty order of gradients must not
        // replace the known one.
        if seen.additions.iter().any(|(count, _)| *count > 0) {
            orders.lock().insert(background.closure, Arc::new(seen));
        }
        self.is_reduced = has_all && are_final;
        Ok((done, all))
    }

    /// Runs `backward` on this thread while another thread reduces the finished buckets of gradients. The returned flag
    /// says whether every bucket was reduced.
    fn beside_reducer<T>(
        &mut self,
        background: &Background,
        plan: &BucketPlan,
        channels: BucketChannels,
        backward: impl FnOnce() -> Result<T, Error>,
    ) -> Result<(T, bool), Error> {
        let (pipeline, devices) = (self.pipeline, &self.pipeline.placement.topology.devices);
        let transport = &pipeline.engine.mesh.transport;
        let (caller, call) = (StreamId::current(), &pipeline.agreement.call);
        let stream = background.stream.as_ref().map_or(caller, |own| own.id);
        let reduce = move || {
            let run = || {
                transport.follow(caller, devices)?;
                self.reduce_buckets(plan, &channels)
            };
            let outcome = stream.executes(|| catch_stage(Stage::Reduce.name(), run));
            // The error is reported before the flag is set, since replicas that see the flag fail with a vaguer error.
            let outcome = outcome.inspect_err(|error| call.fail(error));
            plan.reducer_failed.store(outcome.is_err(), SeqCst);
            if !matches!(outcome, Ok(Some(_))) {
                stream.executes(|| transport.drain(devices));
            }
            outcome
        };
        let (done, end, reduced) = thread::scope(|scope| {
            let reducer = scope.spawn(reduce);
            // A failed backward pass is reported to the process group at once, since the thread that reduces gradients
            // may be waiting for another process that is waiting for this one.
            let tell = |error| {
                let error = transport.diagnose(error, devices);
                call.fail(&error);
                error
            };
            let (done, end) = (backward().map_err(tell), Instant::now());
            let join = || match reducer.join().expect("panics are caught")? {
                Some(spans) => transport.follow(stream, devices).map(|()| Some(spans)),
                None => Ok(None),
            };
            (done, end, transport.meter.time(Stage::Reduce, join, |_| ()))
        });
        match (done, reduced) {
            // The replica's error is preferred: it knows why its device failed, whereas the thread that reduces
            // gradients only sees that it has gone quiet.
            (Err(error), Ok(_)) | (Err(error @ Error::Device { .. }), _) => Err(error),
            (_, Err(error)) => Err(transport.diagnose(error, devices)),
            // A single process can reduce its gradients again, but in a group the others have gone on to the next
            // bucket.
            (Ok(_), Ok(None)) if !call.is_alone() => {
                Err(Error::loss("its gradients could not be sent"))
            }
            (Ok(done), Ok(spans)) => {
                let hidden =
                    |span: &Range<Instant>| end.min(span.end).saturating_duration_since(span.start);
                let hidden = spans.iter().flatten().map(hidden).sum();
                transport.meter.hide(hidden);
                Ok((done, spans.is_some()))
            }
        }
    }

    /// Starts the reduce-scatter of each bucket of gradients as the replicas deliver it, waits for them all, and
    /// returns the time spans of that work. Returns `None` if a replica ended before it had sent all its buckets.
    fn reduce_buckets(
        &mut self,
        plan: &BucketPlan,
        channels: &BucketChannels,
    ) -> Result<Option<Vec<Range<Instant>>>, Error> {
        let (mut spans, mut divisor) = (Vec::new(), None);
        let device_of = &self.pipeline.placement.topology.device_of;
        self.destination.reset();
        for entries in &plan.buckets {
            let Some((mut all, counts)) = self.next_bucket(channels)? else {
                return Ok(None);
            };
            let start = Instant::now();
            let divisor = *divisor.insert(divisor.map_or_else(|| self.divisor(counts), Ok)?);
            // `self.sums` holds the sums of the replicas that had rows in earlier batches, but have none in this one.
            for (&replica, sums) in &self.sums {
                all.insert(replica, sums.select(entries));
            }
            all.values_mut().for_each(|sums| sums.divide(divisor));
            let by_device = all.into_iter().map(|(at, sums)| (device_of[at], sums));
            self.destination.reduce(by_device.collect())?;
            spans.push(start..Instant::now());
        }
        let start = Instant::now();
        self.destination.finish()?;
        spans.push(start..Instant::now());
        Ok(Some(spans))
    }

    /// Returns the number to divide the summed gradients by: the loss's denominator times the loss scale. It
    /// all-gathers how many items the loss covers in this batch (`counts`) and in the update's earlier batches.
    fn divisor(&self, counts: Counts) -> Result<f64, Error> {
        let earlier = self.tallies.iter().map(|tally| tally.counts.clone());
        let own = Vec::from_iter(earlier.chain(counts));
        let call = &self.pipeline.agreement.call;
        let all = call.all_gather("the counts of its loss", own)?;
        let denominators = Count::denominators(all.iter().flatten())?;
        Ok(Total::divisor(&denominators) * self.rules.loss_scale)
    }

    /// Waits for the next bucket from every replica. Returns their gradients, usable in the current stream, and how
    /// many items their losses cover. Returns `None` if a replica ended without sending the bucket.
    fn next_bucket(&self, channels: &BucketChannels) -> Result<Option<(ByReplica, Counts)>, Error> {
        let transport = &self.pipeline.engine.mesh.transport;
        let (mut all, mut counts) = (ByReplica::new(), Counts::new());
        for (&replica, receiver) in channels {
            let Ok(bucket) = receiver.recv() else {
                return Ok(None);
            };
            let endpoint = self.pipeline.placement.topology.endpoint_of(replica);
            let sums = match bucket.stream {
                // Gradients from this stream need no check for device errors here. They are checked when their buffers
                // are pinned for NCCL, or when they are read to the host.
                stream if stream == StreamId::current() => bucket.sums,
                stream => stream.executes(|| transport.compute(endpoint, || Ok(bucket.sums)))?,
            };
            all.insert(replica, sums);
            counts.extend(bucket.counts);
        }
        Ok(Some((all, counts)))
    }
}
