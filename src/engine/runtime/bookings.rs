//! Choosing the replicas of a call, among calls from many threads.
//!
//! A call must choose its replicas before it sends its input, and choosing a busy replica would leave it behind a long
//! call while another replica comes free. So the call waits here for free replicas, and *books* them.
//!
//! Calls book in the order of their arrival. But while a call waits for earlier calls, later calls may take the
//! replicas that are idle meanwhile. Once the earlier calls have ended, no call overtakes the waiting one, so none
//! starves.
//!
//! A booking only steers other calls away. A separate lock keeps two jobs off one replica's threads, and nothing that
//! holds that lock ever waits for a booking.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use super::lanes::{may_block, own_replica};
use super::mesh::Mesh;

thread_local! {
    static BOOKINGS_HELD: Cell<usize> = const { Cell::new(0) };
}

/// A call's request for `count` replicas out of `among`, which lists the preferred replicas first.
#[derive(Debug)]
pub(crate) struct BookingRequest {
    pub(crate) count: usize,
    pub(crate) among: Vec<usize>,
    /// How many other calls may be ahead of this call on a replica. With 1, the input is sent while the previous call
    /// runs.
    pub(crate) ahead: usize,
    /// If failed devices are to be skipped, the version of the list of live devices for which the call was planned.
    /// `None` accepts any replica.
    pub(crate) epoch: Option<u64>,
}

/// A call's place in the order of arrival.
type Ticket = u64;

#[derive(Debug, Default)]
pub(super) struct Bookings {
    /// For each replica, the calls whose closure has yet to end there.
    booked: Vec<Vec<Ticket>>,
    /// For each replica, how many of the calls that reserved it have not returned. A GPU may still be busy after a
    /// call's closure ends.
    open: Vec<usize>,
    waiting: VecDeque<Waiter>,
    next: Ticket,
}

#[derive(Debug)]
struct Waiter {
    ticket: Ticket,
    request: BookingRequest,
    /// The CPU replica whose job the waiting thread can run itself, without a hand-over to another thread, if there is
    /// one.
    own: Option<usize>,
    /// Receives the indices of the reserved replicas, or `None` if too many devices have failed.
    answer: Arc<OnceLock<Option<Vec<usize>>>>,
}

impl Waiter {
    fn usable(&self, mesh: &Mesh) -> impl Iterator<Item = usize> {
        let is_usable = |replica: &usize| {
            (self.request.epoch)
                .is_none_or(|epoch| mesh.transport.health.is_usable(*replica, epoch))
        };
        self.request.among.iter().copied().filter(is_usable)
    }
}

impl Bookings {
    pub(super) fn new(replicas: usize) -> Self {
        Self {
            booked: vec![Vec::new(); replicas],
            open: vec![0; replicas],
            ..Self::default()
        }
    }

    /// Whether enough replicas are free for the waiting call `waiter`, counting only the calls that arrived before the
    /// one numbered `before`.
    fn has_room(&self, waiter: &Waiter, before: Ticket, mesh: &Mesh) -> bool {
        let request = &waiter.request;
        let is_counted = |ticket: &&Ticket| **ticket < before;
        let calls = |replica: usize| self.booked[replica].iter().filter(is_counted);
        let is_free = |&replica: &usize| calls(replica).count() <= request.ahead;
        // A call that needs all the replicas it may use, which all have the same calls queued, leaves none idle by
        // queueing on them now.
        let is_level = |&replica: &usize| calls(replica).eq(calls(request.among[0]));
        waiter.usable(mesh).filter(is_free).count() >= request.count
            || (request.among.len() == request.count && request.among.iter().all(is_level))
    }

    /// Reserves the least busy replicas for the call at `place` in the queue, or tells it that too many devices have
    /// failed.
    fn answer(&mut self, place: usize, mesh: &Mesh) {
        let waiter = self.waiting.remove(place).expect("it is in the queue");
        let BookingRequest { count, ahead, .. } = &waiter.request;
        let mut chosen = Vec::from_iter(waiter.usable(mesh).enumerate());
        chosen.sort_by_key(|&(_, at)| {
            (
                self.booked[at].len() > *ahead,
                self.open[at],
                waiter.own != Some(at),
                mesh.handles(at),
            )
        });
        chosen.truncate(*count);
        chosen.sort_unstable();
        let chosen = (chosen.len() == *count)
            .then(|| Vec::from_iter(chosen.into_iter().map(|(_, replica)| replica)));
        for &replica in chosen.iter().flatten() {
            self.booked[replica].push(waiter.ticket);
            self.open[replica] += 1;
        }
        waiter.answer.get_or_init(|| chosen);
    }

    fn serve(&mut self, mesh: &Mesh) {
        let mut place = 0;
        while let Some(waiter) = self.waiting.get(place) {
            if self.has_room(waiter, Ticket::MAX, mesh)
                || waiter.usable(mesh).count() < waiter.request.count
            {
                self.answer(place, mesh);
            } else if self.has_room(waiter, waiter.ticket, mesh) {
                return;
            } else {
                place += 1;
            }
        }
    }
}

impl Mesh {
    /// Waits for the requested replicas and reserves them, which steers other threads' calls away. Returns `None` if so
    /// many devices have failed that the batch has to be split anew.
    pub(crate) fn book(&self, request: BookingRequest) -> Option<Booking<'_>> {
        let answer = Arc::new(OnceLock::new());
        let mut queue = self.bookings.lock();
        let ticket = queue.next;
        let place = queue.waiting.len();
        queue.next += 1;
        queue.waiting.push_back(Waiter {
            ticket,
            request,
            own: own_replica(&self.threads),
            answer: answer.clone(),
        });
        // A thread that has already reserved replicas, or belongs to a rayon pool, does not wait for free ones. Their
        // current users could be waiting for this very thread: as its outer call, or because their tensor operations
        // need its pool.
        match BOOKINGS_HELD.get() == 0 && may_block() {
            true => queue.serve(self),
            false => queue.answer(place, self),
        }
        drop(queue);
        let replicas = answer.wait().clone()?;
        BOOKINGS_HELD.set(BOOKINGS_HELD.get() + 1);
        Some(Booking {
            mesh: self,
            ticket,
            replicas,
        })
    }
}

/// A reservation of replicas for one call, which steers concurrent calls to other replicas. It must be dropped on the
/// thread that made it.
pub(crate) struct Booking<'a> {
    mesh: &'a Mesh,
    ticket: Ticket,
    /// The indices of the reserved replicas, in the order in which the request listed them.
    pub(crate) replicas: Vec<usize>,
}

impl Booking<'_> {
    /// Ends this call's reservation of `replica`, if it still has one. Returns whether another call then has it
    /// reserved.
    pub(super) fn release(&self, replica: usize) -> bool {
        let mut queue = self.mesh.bookings.lock();
        if !queue.booked[replica].contains(&self.ticket) {
            return false;
        }
        queue.booked[replica].retain(|&ticket| ticket != self.ticket);
        queue.serve(self.mesh);
        !queue.booked[replica].is_empty()
    }
}

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        BOOKINGS_HELD.set(BOOKINGS_HELD.get() - 1);
        for &replica in &self.replicas {
            self.mesh.bookings.lock().open[replica] -= 1;
            self.release(replica);
        }
    }
}
