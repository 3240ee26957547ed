//! The cards of one NCCL communicator, and submitting jobs to them.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use burn::tensor::StreamId;
use derive_more::Deref;

use super::driver::{NcclCommState, Submitted, overdue};
use super::failure;
use super::operation::{Operation, pin};
use crate::comm::group::Call;
use crate::device::Endpoint;
use crate::device::report::Content;
use crate::device::transport::{Transport, deadline};
use crate::error::Error;
use crate::util::panics::catch;
use crate::util::tensor::Flat;

/// The extra time that the thread which drives NCCL gets to find the process at fault after a timeout, or to abort its
/// communicator before a new one is made.
const GRACE: Duration = Duration::from_secs(10);

/// A list of NCCL calls for each of this process's GPUs. They are all submitted and waited for together.
pub(crate) type GpuJob = Vec<Vec<Operation>>;

/// An NCCL communicator, with the queue to the thread that makes the NCCL calls for this process's GPUs in it.
#[derive(Debug, Deref)]
pub(crate) struct NcclComm {
    #[deref(forward)]
    state: Arc<NcclCommState>,
    /// The sequence number of the process group's call in which this NCCL communicator was made.
    made_in: u64,
    jobs: Sender<Submitted>,
    submitted: AtomicUsize,
}

impl NcclComm {
    /// Starts the thread that drives a new NCCL communicator, which connects when it first gets work. `counts` is the
    /// number of GPUs in each process of `call`, which must include every process of the communicator.
    pub(super) fn start(id: Vec<u8>, cards: &[Endpoint], counts: &[usize], call: &Call) -> Self {
        let state = Arc::new(NcclCommState {
            id,
            cards: cards.to_vec(),
            first: counts[..call.rank()].iter().sum(),
            size: counts.iter().sum(),
            ..NcclCommState::default()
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

    /// Drops this NCCL communicator, and waits a limited time for its thread to free NCCL's memory.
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

    /// Returns the sequence number of the process group's call that made this NCCL communicator, and how many jobs
    /// (lists of NCCL calls) it has run. The processes may reuse it only if these match in all of them. Returns `None`
    /// unless every job so far has succeeded.
    pub(super) fn history(&self) -> Option<(u64, usize)> {
        let jobs = self.submitted.load(SeqCst);
        (self.succeeded.load(SeqCst) == jobs).then_some((self.made_in, jobs))
    }

    pub(crate) fn new_job(&self) -> GpuJob {
        self.cards.iter().map(|_| Vec::new()).collect()
    }

    /// Adds to the traffic statistics what each GPU would send and receive in a ring all-gather or reduce-scatter of
    /// the tensor `whole`. This is an estimate, since NCCL chooses its own route.
    pub(crate) fn count_lap(&self, whole: &Flat, content: Content, transport: &Transport) {
        let bytes = 2 * whole.dims()[0] * whole.dtype().size() * (self.size - 1) / self.size;
        for card in &self.cards {
            transport.meter.transfer([card], content, bytes);
        }
    }

    /// Queues the NCCL calls in `job`, which each GPU makes once the current stream has computed their inputs. It
    /// returns without waiting for either. If the process group's `call` fails, the NCCL calls are aborted.
    pub(crate) fn submit(
        &self,
        job: GpuJob,
        call: &Call,
        transport: &Transport,
    ) -> Result<Running, Error> {
        // Getting a tensor's fixed address waits for the thread that launches its GPU's kernels, so all GPUs are
        // handled in parallel.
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
        // A failed send is ignored: if the thread that drives NCCL has ended, `reply` is dropped, and waiting for the
        // result reports that.
        let _ = self.jobs.send(Submitted {
            operations,
            fences,
            call: call.clone(),
            timeout: transport.timeout,
            reply,
        });
        Ok(Running(outcome))
    }

    /// Waits for submitted NCCL calls. Once they have succeeded, any stream may use their outputs.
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

    /// Submits the NCCL calls in `job`, and waits for them to end.
    pub(crate) fn run(&self, job: GpuJob, call: &Call, transport: &Transport) -> Result<(), Error> {
        self.wait(self.submit(job, call, transport)?, transport)
    }
}

impl Drop for NcclComm {
    fn drop(&mut self) {
        self.is_over.store(true, SeqCst);
    }
}

/// A handle on which to wait for the outcome of submitted NCCL calls.
pub(crate) struct Running(Receiver<Result<(), Error>>);

impl Running {
    /// Waits for the submitted NCCL calls and returns their outcome, or `None` if they have not ended within
    /// `patience`.
    pub(super) fn wait_for(&self, patience: Duration) -> Option<Result<(), Error>> {
        let aborted =
            "NCCL was aborted, since another call on these cards has failed; make this call again";
        match self.0.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => None,
            outcome => Some(outcome.unwrap_or_else(|_| Err(failure(aborted)))),
        }
    }
}
