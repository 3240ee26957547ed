//! Choosing the replicas of a call, among calls from many threads.
//!
//! A request of one row needs one replica, and any will do. It must choose before it sends its input,
//! and choosing a busy one would leave it behind a long call while another replica comes free. So it
//! waits here for a free one, and *books* it. A call that has no choice, such as a large batch, books
//! its replicas without waiting for them. Calls book in the order of their arrival, so none starves.
//!
//! A booking only steers other calls away. It is a lock that keeps two jobs off one replica's
//! threads, and nothing that holds such a lock ever waits for a booking.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::sync::mpsc::{SyncSender, sync_channel};

use parking_lot::Mutex;

thread_local! {
    static BOOKINGS_HELD: Cell<usize> = const { Cell::new(0) };
}

/// A call's need for `count` replicas out of `among`, which has the best first.
#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) count: usize,
    pub(crate) among: Vec<usize>,
    /// How many calls may be ahead of it on a replica. With one, its input travels during that call.
    pub(crate) ahead: usize,
}

#[derive(Debug)]
pub(crate) struct Bookings(Mutex<Queue>);

#[derive(Debug)]
struct Queue {
    /// For each replica, the calls whose closure has yet to end there.
    booked: Vec<usize>,
    /// For each replica, the calls that have not returned. A GPU is still at work after the closure.
    open: Vec<usize>,
    waiting: VecDeque<(Request, SyncSender<Vec<usize>>)>,
}

impl Queue {
    /// The least busy replicas for `request`, unless it had better wait.
    fn choose(&self, request: &Request, may_wait: bool) -> Option<Vec<usize>> {
        let mut chosen = request.among.clone();
        if chosen.len() > request.count {
            chosen.retain(|&replica| !may_wait || self.booked[replica] <= request.ahead);
            chosen.sort_by_key(|&replica| self.open[replica]);
            chosen.truncate(request.count);
            chosen.sort_by_key(|replica| request.among.iter().position(|other| other == replica));
        }
        (chosen.len() == request.count).then_some(chosen)
    }

    fn serve(&mut self, may_wait: bool) {
        while let Some(chosen) =
            (self.waiting.front()).and_then(|(request, _)| self.choose(request, may_wait))
        {
            for &replica in &chosen {
                self.booked[replica] += 1;
                self.open[replica] += 1;
            }
            let (_, caller) = self.waiting.pop_front().expect("it has just been read");
            caller.send(chosen).expect("a caller waits for its answer");
        }
    }
}

impl Bookings {
    pub(crate) fn new(replicas: usize) -> Self {
        Self(Mutex::new(Queue {
            booked: vec![0; replicas],
            open: vec![0; replicas],
            waiting: VecDeque::new(),
        }))
    }

    pub(crate) fn book(&self, request: Request) -> Booking<'_> {
        // Those who hold the bookings could be waiting for this very thread: they are its own outer
        // call, or their tensor operations need its rayon pool.
        let may_wait = BOOKINGS_HELD.get() == 0 && rayon::current_thread_index().is_none();
        let (caller, answer) = sync_channel(1);
        let mut state = self.0.lock();
        state.waiting.push_back((request, caller));
        state.serve(may_wait);
        drop(state);
        let replicas = answer.recv().expect("every request is answered");
        BOOKINGS_HELD.set(BOOKINGS_HELD.get() + 1);
        Booking {
            bookings: self,
            unfinished: Mutex::new(replicas.iter().copied().collect()),
            replicas,
        }
    }
}

/// The replicas of one call. It is dropped on the thread that made it.
pub(crate) struct Booking<'a> {
    bookings: &'a Bookings,
    /// In the order of the request.
    pub(crate) replicas: Vec<usize>,
    unfinished: Mutex<BTreeSet<usize>>,
}

impl Booking<'_> {
    /// Lets the next call have `replica`, and says whether one was waiting for it.
    pub(crate) fn finish(&self, replica: usize) -> bool {
        if !self.unfinished.lock().remove(&replica) {
            return false;
        }
        let mut state = self.bookings.0.lock();
        state.booked[replica] -= 1;
        state.serve(true);
        state.booked[replica] > 0
    }
}

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        BOOKINGS_HELD.set(BOOKINGS_HELD.get() - 1);
        for &replica in &self.replicas {
            self.bookings.0.lock().open[replica] -= 1;
            self.finish(replica);
        }
    }
}
