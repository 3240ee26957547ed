//! The loop of MPI's thread. A transfer moves only while it is polled, but the thread may share its core with a replica.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use mpi::Rank;
use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;

use super::speed::Speed;
use super::tasks::Tasks;
use super::transfer::{self, Arrival};
use crate::comm::group::mailbox::{Head, Lane, Mailbox, Message};

/// The thread sleeps for an eighth of the time since anything last happened, within these bounds.
const SHORTEST_SLEEP: Duration = Duration::from_micros(30);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
const LONGEST_SLEEP_IN_FLIGHT: Duration = Duration::from_micros(150);

/// On fast links the next event is near, so for this long after the last one the thread only yields its core.
const AWAKE: Duration = Duration::from_millis(2);

pub(super) enum Order {
    Send(usize, Message),
    /// A thread is about to wait for a message.
    Expect,
    Stop,
    Abort,
}

pub(super) struct Poller {
    world: Rc<SimpleCommunicator>,
    mailbox: Arc<Mailbox>,
    /// The poller answers a ping by giving itself an order.
    orders: Sender<Order>,
    sends: Tasks,
    receives: Tasks,
    speed: Speed,
    /// The bytes that have arrived in frames since `speed` was last told.
    arrived: Rc<Cell<usize>>,
    /// Whether the latest message that was sent belongs to sharded weights. Each of those is needed within a layer's
    /// time. A thread that has yielded gets a shared core back too late for that, and one that has slept gets it at once.
    is_beside_compute: bool,
    is_stopped: bool,
}

impl Poller {
    pub(super) fn new(
        world: SimpleCommunicator,
        mailbox: Arc<Mailbox>,
        orders: Sender<Order>,
    ) -> Self {
        Self {
            world: Rc::new(world),
            mailbox,
            orders,
            sends: Tasks::default(),
            receives: Tasks::default(),
            speed: Speed::default(),
            arrived: Rc::default(),
            is_beside_compute: false,
            is_stopped: false,
        }
    }

    /// Sends and receives until it has been told to stop and nothing is in flight.
    pub(super) fn run(mut self, inbox: &Receiver<Order>) {
        let mut latest_event = Instant::now();
        while !(self.is_stopped && self.is_idle()) {
            let (start, was_receiving) = (Instant::now(), !self.receives.is_empty());
            let first = self.rest(inbox, latest_event.elapsed());
            let has_orders = first.is_some();
            for order in first.into_iter().chain(inbox.try_iter()) {
                self.obey(order);
            }
            let has_sent = self.sends.advance();
            self.accept_arrivals();
            let has_received = self.receives.advance();
            if has_orders || has_sent || has_received {
                latest_event = Instant::now();
            }
            let arrived = self.arrived.take();
            if was_receiving || arrived > 0 {
                self.speed.note(arrived, start.elapsed());
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.sends.is_empty() && self.receives.is_empty()
    }

    /// Leaves the core to others for a while, or until an order comes. Nothing has happened for `quiet`.
    fn rest(&self, inbox: &Receiver<Order>, quiet: Duration) -> Option<Order> {
        if self.speed.is_fast() && quiet < AWAKE && !self.is_beside_compute {
            thread::yield_now();
            return inbox.try_recv().ok();
        }
        let longest = match self.is_idle() {
            true => LONGEST_SLEEP,
            false => LONGEST_SLEEP_IN_FLIGHT,
        };
        let sleep = (quiet / 8).clamp(SHORTEST_SLEEP, longest);
        inbox.recv_timeout(sleep).ok()
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Send(to, message) => {
                self.is_beside_compute =
                    matches!(message.head, Head::Data { lane, .. } if lane != Lane::Ordered);
                let (world, frame_bytes) = (self.world.clone(), self.speed.frame_bytes());
                // The queues take turns from the next process on, so that no link is everyone's first.
                let distance = (to as Rank - world.rank()).rem_euclid(world.size());
                self.sends.push(distance as usize, move |pause| {
                    let to = world.process_at_rank(to as Rank);
                    transfer::send(&to, message, frame_bytes, pause);
                });
            }
            Order::Expect => {}
            Order::Stop => self.is_stopped = true,
            Order::Abort => self.world.abort(1),
        }
    }

    /// Starts to receive each message whose header has come.
    fn accept_arrivals(&mut self) {
        while let Some(arrival) = Arrival::probe(&self.world) {
            let from = arrival.from;
            let (world, mailbox) = (self.world.clone(), self.mailbox.clone());
            let (orders, arrived) = (self.orders.clone(), self.arrived.clone());
            self.receives.push(from, move |pause| {
                let (message, framed_bytes) = arrival.receive(&world, pause);
                arrived.update(|bytes| bytes + framed_bytes);
                if matches!(message.head, Head::Ping) {
                    let _ = orders.send(Order::Send(from, Head::Pong.into()));
                }
                mailbox.deliver(from, message);
            });
        }
    }
}
