//! The loop of MPI's thread. A transfer moves only while it is polled, but the thread may share its core with a
//! replica, so it yields or sleeps between polls.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

use mpi::Rank;
use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;

use super::speed::Speed;
use super::tasks::Tasks;
use super::transfer;
use crate::comm::group::mailbox::{Lane, Message};
use crate::comm::group::wire::Post;

/// The bounds of the MPI thread's sleep between polls, which is an eighth of the time since anything last happened.
const SHORTEST_SLEEP: Duration = Duration::from_micros(30);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
const LONGEST_SLEEP_IN_FLIGHT: Duration = Duration::from_micros(150);

/// On a fast network the next message comes soon, so for this long after a message the MPI thread only yields its core
/// instead of sleeping.
const AWAKE: Duration = Duration::from_millis(2);

/// What another thread asks of the thread that polls MPI.
pub(super) enum Command {
    Send(usize, Message),
    /// A thread is about to wait for a message, so the poller should wake up and poll often.
    Expect,
    Stop,
    Abort,
}

pub(super) struct Poller {
    world: Rc<SimpleCommunicator>,
    post: Arc<Post>,
    sends: Tasks,
    receives: Tasks,
    speed: Speed,
    /// The bytes of large buffers that have been received, but not yet added to `speed`, the bandwidth estimate.
    arrived: Rc<Cell<usize>>,
    /// Whether the last message sent was for sharded weights, which are needed within one layer's compute time. The
    /// poller then sleeps instead of yielding: a thread that has yielded gets a shared core back too late, but a thread
    /// that has slept gets it at once.
    is_beside_compute: bool,
    is_stopped: bool,
}

impl Poller {
    pub(super) fn new(world: SimpleCommunicator, post: Arc<Post>) -> Self {
        Self {
            world: Rc::new(world),
            post,
            sends: Tasks::default(),
            receives: Tasks::default(),
            speed: Speed::default(),
            arrived: Rc::default(),
            is_beside_compute: false,
            is_stopped: false,
        }
    }

    /// Sends and receives messages until the poller has been told to stop and no transfer is in flight.
    pub(super) fn run(mut self, inbox: &Receiver<Command>) {
        let mut latest_event = Instant::now();
        while !(self.is_stopped && self.is_idle()) {
            let (start, was_receiving) = (Instant::now(), !self.receives.is_empty());
            let first = self.rest(inbox, latest_event.elapsed());
            let has_commands = first.is_some();
            for command in first.into_iter().chain(inbox.try_iter()) {
                self.obey(command);
            }
            let has_sent = self.sends.advance();
            self.accept_arrivals();
            let has_received = self.receives.advance();
            if has_commands || has_sent || has_received {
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

    /// Yields the core, or sleeps until a command comes or a short time has passed, and returns the command if there is
    /// one. `quiet` is the time since anything last happened.
    fn rest(&self, inbox: &Receiver<Command>, quiet: Duration) -> Option<Command> {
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

    fn obey(&mut self, command: Command) {
        match command {
            Command::Send(to, message) => {
                self.is_beside_compute =
                    matches!(message, Message::Data { lane, .. } if lane != Lane::Ordered);
                let (world, frame_bytes) = (self.world.clone(), self.speed.frame_bytes());
                // The send queues are keyed by distance from this rank, so that not all processes serve the same peer
                // first.
                let distance = (to as Rank - world.rank()).rem_euclid(world.size());
                self.sends.push(distance as usize, move |pause| {
                    let to = world.process_at_rank(to as Rank);
                    transfer::send(&to, message, frame_bytes, pause);
                });
            }
            Command::Expect => {}
            Command::Stop => self.is_stopped = true,
            Command::Abort => self.world.abort(1),
        }
    }

    /// Starts to receive each message whose header, which is sent ahead of its large buffers, has arrived.
    fn accept_arrivals(&mut self) {
        while let Some((header, status)) = transfer::probe(&self.world) {
            let from = status.source_rank() as usize;
            let (world, post) = (self.world.clone(), self.post.clone());
            let arrived = self.arrived.clone();
            self.receives.push(from, move |pause| {
                let (message, framed_bytes) = transfer::receive(&world, header, status, pause);
                arrived.update(|bytes| bytes + framed_bytes);
                if matches!(message, Message::Ping) {
                    post.wire.send(from, Message::Pong);
                }
                post.mailbox.deliver(from, message);
            });
        }
    }
}
