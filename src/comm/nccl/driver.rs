//! The thread that drives one NCCL communicator for this process's cards.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::ffi::Ranks;
use super::operation::{Fence, Operation, Pinned, ordinal};
use super::{CURE, failure};
use crate::comm::group::Call;
use crate::device::Endpoint;
use crate::error::{Error, FaultKind};
use crate::util::panics::catch;

/// How often the thread that drives NCCL polls it, to see whether the submitted calls have ended.
const BETWEEN_LOOKS: Duration = Duration::from_micros(50);
/// How often a wait for NCCL checks for a timeout or a failure in the process group, which costs more than polling
/// NCCL.
const BETWEEN_CHECKS: Duration = Duration::from_millis(10);

/// What the handle of an NCCL communicator (`NcclComm`) shares with the thread that makes its NCCL calls.
#[derive(Debug, Default)]
pub(crate) struct NcclCommState {
    /// The communicator's `ncclUniqueId`, from `ffi::unique_id`.
    pub(super) id: Vec<u8>,
    /// This process's cards, which have the NCCL ranks from `first` on.
    pub(crate) cards: Vec<Endpoint>,
    pub(crate) first: usize,
    /// The number of GPUs in the NCCL communicator, over all processes.
    pub(crate) size: usize,
    /// The number of jobs (lists of NCCL calls) that have succeeded on this communicator.
    pub(super) succeeded: AtomicUsize,
    /// Set when NCCL calls fail or the `NcclComm` is dropped. Its thread then aborts the communicator and ends.
    pub(super) is_over: AtomicBool,
}

pub(super) struct Submitted {
    /// The NCCL calls to make on each of this process's GPUs.
    pub(super) operations: Vec<Vec<Operation<Pinned>>>,
    pub(super) fences: Vec<Fence>,
    pub(super) call: Call,
    pub(super) timeout: Duration,
    pub(super) reply: Sender<Result<(), Error>>,
}

pub(super) fn overdue(timeout: Duration) -> Error {
    failure(format!("NCCL did not finish within {timeout:?}; {CURE}"))
}

impl NcclCommState {
    /// Runs the lists of NCCL calls that arrive in `queue`, one after another, until one fails.
    pub(super) fn serve(&self, queue: Receiver<Submitted>) {
        let mut ranks = None;
        for job in queue {
            let (call, reply) = (job.call.clone(), job.reply.clone());
            let outcome = catch(|| self.drive(&mut ranks, job));
            if let Err(error) = outcome.map_err(failure).flatten() {
                self.is_over.store(true, SeqCst);
                // All processes are told of the failure from this thread, because the program's threads may be waiting
                // for a process that itself waits in NCCL for this process.
                call.fail(&error);
                let _ = reply.send(Err(error));
                break;
            }
            self.succeeded.fetch_add(1, SeqCst);
            let _ = reply.send(Ok(()));
        }
        // Dropping `ranks` aborts the communicator. That comes last, since it may wait for processes that abort only
        // once they have heard of the failure.
        drop(ranks);
    }

    /// Waits for the inputs of the NCCL calls in `job`, and runs the calls on the communicator in `ranks`, which is
    /// created first if it is `None`.
    fn drive(&self, ranks: &mut Option<Ranks>, job: Submitted) -> Result<(), Error> {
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
            match self.is_over.load(SeqCst) {
                true => Err(failure("NCCL was given up")),
                false if is_overdue && job.call.is_alone() => Err(overdue(job.timeout)),
                false if is_overdue => Err(job.call.roll_call()),
                false => Ok(()),
            }
        };
        if let Some(ranks) = ranks {
            return ranks.run(job.operations, pause);
        }
        let ranks = ranks.insert(Ranks::open(&ordinals, self.first, self.size)?);
        ranks.connect(&self.id, pause)?;
        ranks.run(job.operations, pause)
    }
}

/// The CUDA ordinals of the GPUs on which some NCCL communicator of this process is running collectives.
static BUSY: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
static FREED: Condvar = Condvar::new();

/// A lock that reserves the GPUs with these CUDA ordinals for one NCCL communicator, until it is dropped. Two
/// communicators that ran on a GPU at once could deadlock.
struct Turn<'a>(&'a [usize]);

impl<'a> Turn<'a> {
    /// Waits until no NCCL communicator is using any GPU in `ordinals`, and reserves them all at once. Two
    /// communicators that each held some could deadlock.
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
