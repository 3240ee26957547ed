//! Where the replicas of one call wait for each other, to exchange small values in host memory.
//!
//! Each replica is a *member*. It brings a contribution under a tag, and goes on when all have come
//! with that tag. A replica that ends, or comes with another tag, closes the rendezvous, and those
//! that wait get an error instead of waiting for ever.

use std::cell::RefCell;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use burn::module::ParamId;
use burn::tensor::Tensor;

use super::workers::is_worker;
use crate::runtime::lock;

/// How the replicas' backward passes relate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Graphs {
    /// There is one graph, and one backward pass after the call.
    Joined,
    /// Each replica has its own graph, and they run backward side by side.
    Separate,
    /// Each replica runs its shard in pieces, so the batch is never there all at once.
    InPieces,
}

/// What an exchange is about: a layer, and whether this is its backward pass.
pub(crate) type Tag = (ParamId, bool);

/// What each member brings: a tensor and its weight.
pub(crate) type Contribution = (Tensor<2>, f64);

/// The panic of a replica whose exchange cannot take place.
pub(super) struct Stranded(pub(super) String);

#[derive(Debug)]
pub(crate) struct Rendezvous {
    pub(crate) size: usize,
    pub(crate) graphs: Graphs,
    timeout: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    tag: Option<Tag>,
    arrived: Vec<(usize, Contribution)>,
    exchanges: u64,
    /// The contributions of the last exchange. The next one needs every member, so all have read these.
    gathered: Vec<Contribution>,
    /// Why there can be no further exchange.
    closed: Option<String>,
}

impl Rendezvous {
    pub(crate) fn new(size: usize, graphs: Graphs, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            size,
            graphs,
            timeout,
            state: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    pub(crate) fn member(self: &Arc<Self>, index: usize) -> Arc<Member> {
        Arc::new(Member {
            rendezvous: self.clone(),
            index,
            notes: Mutex::new(Notes {
                loss_weight: 1.0,
                waited: Duration::ZERO,
                last_result: None,
            }),
        })
    }

    /// Allows exchanges again, for a second round of jobs.
    pub(crate) fn reopen(&self) {
        lock(&self.state).closed = None;
    }

    fn close(&self, reason: impl FnOnce() -> String) {
        let mut state = lock(&self.state);
        state.closed.get_or_insert_with(reason);
        if !state.arrived.is_empty() {
            self.changed.notify_all();
        }
    }

    fn all_gather(
        &self,
        index: usize,
        tag: Tag,
        contribution: Contribution,
    ) -> Result<Vec<Contribution>, String> {
        let mut state = lock(&self.state);
        if *state.tag.get_or_insert(tag) != tag {
            return Err("the replicas reached different layers".to_owned());
        }
        let exchange = state.exchanges;
        state.arrived.push((index, contribution));
        if state.arrived.len() == self.size && state.closed.is_none() {
            state.arrived.sort_by_key(|(index, _)| *index);
            state.gathered = state
                .arrived
                .drain(..)
                .map(|(_, contribution)| contribution)
                .collect();
            state.tag = None;
            state.exchanges += 1;
            self.changed.notify_all();
        }
        let is_pending = |state: &mut State| state.exchanges == exchange && state.closed.is_none();
        let (state, _) = (self.changed)
            .wait_timeout_while(state, self.timeout, is_pending)
            .unwrap_or_else(PoisonError::into_inner);
        if state.exchanges > exchange {
            return Ok(state.gathered.clone());
        }
        let timed_out = || format!("a replica did not arrive within {:?}", self.timeout);
        Err(state.closed.clone().unwrap_or_else(timed_out))
    }
}

/// One replica's place in a rendezvous.
#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) rendezvous: Arc<Rendezvous>,
    pub(crate) index: usize,
    notes: Mutex<Notes>,
}

#[derive(Debug)]
struct Notes {
    loss_weight: f64,
    waited: Duration,
    last_result: Option<Tensor<2>>,
}

thread_local! {
    static MEMBER: RefCell<Option<Arc<Member>>> = const { RefCell::new(None) };
}

impl Member {
    /// Runs `work` as this member. However it ends, nobody waits for this replica afterwards.
    pub(crate) fn enter<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        struct Leave<'a>(&'a Member);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                MEMBER.set(None);
                let reason = || "a replica ended without reaching the layer".to_owned();
                self.0.rendezvous.close(reason);
            }
        }
        MEMBER.set(Some(self.clone()));
        let _leave = Leave(self);
        work()
    }

    /// The member that runs on this thread, or `None` outside a parallel call.
    pub(crate) fn current() -> Option<Arc<Self>> {
        let member = MEMBER.with_borrow(Clone::clone);
        assert!(
            member.is_some() || !is_worker(),
            "a SyncBatchNorm was called from a thread that its replica started; call it from the \
             replica's own thread"
        );
        member
    }

    /// Waits for every member, and returns their contributions in order. Unwinds if one does not come.
    pub(crate) fn all_gather(&self, tag: Tag, contribution: Contribution) -> Vec<Contribution> {
        let start = Instant::now();
        let contributions = self.rendezvous.all_gather(self.index, tag, contribution);
        lock(&self.notes).waited += start.elapsed();
        contributions.unwrap_or_else(|reason| {
            self.rendezvous.close(|| reason.clone());
            std::panic::resume_unwind(Box::new(Stranded(format!(
                "SyncBatchNorm cannot share its statistics: {reason}; every replica must run the \
                 same SyncBatchNorm layers in the same order, whatever its rows hold"
            ))))
        })
    }

    /// The result of the last exchange that has a backward pass of its own.
    pub(crate) fn last_result(&self) -> Option<Tensor<2>> {
        lock(&self.notes).last_result.clone()
    }

    pub(crate) fn set_last_result(&self, result: Tensor<2>) {
        lock(&self.notes).last_result = Some(result);
    }

    /// What this replica's gradients will be multiplied by, relative to the others'.
    pub(crate) fn loss_weight(&self) -> f64 {
        lock(&self.notes).loss_weight
    }

    pub(crate) fn set_loss_weight(&self, weight: f64) {
        lock(&self.notes).loss_weight = weight;
    }

    /// The time spent waiting.
    pub(crate) fn waited(&self) -> Duration {
        lock(&self.notes).waited
    }
}
