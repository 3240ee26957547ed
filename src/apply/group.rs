//! The replicas of one call, meeting to exchange small tensors.

use std::cell::RefCell;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use burn::module::ParamId;
use burn::tensor::Tensor;

use super::workers::is_worker;
use crate::lock::lock;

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

/// What a meeting is about: a layer, and whether this is its backward pass.
pub(crate) type Topic = (ParamId, bool);

/// What each member brings: a tensor and its weight.
pub(crate) type Offer = (Tensor<2>, f64);

/// The panic of a replica whose meeting cannot take place.
pub(super) struct Stranded(pub(super) String);

#[derive(Debug)]
pub(crate) struct Group {
    pub(crate) size: usize,
    pub(crate) graphs: Graphs,
    timeout: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    topic: Option<Topic>,
    arrived: Vec<(usize, Offer)>,
    meetings: u64,
    /// The offers of the last meeting. The next one needs every member, so all have read these.
    minutes: Vec<Offer>,
    /// Why there can be no further meeting.
    closed: Option<String>,
}

impl Group {
    pub(crate) fn new(size: usize, graphs: Graphs, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            size,
            graphs,
            timeout,
            state: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    pub(crate) fn seat(self: &Arc<Self>, rank: usize) -> Arc<Seat> {
        Arc::new(Seat {
            group: self.clone(),
            rank,
            notes: Mutex::new(Notes {
                loss_weight: 1.0,
                waited: Duration::ZERO,
                last_meeting: None,
            }),
        })
    }

    /// Allows meetings again, for a second round of jobs.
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

    fn meet(&self, rank: usize, topic: Topic, offer: Offer) -> Result<Vec<Offer>, String> {
        let mut state = lock(&self.state);
        if *state.topic.get_or_insert(topic) != topic {
            return Err("the replicas reached different layers".to_owned());
        }
        let meeting = state.meetings;
        state.arrived.push((rank, offer));
        if state.arrived.len() == self.size && state.closed.is_none() {
            state.arrived.sort_by_key(|(rank, _)| *rank);
            state.minutes = state.arrived.drain(..).map(|(_, offer)| offer).collect();
            state.topic = None;
            state.meetings += 1;
            self.changed.notify_all();
        }
        let is_pending = |state: &mut State| state.meetings == meeting && state.closed.is_none();
        let (state, _) = (self.changed)
            .wait_timeout_while(state, self.timeout, is_pending)
            .unwrap_or_else(PoisonError::into_inner);
        if state.meetings > meeting {
            return Ok(state.minutes.clone());
        }
        let timed_out = || format!("a replica did not arrive within {:?}", self.timeout);
        Err(state.closed.clone().unwrap_or_else(timed_out))
    }
}

/// One replica's place in a group.
#[derive(Debug)]
pub(crate) struct Seat {
    pub(crate) group: Arc<Group>,
    pub(crate) rank: usize,
    notes: Mutex<Notes>,
}

#[derive(Debug)]
struct Notes {
    loss_weight: f64,
    waited: Duration,
    last_meeting: Option<Tensor<2>>,
}

thread_local! {
    static SEAT: RefCell<Option<Arc<Seat>>> = const { RefCell::new(None) };
}

impl Seat {
    /// Runs `work` in this seat. However it ends, nobody waits for this replica afterwards.
    pub(crate) fn occupy<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        struct Leave<'a>(&'a Seat);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                SEAT.set(None);
                let reason = || "a replica ended without reaching the layer".to_owned();
                self.0.group.close(reason);
            }
        }
        SEAT.set(Some(self.clone()));
        let _leave = Leave(self);
        work()
    }

    /// The seat of the replica that runs on this thread, or `None` outside a parallel call.
    pub(crate) fn current() -> Option<Arc<Self>> {
        let seat = SEAT.with_borrow(Clone::clone);
        assert!(
            seat.is_some() || !is_worker(),
            "a SyncBatchNorm was called from a thread that its replica started; call it from the \
             replica's own thread"
        );
        seat
    }

    /// Waits for every member, and returns their offers by rank. Unwinds if one does not come.
    pub(crate) fn meet(&self, topic: Topic, offer: Offer) -> Vec<Offer> {
        let start = Instant::now();
        let offers = self.group.meet(self.rank, topic, offer);
        lock(&self.notes).waited += start.elapsed();
        offers.unwrap_or_else(|reason| {
            self.group.close(|| reason.clone());
            std::panic::resume_unwind(Box::new(Stranded(format!(
                "SyncBatchNorm cannot share its statistics: {reason}; every replica must run the \
                 same SyncBatchNorm layers in the same order, whatever its rows hold"
            ))))
        })
    }

    /// The result of the last meeting that has a backward pass of its own.
    pub(crate) fn last_meeting(&self) -> Option<Tensor<2>> {
        lock(&self.notes).last_meeting.clone()
    }

    pub(crate) fn set_last_meeting(&self, result: Tensor<2>) {
        lock(&self.notes).last_meeting = Some(result);
    }

    /// What this replica's gradients will be multiplied by, relative to the others'.
    pub(crate) fn loss_weight(&self) -> f64 {
        lock(&self.notes).loss_weight
    }

    pub(crate) fn set_loss_weight(&self, weight: f64) {
        lock(&self.notes).loss_weight = weight;
    }

    /// The time spent in meetings.
    pub(crate) fn waited(&self) -> Duration {
        lock(&self.notes).waited
    }
}
