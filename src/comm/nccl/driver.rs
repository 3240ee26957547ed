//! The thread that drives NCCL for a clique's cards in this process.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use derive_more::From;
use parking_lot::{Condvar, Mutex};

use super::CURE;
use super::ffi::{Ranks, UniqueId};
use super::operation::{Fence, Operation, Pinned, ordinal};
use crate::comm::group::Call;
use crate::device::Endpoint;
use crate::error::{Error, FaultKind};
use crate::util::panics::catch;

/// How often the clique's thread polls NCCL for the end of a job.
const BETWEEN_LOOKS: Duration = Duration::from_micros(50);
/// How often the clique's thread checks for a timeout or a failure in the process group, which costs more than a poll.
const BETWEEN_CHECKS: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub(super) struct JobProgress {
    pub(super) succeeded: AtomicUsize,
    /// Set when a job fails or the `Clique` is dropped. The clique's thread then aborts the communicator and ends.
    pub(super) is_over: AtomicBool,
}

pub(super) struct Submitted {
    /// The operations of each of this process's cards.
    pub(super) operations: Vec<Vec<Operation<Pinned>>>,
    pub(super) fences: Vec<Fence>,
    pub(super) call: Call,
    pub(super) timeout: Duration,
    pub(super) reply: Sender<Result<(), Error>>,
}

/// Why a job has ended early.
#[derive(From)]
enum Stop {
    /// An error message from NCCL or from the CUDA driver.
    Failed(String),
    Overdue,
    /// The failure of a card, or of the job's collective call.
    Told(Error),
}

pub(super) fn overdue(timeout: Duration) -> Error {
    Error::config(format!("NCCL did not finish within {timeout:?}; {CURE}"))
}

/// The state of the thread that runs a clique's jobs on NCCL, one after another.
pub(super) struct CliqueThread {
    pub(super) id: UniqueId,
    pub(super) cards: Vec<Endpoint>,
    pub(super) first: usize,
    pub(super) size: usize,
    pub(super) progress: Arc<JobProgress>,
}

impl CliqueThread {
    pub(super) fn serve(self, queue: Receiver<Submitted>) {
        let mut ranks = None;
        for job in queue {
            let (call, reply, timeout) = (job.call.clone(), job.reply.clone(), job.timeout);
            let outcome = catch(|| self.run(&mut ranks, job));
            let error = match outcome.unwrap_or_else(|panic| Err(panic.into())) {
                Ok(()) => {
                    self.progress.succeeded.fetch_add(1, SeqCst);
                    let _ = reply.send(Ok(()));
                    continue;
                }
                Err(Stop::Told(error)) => error,
                Err(Stop::Failed(message)) => Error::config(message),
                Err(Stop::Overdue) if call.is_alone() => overdue(timeout),
                Err(Stop::Overdue) => call.roll_call(),
            };
            self.progress.is_over.store(true, SeqCst);
            // The call is failed here, because the program's threads may be waiting for a process that itself waits in
            // NCCL for this process.
            call.fail(&error);
            let _ = reply.send(Err(error));
            break;
        }
        // Dropping `ranks` aborts the communicator. That comes last, since it may wait for processes that abort only
        // once they have heard of the failure.
        drop(ranks);
    }

    /// Waits for the inputs of `job`, and runs it on the communicator in `ranks`. The first job creates that
    /// communicator.
    fn run(&self, ranks: &mut Option<Ranks>, job: Submitted) -> Result<(), Stop> {
        for (fence, card) in job.fences.into_iter().zip(&self.cards) {
            fence().map_err(|message| card.fault(FaultKind::Lost, message))?;
        }
        let ordinals = Vec::from_iter(self.cards.iter().filter_map(ordinal));
        let _turn = Turn::take(&ordinals);
        let (start, mut checked) = (Instant::now(), Instant::now());
        let pause = &mut || {
            std::thread::sleep(BETWEEN_LOOKS);
            if checked.elapsed() < BETWEEN_CHECKS {
                return Ok(());
            }
            checked = Instant::now();
            job.call.check()?;
            let is_overdue = start.elapsed() > job.timeout || job.call.has_roll_call();
            match self.progress.is_over.load(SeqCst) {
                true => Err(Stop::Failed("NCCL was given up".to_owned())),
                false if is_overdue => Err(Stop::Overdue),
                false => Ok(()),
            }
        };
        if let Some(ranks) = ranks {
            return ranks.run(job.operations, pause);
        }
        let ranks = ranks.insert(Ranks::open(&ordinals, self.first, self.size)?);
        ranks.connect(self.id, pause)?;
        ranks.run(job.operations, pause)
    }
}

/// The ordinals of the cards on which some clique is running a job.
static BUSY: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
static FREED: Condvar = Condvar::new();

/// A clique's exclusive use of the cards with these ordinals, until it is dropped. Two communicators that ran on a card
/// at once could deadlock.
struct Turn<'a>(&'a [usize]);

impl<'a> Turn<'a> {
    /// Waits until all cards in `ordinals` are free, and takes them at once. Two cliques that each held some could
    /// deadlock.
    fn take(ordinals: &'a [usize]) -> Self {
        let mut busy = BUSY.lock();
        FREED.wait_while(&mut busy, |busy| {
            ordinals.iter().any(|card| busy.contains(card))
        });
        busy.extend(ordinals);
        Self(ordinals)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        BUSY.lock().retain(|card| !self.0.contains(card));
        FREED.notify_all();
    }
}
