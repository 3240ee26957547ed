//! Collecting each bucket from all replicas, on a thread beside theirs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use burn::tensor::StreamId;

use super::order::Order;
use super::tap::{Deposit, Plan, Tap};
use super::{Overlap, Side};
use crate::collective::Sums;
use crate::engine::tally::{Count, Total};
use crate::engine::{ClosureId, Engine, PerReplica};
use crate::error::{Error, catch};
use crate::runtime::Stage;
use crate::store::Placement;

/// What takes the buckets, in order. It is told the number of each, and gets sums on the side's ranks that
/// add up to the gradients.
pub(crate) type Sink<'a> = &'a mut (dyn FnMut(usize, PerReplica<Sums>) -> Result<(), Error> + Send);

pub(crate) struct Pump<'a> {
    pub(crate) engine: &'a Engine,
    pub(crate) placement: &'a Placement,
    pub(crate) side: &'a Side,
    pub(crate) closure: ClosureId,
    /// The counts of the losses of earlier batches, whose gradients are in the sums too.
    pub(crate) earlier: Vec<Vec<Count>>,
    pub(crate) loss_scale: f64,
    pub(crate) sink: Sink<'a>,
}

impl Pump<'_> {
    /// Runs `backward` with a tap for each of `replicas`, which it gives back. The second result says
    /// whether the sink has had all their gradients.
    pub(crate) fn beside<T>(
        self,
        replicas: &[usize],
        backward: impl FnOnce(Vec<Tap>) -> Result<(T, Vec<Tap>), Error>,
    ) -> Result<(T, bool), Error> {
        let Self {
            engine,
            placement,
            closure,
            ..
        } = self;
        let Overlap { orders, stream } = engine.overlap.as_ref().expect("there is a side");
        let (entries, mesh) = (&placement.layout.entries, &engine.mesh);
        let known = orders.lock().get(&closure).cloned();
        let plan = known
            .filter(|order| order.additions.len() == entries.len())
            .map(|expected| {
                Arc::new(Plan {
                    buckets: expected.buckets(entries, self.side.buckets),
                    expected,
                    pump_has_failed: AtomicBool::new(false),
                })
            });
        let (outlet, deposits) = mpsc::channel();
        let taps = Vec::from_iter(replicas.iter().map(|&replica| {
            let outlet = plan.clone().map(|plan| (plan, outlet.clone()));
            let own = (replica, placement.topology.endpoint_of(replica));
            Tap::new(own, entries.len(), &mesh.transport, outlet)
        }));
        drop(outlet);

        let caller = StreamId::current();
        let ((done, taps), has_all) = thread::scope(|scope| {
            let pump = plan.as_deref().map(|plan| {
                scope.spawn(move || {
                    stream.executes(|| self.run(plan, (replicas.len(), deposits), caller))
                })
            });
            let (done, end) = (backward(taps), Instant::now());
            let Some(pump) = pump else {
                return Ok((done?, false));
            };
            let wait = || {
                pump.join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            // The pump only sees that a session has gone quiet, where a replica has the reason.
            let pumped = mesh.transport.meter.time(Stage::Reduce, wait, |_| ());
            let (done, spans) = match (done, pumped) {
                (Err(error), Ok(_)) | (Err(error @ Error::Device { .. }), _) | (_, Err(error)) => {
                    return Err(mesh.transport.diagnose(error, &placement.topology.ranks));
                }
                (Ok(done), Ok(spans)) => (done, spans),
            };
            let hidden = |(start, stop): &(Instant, Instant)| {
                end.min(*stop).saturating_duration_since(*start)
            };
            mesh.transport
                .meter
                .hide(spans.iter().flatten().map(hidden).sum::<Duration>());
            Ok((done, spans.is_some()))
        })?;
        let (seen, are_final): (Vec<_>, Vec<_>) = taps.into_iter().map(Tap::finish).unzip();
        let order = seen.into_iter().reduce(Order::merge);
        // A pass that only counted has shown nothing.
        let order = order.filter(|order| order.additions.iter().any(|(count, _)| *count > 0));
        orders
            .lock()
            .extend(order.map(|order| (closure, Arc::new(order))));
        Ok((done, has_all && !are_final.contains(&false)))
    }

    /// When it worked on each bucket, unless a replica has left.
    fn run(
        self,
        plan: &Plan,
        (replicas, deposits): (usize, Receiver<Option<Deposit>>),
        caller: StreamId,
    ) -> Result<Option<Vec<(Instant, Instant)>>, Error> {
        let (transport, ranks) = (&self.engine.mesh.transport, &self.side.topology.ranks);
        let (_work, mut early) = (transport.begin_work(), Vec::new());
        let outcome = catch(|| {
            caller.executes(|| transport.hand_over(ranks))?;
            let mut spans = Vec::new();
            for bucket in 0..plan.buckets.len() {
                let Some(sums) = self.collect(bucket, replicas, &deposits, &mut early)? else {
                    return Ok(None);
                };
                let start = Instant::now();
                (self.sink)(bucket, sums)?;
                spans.push((start, Instant::now()));
            }
            transport.hand_over(ranks)?;
            Ok(Some(spans))
        });
        let stage = Stage::Reduce.name();
        let outcome = outcome.unwrap_or_else(|message| Err(Error::Panic { stage, message }));
        plan.pump_has_failed.store(outcome.is_err(), SeqCst);
        outcome
    }

    /// Every replica's sums for `bucket`, computed, on the side's ranks and divided. Later buckets that come
    /// meanwhile wait in `early`.
    fn collect(
        &self,
        bucket: usize,
        replicas: usize,
        deposits: &Receiver<Option<Deposit>>,
        early: &mut Vec<Deposit>,
    ) -> Result<Option<PerReplica<Sums>>, Error> {
        let (transport, mut all, mut probes) =
            (&self.engine.mesh.transport, BTreeMap::new(), Vec::new());
        while all.len() < replicas {
            let waiting = early
                .extract_if(.., |deposit| deposit.bucket == bucket)
                .next();
            let Some(deposit) = waiting.or_else(|| deposits.recv().ok().flatten()) else {
                return Ok(None);
            };
            if deposit.bucket != bucket {
                early.push(deposit);
                continue;
            }
            let Deposit {
                replica,
                sums,
                counts,
                stream,
                hold,
                ..
            } = deposit;
            let main = self.placement.topology.endpoint_of(replica);
            let side = self.side.topology.endpoint_of(replica);
            let sums = stream.executes(|| {
                let sums = sums.pass(transport, [main, side])?;
                // If the main session has closed, the side would wait for ever.
                probes.extend(
                    (main != side)
                        .then(|| transport.start_probe(main))
                        .transpose()?,
                );
                Ok::<_, Error>(sums)
            })?;
            drop(hold);
            all.insert(replica, (sums, counts));
        }
        transport.finish_reads(probes)?;

        let counts = self
            .earlier
            .iter()
            .chain(all.values().flat_map(|(_, counts)| counts));
        // The caller finds the same fault, and says so.
        let Ok(denominators) = Count::denominators(counts.map(Vec::as_slice)) else {
            return Ok(None);
        };
        let divisor = Total::divisor(&denominators) * self.loss_scale;
        let divided = all.into_iter().map(|(replica, (mut sums, _))| {
            sums.divide(divisor);
            (replica, sums)
        });
        Ok(Some(divided.collect()))
    }
}
