//! The per-call state of a replica, which code inside the user's closure reaches through a thread-local.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::tensor::{DType, Shape, Tensor};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::rendezvous::{Rendezvous, Topic};
use super::threads::is_replica_thread;
use crate::compat::{Kind, Watermark};
use crate::device::Endpoint;
use crate::error::Error;

/// The panic payload with which this crate stops a replica in the middle of the user's code.
pub(super) enum Abort {
    /// A collective among the replicas cannot complete, which is often the symptom of another replica's failure.
    Stranded(String),
    Failed(Error),
}

#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) rendezvous: Arc<Rendezvous>,
    /// This replica's position among the replicas that take part in the call.
    index: usize,
    pub(crate) endpoint: Endpoint,
    pub(crate) notes: Mutex<Notes>,
}

/// The state that a replica records during a call. Hold its lock for only one statement, and run no tensor operation
/// meanwhile, since an operation may take the lock again.
#[derive(Debug, Default)]
pub(crate) struct Notes {
    /// What this replica's gradients will be multiplied by, relative to the others'.
    #[cfg_attr(
        not(feature = "flex"),
        allow(dead_code, reason = "`SyncBatchNorm` needs flex")
    )]
    pub(crate) loss_weight: f64,
    /// The time that this replica has spent waiting for other replicas.
    pub(crate) waited: Duration,
    has_turn: bool,
    pub(crate) has_all_reduced: bool,
    /// The type that the replica computes in, or `None` if that is the weights' own type.
    pub(crate) compute_dtype: Option<DType>,
    pub(crate) last_result: Option<Tensor<2>>,
    /// The point in autodiff's history of this replica's last differentiable collective, such as a `SyncBatchNorm`'s.
    /// No other replica's loss depends on a newer tensor.
    pub(crate) last_exchange: Option<Watermark>,
    /// The autodiff node id and shape of each sharded weight that the forward pass has all-gathered. Its gradient is
    /// reduce-scattered during the backward pass.
    pub(crate) fetched_weights: Vec<(u64, Shape)>,
    /// Whether the user's closure has reached a sharded weight in a way that cannot all-gather it, and so has to run
    /// again on whole weights.
    pub(crate) needs_weights: bool,
    /// The weight of the current backward pass's gradients in the update. It is `None` outside the backward passes that
    /// this crate starts, as when the closure starts a pass itself.
    pub(crate) sum_weight: Option<f64>,
}

thread_local! {
    static MEMBER: RefCell<Option<Arc<Member>>> = const { RefCell::new(None) };
}

