//! The gradient hook of one replica, which sends each bucket to the reducer as soon as the backward pass has filled it.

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

/// The buckets of one call and when each gradient is expected to be finished, shared by all replicas' hooks.
pub(super) struct BucketPlan {
    /// The entries of each bucket.
    pub(super) buckets: Vec<Vec<usize>>,
    /// How many additions each gradient had in the previous call. After that many, the gradient counts as finished.
    pub(super) expected: Arc<GradientOrder>,
    pub(super) reducer_failed: AtomicBool,
}

/// One replica's gradient sums for one bucket, as its hook sends them to the reducer.
pub(super) struct ReadyBucket {
    pub(super) sums: Sums,
    /// The count of each loss term, for each of the replica's pieces.
    pub(super) counts: Vec<Vec<Count>>,
    pub(super) stream: StreamId,
}

pub(crate) struct GradientHook(Arc<Mutex<HookState>>);

struct HookState {
    endpoint: Endpoint,
    transport: Arc<Transport>,
    /// The bucket plan and the channel to the reducer, or `None` in a call that only learns the gradient order.
    outlet: Option<(Arc<BucketPlan>, Sender<ReadyBucket>)>,
    order: GradientOrder,
    /// The gradients that have had all their expected additions, held until their bucket is sent.
    finished: Values,
    /// The index of the next bucket to send, and how many of its entries are known to be finished.
    next: (usize, usize),
    is_sent: Vec<bool>,
    has_grown_since: bool,
    /// The finished gradients that were inferred from a view of their parameter, held until the true gradient arrives.
    guesses: Values,
    /// For each guess that has been compared with the true gradient, 1 if they were equal and 0 if not.
    checks: Vec<Flat>,
    /// The replica's gradient sums from before this backward pass.
    earlier: Sums,
    /// The factor by which this backward pass's gradients are multiplied.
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
        Self(Arc::new(Mutex::new(HookState {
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

    /// Returns the listener for the replica's last backward pass. Each bucket that it sends holds the `earlier` sums
    /// plus `weight` times the gradients of the pass.
    pub(crate) fn listen<M: Module>(
        &self,
        net: &M,
        earlier: &Sums,
        weight: f64,
        counts: Vec<Vec<Count>>,
    ) -> Listener {
        let (mut state, shared) = (self.0.lock(), self.0.clone());
        (state.earlier, state.weight, state.counts) = (earlier.clone(), weight, counts);
        Listener::new(
            net,
            Box::new(move |entry, event, grad| shared.lock().note(entry, event, grad)),
        )
    }

    /// Sends the remaining buckets to the reducer, taking them from the replica's final `sums`.
    pub(crate) fn drain(&self, sums: &Sums, counts: Vec<Vec<Count>>) -> Result<(), Error> {
        let mut state = self.0.lock();
        (state.earlier, state.counts) = (Sums::default(), counts);
        let Some((plan, _)) = state.outlet.clone() else {
            return Ok(());
        };
        for entries in &plan.buckets[state.next.0..] {
            state.send_bucket(sums.select(entries));
        }
        // Failing here stops the replica at once. The caller sees the reducer's error instead of this placeholder.
        match plan.reducer_failed.load(SeqCst) {
            true => Err(Error::loss("its gradients could not be sent")),
            false => Ok(()),
        }
    }

    /// Returns the gradient order that the hook has seen, and whether every gradient that it sent was final.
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

impl HookState {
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
        // The last bucket is sent only after the pass ends, so that none of its gradients can grow afterwards.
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
            let mut sums = self.earlier.select(entries);
            let mut grads = vec![None; self.finished.len()];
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

/// One replica's gradients and losses for the current update.
#[derive(Default)]
pub(crate) struct Contribution {
    /// The replica's weighted gradients, including those of earlier batches.
    pub(crate) sums: Sums,
    /// The loss of each piece.
    pub(crate) tallies: Vec<Tally>,
    /// The loss values that are still on a CUDA card. They are read later, so that the replica's thread does not wait.
    pub(crate) unread: Vec<Flat>,
    pub(crate) hook: Option<GradientHook>,
    /// Whether the closure has to run again with all weights in place, for example because it froze a clone of a weight
    /// that was still arriving.
    pub(crate) needs_weights: bool,
}

impl Contribution {
    /// Reads the `unread` loss values from the device `own`, and stores them in the tallies.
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
