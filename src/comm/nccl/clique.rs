//! The cards of one NCCL communicator, and submitting jobs to them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use burn::tensor::StreamId;
use derive_more::Deref;

use super::driver::{CliqueState, Submitted, overdue};
use super::failure;
use super::operation::{Operation, pin};
use crate::comm::group::Call;
use crate::device::Endpoint;
use crate::device::report::Content;
use crate::device::transport::{Transport, deadline};
use crate::error::Error;
use crate::util::panics::catch;
use crate::util::tensor::Flat;

/// The extra time that a clique's thread gets to find the process at fault after a timeout, or to abort its
/// communicator before a new clique starts.
const GRACE: Duration = Duration::from_secs(10);

/// The operations of each of this process's cards, which NCCL runs together.
pub(crate) type GpuJob = Vec<Vec<Operation>>;

/// The CUDA cards of one NCCL communicator, with the queue to the thread that drives this process's cards.
#[derive(Debug, Deref)]
pub(crate) struct Clique {
    #[deref(forward)]
    state: Arc<CliqueState>,
    /// The sequence number of the collective call that made the clique.
    made_in: u64,
    jobs: Sender<Submitted>,
    submitted: AtomicUsize,
}

impl Clique {
    /// Starts the clique's thread, which connects to the other cards when it gets its first job. `counts` is the number
    /// of cards in each process of `call`, which must include every process of the clique.
    pub(super) fn start(id: Vec<u8>, cards: &[Endpoint], counts: &[usize], call: &Call) -> Self {
        let state = Arc::new(CliqueState {
            id,
            cards: cards.to_vec(),
            first: counts[..call.rank()].iter().sum(),
            size: counts.iter().sum(),
            ..CliqueState::default()
        });
        let (jobs, queue) = mpsc::channel();
        let shared = state.clone();
        let thread = std::thread::Builder::new().name("nccl".to_owned());
        thread.spawn(move || shared.serve(queue)).expect("a thread");
        Self {
            state,
            made_in: call.number(),
            jobs,
            submitted: AtomicUsize::new(0),
        }
    }

    /// Drops a clique, and gives its thread some time to free NCCL's memory.
    pub(super) fn retire(self: Arc<Self>) {
        let (state, start) = (Arc::downgrade(&self.state), Instant::now());
        drop(self);
        while state.strong_count() > 0 && start.elapsed() < GRACE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.is_over.load(SeqCst)
    }

    /// Returns the number of the call that made the clique, and how many jobs it has run. The processes may reuse a
    /// clique only if these match in all of them. Returns `None` unless every job so far has succeeded.
    pub(super) fn history(&self) -> Option<(u64, usize)> {
        let jobs = self.submitted.load(SeqCst);
        (self.succeeded.load(SeqCst) == jobs).then_some((self.made_in, jobs))
    }

    pub(crate) fn new_job(&self) -> GpuJob {
        self.cards.iter().map(|_| Vec::new()).collect()
    }

    /// Counts in the traffic report what each card would send and receive if `whole` went once around a ring. This is
    /// an estimate, since NCCL chooses its own route.
    pub(crate) fn count_lap(&self, whole: &Flat, content: Content, transport: &Transport) {
        let bytes = 2 * whole.dims()[0] * whole.dtype().size() * (self.size - 1) / self.size;
        for card in &self.cards {
            transport.meter.transfer([card], content, bytes);
        }
    }

    /// Queues the operations in `job`, which each card makes once the current stream has computed their inputs. It
    /// returns without waiting for the inputs or the operations. If `call` fails, the operations are given up.
    pub(crate) fn submit(
        &self,
        job: GpuJob,
        call: &Call,
        transport: &Transport,
    ) -> Result<Running, Error> {
        // Pinning waits for the thread that launches a card's kernels, so all cards are pinned in parallel.
        let stream = StreamId::current();
        let start = |(own, card): (_, &Endpoint)| {
            let card = card.device.clone();
            blocking::unblock(move || stream.executes(|| catch(|| pin(own, &card))))
        };
        let tasks = Vec::from_iter(job.into_iter().zip(&self.cards).map(start));
        let (mut operations, mut fences) = (Vec::new(), Vec::new());
        for (task, card) in tasks.into_iter().zip(&self.cards) {
            let pinned = deadline::wait(task, transport.timeout);
            let pinned = pinned.ok_or_else(|| transport.silence(card))?;
            let (own, fence) = transport.on_device(card, || pinned.flatten())?;
            operations.push(own);
            fences.push(fence);
        }
        let (reply, outcome) = mpsc::channel();
        self.submitted.fetch_add(1, SeqCst);
        // A failed send is ignored: if the clique's thread has ended, `reply` is dropped, and waiting for the job
        // reports that.
        let _ = self.jobs.send(Submitted {
            operations,
            fences,
            call: call.clone(),
            timeout: transport.timeout,
            reply,
        });
        Ok(Running(outcome))
    }

    /// Waits for a job. Once it has succeeded, any stream may use its outputs.
    pub(crate) fn wait(&self, job: Running, transport: &Transport) -> Result<(), Error> {
        // NCCL does not say which card has failed or hangs, so after a failure all cards are synchronised to find it.
        match job.wait_for(transport.timeout.saturating_add(GRACE)) {
            Some(Err(error @ Error::Group { .. })) => Err(error),
            Some(Err(error)) => transport.sync(&self.cards).and(Err(error)),
            Some(Ok(())) => Ok(()),
            None => transport
                .sync_within(&self.cards, GRACE)
                .and(Err(overdue(transport.timeout))),
        }
    }

    /// Submits `job`, and waits for it to end.
    pub(crate) fn run(&self, job: GpuJob, call: &Call, transport: &Transport) -> Result<(), Error> {
        self.wait(self.submit(job, call, transport)?, transport)
    }
}

impl Drop for Clique {
    fn drop(&mut self) {
        self.is_over.store(true, SeqCst);
    }
}

/// A job that has been submitted.
pub(crate) struct Running(Receiver<Result<(), Error>>);

impl Running {
    /// Waits for the job and returns its outcome, or `None` if it has not ended within `patience`.
    pub(super) fn wait_for(&self, patience: Duration) -> Option<Result<(), Error>> {
        let aborted =
            "NCCL was aborted, since another call on these cards has failed; make this call again";
        match self.0.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => None,
            outcome => Some(outcome.unwrap_or_else(|_| Err(failure(aborted)))),
        }
    }
}