impl Member {
    /// Runs `work` on this thread as replica number `index` of those that synchronise through `rendezvous`. However
    /// `work` ends, no other replica waits for this one afterwards. If `is_timed`, this also waits for the work that
    /// was queued on the device `endpoint`.
    pub(crate) fn run<T>(
        rendezvous: &Arc<Rendezvous>,
        index: usize,
        endpoint: &Endpoint,
        is_timed: bool,
        work: impl FnOnce(&Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let member = Arc::new(Self {
            rendezvous: rendezvous.clone(),
            index,
            endpoint: endpoint.clone(),
            notes: Mutex::default(),
        });
        member.set_loss_weight(1.0);
        MEMBER.set(Some(member.clone()));
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&member)));
        MEMBER.set(None);
        rendezvous.leave(index);
        let result = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        // A remote worker is always waited for, so that a failure is blamed on the right worker.
        let waits = is_timed || endpoint.kind == Kind::Remote;
        rendezvous.transport.sync(waits.then_some(endpoint))?;
        Ok(result)
    }

    /// Returns the context of the replica that runs on this thread, or `None` outside a parallel call.
    pub(crate) fn current(caller: &str) -> Option<Arc<Self>> {
        let member = MEMBER.with_borrow(Clone::clone);
        assert!(
            member.is_some() || !is_replica_thread(),
            "{caller} was called from a thread that its replica started; call it from the \
             replica's own thread"
        );
        member
    }

    /// Runs the user's closure, first waiting for this replica's turn if replicas run one at a time. `is_last` says
    /// that the replica needs no further turn.
    pub(crate) fn in_turn<T>(&self, is_last: bool, closure: impl FnOnce() -> T) -> T {
        self.start_turn();
        let output = closure();
        self.end_turn(is_last);
        output
    }

    fn start_turn(&self) {
        if let Some(turns) = &self.rendezvous.turns {
            self.waiting(|| turns.wait(self.index));
            self.notes.lock().has_turn = true;
        }
    }

    /// If replicas run one at a time, lets the next one run. Returns whether it was this replica's turn.
    fn end_turn(&self, is_last: bool) -> bool {
        let had_turn = std::mem::take(&mut self.notes.lock().has_turn);
        if let Some(turns) = self.rendezvous.turns.as_ref().filter(|_| had_turn) {
            // The device is synced before the turn passes, since a GPU or a worker draws random numbers only when it
            // reaches the queued operation.
            or_abort(self.rendezvous.transport.sync([&self.endpoint]));
            turns.end(self.index, is_last);
        }
        had_turn
    }

    fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = wait();
        self.notes.lock().waited += start.elapsed();
        result
    }

    /// Waits for all replicas, and returns the result of `combine` on their contributions, in the order of the
    /// replicas. `combine` runs once, on any replica's thread. This unwinds if a replica does not arrive.
    pub(crate) fn exchange<C: Send + 'static, R: Clone + Send + 'static>(
        &self,
        topic: Topic,
        contribution: C,
        combine: impl FnOnce(Vec<C>) -> R,
    ) -> R {
        let had_turn = self.end_turn(false);
        let result =
            self.waiting(|| (self.rendezvous).exchange(self.index, &topic, contribution, combine));
        let result = result.unwrap_or_else(|reason| {
            resume_unwind(Box::new(Abort::Stranded(topic.failure(&reason))))
        });
        if had_turn {
            self.start_turn();
        }
        result
    }

    /// Waits for the replicas of all processes that have rows of this batch, and returns the result of `combine` on all
    /// their contributions. `combine` runs once in each process.
    pub(crate) fn exchange_in_group<
        C: Serialize + DeserializeOwned + Send + 'static,
        R: Clone + Send + 'static,
    >(
        &self,
        topic: Topic,
        contribution: C,
        combine: impl FnOnce(Vec<C>) -> R,
    ) -> R {
        let peers = &self.rendezvous.peers;
        self.exchange(topic.clone(), contribution, |own| {
            let all = or_abort(peers.call.all_gather(&peers.name(&topic), own));
            combine(all.into_iter().flatten().collect())
        })
    }

    /// Waits until every replica in this process has ended its forward pass, or one cannot.
    pub(crate) fn await_forward_passes(&self) {
        let _ =
            self.waiting(|| (self.rendezvous).exchange(self.index, &Topic::EndOfForward, (), drop));
    }

    /// Returns the result of the last differentiable collective among the replicas, such as a `SyncBatchNorm`'s, if
    /// any.
    pub(crate) fn last_result(&self) -> Option<Tensor<2>> {
        self.notes.lock().last_result.clone()
    }

    pub(crate) fn set_loss_weight(&self, weight: f64) {
        self.notes.lock().loss_weight = weight;
    }

    pub(crate) fn fetched_weights(&self) -> Vec<(u64, Shape)> {
        self.notes.lock().fetched_weights.clone()
    }
}

/// Returns the value, or unwinds so that the parallel call fails with the error. It is for code that runs inside the
/// user's closure and cannot return a `Result`.
pub(crate) fn or_abort<T>(result: Result<T, Error>) -> T {
    result.unwrap_or_else(|error| resume_unwind(Box::new(Abort::Failed(error))))
}
