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
use crate::engine::denominators::Count;
use crate::error::Error;
use crate::params::Values;
use crate::util::tensor::Flat;

/// The gradient buckets of one update, and when each gradient is expected to be finished. All replicas' hooks share it.
pub(super) struct BucketPlan {
    /// The indices of the parameters in each bucket.
    pub(super) buckets: Vec<Vec<usize>>,
    /// How many times each gradient was added to in the closure's previous backward pass. After that many, the gradient
    /// counts as finished. If this process has no such record, none does until the backward pass ends.
    pub(super) expected: Option<Arc<GradientOrder>>,
    pub(super) reducer_failed: AtomicBool,
}

/// One replica's gradients for one bucket, as its backward hook sends them to the thread that reduces them.
pub(super) struct ReadyBucket {
    pub(super) sums: Sums,
    /// For each of the replica's micro-batches, how many items each loss term is a mean over.
    pub(super) counts: Vec<Vec<Count>>,
    pub(super) stream: StreamId,
}

/// Which gradients form each bucket, and the channel on which finished buckets go to the thread that reduces them.
type Outlet = (Arc<BucketPlan>, Sender<ReadyBucket>);

pub(crate) struct GradientHook(Arc<Mutex<HookState>>);

#[derive(Default)]
struct HookState {
    /// Where finished buckets are sent. It is `None` in a backward pass that only records the order of the gradients.
    outlet: Option<Outlet>,
    order: GradientOrder,
    /// How many times this backward pass has added to any gradient so far.
    position: usize,
    /// The gradients that the backward pass is not expected to add to again, held until their bucket is sent.
    finished: Values,
    /// The index of the next bucket to send, and how many of its gradients are known to be finished.
    next: (usize, usize),
    is_sent: Vec<bool>,
    has_grown_since: bool,
    /// The finished gradients that were inferred early from the gradient of a view of their parameter. They are held to
    /// be compared with the true gradient when it arrives.
    guesses: Values,
    /// A parameter's gradient can be sent before the backward pass has reached it, as a guess from the gradient of its
    /// reshaped view. Each tensor here is 1 if such a guess has turned out to equal the true gradient, and 0 if not.
    checks: Vec<Flat>,
    /// The replica's gradient sums from before this backward pass.
    earlier: Sums,
    /// The factor by which this backward pass's gradients are multiplied.
    weight: f64,
    counts: Vec<Vec<Count>>,
}

impl GradientHook {
    pub(super) fn new(entries: usize, outlet: Option<Outlet>) -> Self {
        Self(Arc::new(Mutex::new(HookState {
            outlet,
            order: GradientOrder::new(entries),
            finished: vec![None; entries],
            is_sent: vec![false; entries],
            guesses: vec![None; entries],
            ..HookState::default()
        })))
    }

    /// Returns the autodiff callback that sends finished buckets during the replica's last backward pass. Each bucket
    /// holds the `earlier` accumulated gradients plus `weight` times the new ones.
    pub(crate) fn listen<M: Module>(
        &self,
        net: &M,
        earlier: &Sums,
        weight: f64,
        counts: &[Vec<Count>],
    ) -> Listener {
        let (mut state, shared) = (self.0.lock(), self.0.clone());
        (state.earlier, state.weight, state.counts) = (earlier.clone(), weight, counts.to_vec());
        let note = move |entry, event, grad: &dyn Fn() -> _| shared.lock().note(entry, event, grad);
        Listener::new(net, Box::new(note))
    }

    /// Sends the buckets that have not yet gone to the thread that reduces them, taking them from the replica's final
    /// gradients, `sums`.
    pub(crate) fn drain(&self, sums: &Sums, counts: &[Vec<Count>]) -> Result<(), Error> {
        let mut state = self.0.lock();
        (state.earlier, state.counts) = (Sums::default(), counts.to_vec());
        let Some((plan, _)) = state.outlet.clone() else {
            return Ok(());
        };
        for entries in &plan.buckets[state.next.0..] {
            state.send_bucket(sums.select(entries));
        }
        // Failing here stops the replica at once. The user sees the error of the thread that reduces the gradients,
        // instead of this placeholder.
        match plan.reducer_failed.load(SeqCst) {
            true => Err(Error::loss("its gradients could not be sent")),
            false => Ok(()),
        }
    }

    /// Returns the order in which the backward pass finished the gradients, and whether every gradient that was sent
    /// early had its final value. `endpoint` is the replica's device.
    pub(super) fn finish(
        self,
        transport: &Transport,
        endpoint: &Endpoint,
    ) -> Result<(GradientOrder, bool), Error> {
        let mut state = self.0.lock();
        if !state.checks.is_empty() {
            let least = cat(std::mem::take(&mut state.checks)).min();
            state.has_grown_since |= transport.read_number(least, endpoint)? != 1.0;
        }
        Ok((std::mem::take(&mut state.order), !state.has_grown_since))
    }
}

impl Drop for GradientHook {
    /// Closes the channel for buckets. burn's graph may still hold this hook's callback, which would otherwise keep the
    /// receiving thread waiting.
    fn drop(&mut self) {
        self.0.lock().outlet = None;
    }
}

impl HookState {
    fn note(&mut self, entry: usize, event: Event, grad: &dyn Fn() -> Option<Flat>) {
        if event == Event::Known {
            if let Some(guess) = self.guesses[entry].take()
                && let Some(known) = grad()
                && !share_memory(&guess.clone().into(), &known.clone().into())
            {
                self.checks.push(guess.equal(known).all().float());
            }
            return;
        }
        self.position += 1;
        let additions = self.order.add(entry, self.position);
        self.has_grown_since |= self.is_sent[entry];
        let Some((plan, _)) = self.outlet.clone() else {
            return;
        };
        let expected = plan.expected.as_ref().map(|order| order.additions[entry].0);
        if expected.is_some_and(|expected| additions >= expected) && !self.is_sent[entry] {
            let grad = grad();
            self.guesses[entry] = grad.clone().filter(|_| event == Event::Guessed);
            self.finished[entry] = grad;
        }
        // The last bucket is sent only after the backward pass ends, so that nothing can be added to its gradients
        // afterwards.
        while self.next.0 + 1 < plan.buckets.len() {
            let entries = &plan.buckets[self.next.0];
            let is_finished = |entry: &&usize| self.finished[**entry].is_some();
            let unchecked = entries[self.next.1..].iter();
            self.next.1 += unchecked.take_while(is_finished).count();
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
