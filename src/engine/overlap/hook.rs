//! One replica's part: handing each bucket in as soon as its backward pass has filled it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Sender;

use burn::module::Module;
use burn::tensor::StreamId;
use parking_lot::Mutex;

use super::order::GradientOrder;
use crate::comm::collective::Sums;
use crate::compat::{Event, Listener, cat, share_memory};
use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::engine::denominators::{Count, Tally};
use crate::error::Error;
use crate::params::Values;
use crate::util::tensor::Flat;

/// What the hooks of one call go by.
pub(super) struct BucketPlan {
    /// The entries of each bucket.
    pub(super) buckets: Vec<Vec<usize>>,
    /// How often each gradient grew in the call before.
    pub(super) expected: Arc<GradientOrder>,
    pub(super) reducer_failed: AtomicBool,
}

/// One replica's sums for one bucket.
pub(super) struct ReadyBucket {
    pub(super) sums: Sums,
    /// Those of the loss of each of its pieces.
    pub(super) counts: Vec<Vec<Count>>,
    pub(super) stream: StreamId,
}

pub(crate) struct GradientHook(Arc<Mutex<Progress>>);

struct Progress {
    endpoint: Endpoint,
    transport: Arc<Transport>,
    /// `None` in a call that only learns the order.
    outlet: Option<(Arc<BucketPlan>, Sender<ReadyBucket>)>,
    order: GradientOrder,
    /// The gradients that have grown as often as expected, until their bucket goes.
    finished: Values,
    /// The next bucket to go, and how many of its entries are known to be finished.
    next: (usize, usize),
    is_sent: Vec<bool>,
    has_grown_since: bool,
    /// The finished gradients that are guesses, until they are known. Then, 1 for each that was right.
    guesses: Values,
    checks: Vec<Flat>,
    /// The sums from before this backward pass, and what its gradients count for.
    earlier: Sums,
    weight: f64,
    counts: Vec<Vec<Count>>,
}

impl GradientHook {
    pub(super) fn new(
        endpoint: &Endpoint,
        entries: usize,
        transport: &Arc<Transport>,
        outlet: Option<(Arc<BucketPlan>, Sender<ReadyBucket>)>,
    ) -> Self {
        Self(Arc::new(Mutex::new(Progress {
            endpoint: endpoint.clone(),
            transport: transport.clone(),
            outlet,
            order: GradientOrder::new(entries),
            finished: vec![None; entries],
            next: (0, 0),
            is_sent: vec![false; entries],
            has_grown_since: false,
            guesses: vec![None; entries],
            checks: Vec::new(),
            earlier: Sums::default(),
            weight: 1.0,
            counts: Vec::new(),
        })))
    }

    /// The listener for the replica's last backward pass, whose gradients add `weight` times to `earlier`.
    pub(crate) fn listen<M: Module>(
        &self,
        net: &M,
        (earlier, weight): (&Sums, f64),
        counts: Vec<Vec<Count>>,
    ) -> Listener {
        let (mut state, shared) = (self.0.lock(), self.0.clone());
        (state.earlier, state.weight, state.counts) = (earlier.clone(), weight, counts);
        Listener::new(
            net,
            Box::new(move |entry, event, grad| shared.lock().note(entry, event, grad)),
        )
    }

    /// Hands in the buckets that are left, from the replica's final `sums`.
    pub(crate) fn drain(&self, sums: &Sums, counts: Vec<Vec<Count>>) -> Result<(), Error> {
        let mut state = self.0.lock();
        (state.earlier, state.counts) = (Sums::default(), counts);
        let Some((plan, _)) = state.outlet.clone() else {
            return Ok(());
        };
        for entries in &plan.buckets[state.next.0..] {
            state.send_bucket(sums.select(entries));
        }
        // This ends the replica at once. The caller gets the reducer's error in place of this one.
        match plan.reducer_failed.load(SeqCst) {
            true => Err(Error::loss("its gradients could not be sent")),
            false => Ok(()),
        }
    }

    /// The order that it has seen, and whether what it has handed in was final.
    pub(super) fn finish(self) -> Result<(GradientOrder, bool), Error> {
        let mut state = self.0.lock();
        if !state.checks.is_empty() {
            let least = cat(std::mem::take(&mut state.checks)).min();
            state.has_grown_since |= state.transport.read_number(least, &state.endpoint)? != 1.0;
        }
        Ok((std::mem::take(&mut state.order), !state.has_grown_since))
    }
}

impl Drop for GradientHook {
    /// Closes the channel, since a listener that burn's graph still holds would keep the reducer waiting.
    fn drop(&mut self) {
        self.0.lock().outlet = None;
    }
}

impl Progress {
    fn note(&mut self, entry: usize, event: Event, grad: &dyn Fn() -> Option<Flat>) {
        if event == Event::Known {
            let pair = self.guesses[entry]
                .take()
                .and_then(|guess| Some((guess, grad()?)));
            let pair = pair.filter(|(guess, known)| {
                !share_memory(&guess.clone().into(), &known.clone().into())
            });
            return self
                .checks
                .extend(pair.map(|(guess, known)| guess.equal(known).all().float()));
        }
        let additions = self.order.add(entry);
        self.has_grown_since |= self.is_sent[entry];
        let Some((plan, _)) = self.outlet.clone() else {
            return;
        };
        if additions >= plan.expected.additions[entry].0 && !self.is_sent[entry] {
            self.finished[entry] = grad();
            self.guesses[entry] = self.finished[entry]
                .clone()
                .filter(|_| event == Event::Guessed);
        }
        // The last bucket waits for the end of the pass, so that nothing can grow after it.
        while self.next.0 + 1 < plan.buckets.len() {
            let entries = &plan.buckets[self.next.0];
            let is_finished = |entry: &&usize| self.finished[**entry].is_some();
            self.next.1 += entries[self.next.1..]
                .iter()
                .take_while(is_finished)
                .count();
            if self.next.1 < entries.len() {
                return;
            }
            let (mut sums, mut grads) = (
                self.earlier.select(entries),
                vec![None; self.finished.len()],
            );
            for &entry in entries {
                (grads[entry], self.is_sent[entry]) = (self.finished[entry].take(), true);
            }
            sums.add(grads, self.weight);
            self.send_bucket(sums);
        }
    }

    fn send_bucket(&mut self, sums: Sums) {
        self.next = (self.next.0 + 1, 0);
        let Some((_, outlet)) = &self.outlet else {
            return;
        };
        let _ = outlet.send(ReadyBucket {
            sums,
            counts: self.counts.clone(),
            stream: StreamId::current(),
        });
    }
}

/// What one replica adds to the pipeline.
#[derive(Default)]
pub(crate) struct Contribution {
    /// Its weighted gradients, with those of earlier batches.
    pub(crate) sums: Sums,
    /// The loss of each piece.
    pub(crate) tallies: Vec<Tally>,
    /// On a CUDA card, the values of those, which its own thread does not wait for.
    pub(crate) unread: Vec<Flat>,
    pub(crate) hook: Option<GradientHook>,
    /// Whether the closure has to run again with all weights in place, as after it has frozen a clone of a late one.
    pub(crate) needs_weights: bool,
}

impl Contribution {
    /// Completes its tallies.
    pub(crate) fn read_losses(
        &mut self,
        transport: &Transport,
        own: &Endpoint,
    ) -> Result<(), Error> {
        let losses =
            transport.read_all(self.unread.drain(..).map(|losses| (losses, own)).collect())?;
        for (tally, losses) in self.tallies.iter_mut().zip(losses) {
            tally.losses = losses.iter().collect();
        }
        Ok(())
    }
}
