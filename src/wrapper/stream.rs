//! Running a series of batches, each whole on one replica.
//!
//! The source stays on the caller's thread, so it can be any iterator. Its batches go to *lanes*:
//! threads that each make one ordinary call at a time. There are two for each replica, so that one
//! moves its input or output while the other computes.

use std::collections::VecDeque;
use std::iter::Fuse;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use burn::module::Module;
use burn::tensor::StreamId;
use parking_lot::Mutex;

use super::DataParallel;
use crate::batch::{Gather, Measure, Scatter};
use crate::devices::Endpoint;
use crate::devices::STACK_BYTES;
use crate::engine::{Engine, Spread};
use crate::error::{Error, catch, catch_stage};

const LANES_PER_REPLICA: usize = 2;

/// Outputs leave in order, so a fast replica can only run this far ahead of a slow one.
const BATCHES_PER_REPLICA: usize = 8;

impl<M: Module + 'static> DataParallel<M> {
    /// Runs `f` on each of `batches`, and yields the outputs in order, at home.
    ///
    /// Each batch goes whole to a replica that has room, so a faster device takes more of them, and
    /// its next input travels while it computes. The stream reads at most 8 batches per replica
    /// ahead, on the thread that asks for the outputs. Dropping it stops the work, and waits for the
    /// batches that have begun.
    ///
    /// ```
    /// # use burn::{nn::{Linear, LinearConfig}, prelude::*};
    /// # use burn_data_parallel::DataParallel;
    /// # let device = Device::flex();
    /// let model = DataParallel::new(LinearConfig::new(3, 2).init(&device), vec![Device::flex(); 2])?;
    /// let endless = (1..).map(|rows| Tensor::<2>::ones([rows, 3], &device));
    /// for (rows, y) in (1..=5).zip(model.par_stream(endless, Linear::forward)) {
    ///     assert_eq!(y?.dims(), [rows, 2]);
    /// }
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// The work goes on between your calls of `next`, so `f` must own what it captures: write `move`.
    /// It keeps the weights that the model has now. Stream a model from `valid()`: while gradients are
    /// tracked, or with [`with_repeatable`](crate::DataParallelConfig::with_repeatable), only one batch
    /// runs at a time.
    ///
    /// # Errors
    ///
    /// A batch that fails as in [`par_run`](Self::par_run) gives an `Err` in its place, and the stream
    /// goes on. A stream that cannot start gives one `Err`, and ends.
    pub fn par_stream<B, I, O, F>(
        &self,
        batches: B,
        f: F,
    ) -> impl Iterator<Item = Result<O, Error>> + use<M, B, I, O, F>
    where
        B: IntoIterator<Item = I>,
        I: Scatter + 'static,
        O: Gather + 'static,
        F: Fn(&M, I) -> O + Send + Sync + 'static,
    {
        let (stream, error) = match Stream::start(self, batches.into_iter(), f) {
            Ok(stream) => (Some(stream), None),
            Err(error) => (None, Some(Err(error))),
        };
        error.into_iter().chain(stream.into_iter().flatten())
    }

    /// Runs one batch on a lane, after the work that has made it, and publishes its output.
    fn run_in_lane<I: Scatter, O: Gather>(
        &self,
        submission: (I, StreamId, Vec<Endpoint>),
        f: &(impl Fn(&M, I) -> O + Sync),
    ) -> Result<O, Error> {
        let (batch, made_in, mut devices) = submission;
        catch_stage("stream", || {
            devices.push(self.placement()?.topology.home().clone());
            let run = || self.run_spread((batch, Spread::Whole), f);
            self.mesh()
                .transport
                .queue_after(made_in, &devices, run)
                .publish()
        })
    }
}

/// A batch with the stream and the devices that it was made on, and where its output goes.
type Submission<I, O> = ((I, StreamId, Vec<Endpoint>), SyncSender<Result<O, Error>>);

struct Stream<B: Iterator, O> {
    batches: Fuse<B>,
    engine: Arc<Engine>,
    /// The outputs of the batches that have been read, of which there may be `limit`.
    pending: VecDeque<Receiver<Result<O, Error>>>,
    limit: usize,
    submissions: Option<Sender<Submission<B::Item, O>>>,
    is_dropped: Arc<AtomicBool>,
    lanes: Vec<JoinHandle<()>>,
}

impl<B: Iterator<Item: Scatter + 'static>, O: Gather + 'static> Stream<B, O> {
    fn start<M: Module + 'static>(
        model: &DataParallel<M>,
        batches: B,
        f: impl Fn(&M, B::Item) -> O + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let placement = model.attempt(|| model.placement())?;

        if placement.layout.is_tracked() {
            model.note_training();
        }
        let replicas = model.engine.planner.replicas_at_work();
        // burn's autodiff can deadlock if one thread extends a graph while another runs it backward.
        let (lanes, limit) = match placement.layout.is_tracked() || model.engine.is_repeatable {
            true => (1, 1),
            false => (replicas * LANES_PER_REPLICA, replicas * BATCHES_PER_REPLICA),
        };
        let (submissions, queue) = mpsc::channel::<Submission<B::Item, O>>();
        let mut stream = Self {
            batches: batches.fuse(),
            engine: model.engine.clone(),
            pending: VecDeque::new(),
            limit,
            submissions: Some(submissions),
            is_dropped: Arc::default(),
            lanes: Vec::new(),
        };
        let shared = Arc::new((Mutex::new(queue), f));
        for index in 0..lanes {
            let (model, shared) = (model.clone(), shared.clone());
            let is_dropped = stream.is_dropped.clone();
            let lane = move || {
                let (queue, f) = &*shared;
                let next = || queue.lock().recv().ok();
                let idle = &model.engine.idle_streams;
                let stream = idle.lock().pop().unwrap_or_else(StreamId::current);
                while let Some((batch, output)) = next().filter(|_| !is_dropped.load(Relaxed)) {
                    // Nobody is left to tell if the stream has gone.
                    let _ = output.send(stream.executes(|| model.run_in_lane(batch, f)));
                }
                idle.lock().push(stream);
            };
            let builder = thread::Builder::new().name(format!("lane-{index}"));
            let lane = builder.stack_size(STACK_BYTES).spawn(lane);
            stream.lanes.push(lane.map_err(|error| {
                Error::config(format!(
                    "cannot start a thread for the stream: {error}; use fewer replicas or streams"
                ))
            })?);
        }
        Ok(stream)
    }

    /// Hands the next batch to the lanes, if there is one and there is room.
    fn read_ahead(&mut self) -> bool {
        let has_room = self.pending.len() < self.limit;
        let Some(batch) = has_room.then(|| self.batches.next()).flatten() else {
            return false;
        };
        let (output, pending) = mpsc::sync_channel(1);
        self.pending.push_back(pending);
        let mut devices = Vec::new();
        // A batch that cannot be measured will say so in its lane.
        if let Ok(Ok(measure)) = catch(|| Measure::of(&batch, true)) {
            if measure.is_tracked {
                self.limit = 1;
            }
            let transport = &self.engine.mesh.transport;
            devices.extend(measure.devices.iter().map(|on| transport.locate(on)));
        }
        let batch = (batch, StreamId::current(), devices);
        let submissions = self.submissions.as_ref().expect("only `drop` takes it");
        submissions.send((batch, output)).is_ok()
    }
}

impl<B: Iterator<Item: Scatter + 'static>, O: Gather + 'static> Iterator for Stream<B, O> {
    type Item = Result<O, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        // One batch at least replaces the one that leaves. More are read only while no output is ready.
        while self.read_ahead() {
            if let Ok(output) = self.pending[0].try_recv() {
                self.pending.pop_front();
                return Some(output);
            }
        }
        let first = self.pending.pop_front()?;
        loop {
            match first.recv_timeout(Duration::from_millis(100)) {
                Ok(output) => return Some(output),
                // The lanes' tensor operations may need the rayon pool that this thread belongs to.
                Err(RecvTimeoutError::Timeout) => _ = rayon::yield_now(),
                Err(RecvTimeoutError::Disconnected) => {
                    unreachable!("a lane answers every submission")
                }
            }
        }
    }
}

impl<B: Iterator, O> Drop for Stream<B, O> {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
        self.submissions = None;
        for lane in self.lanes.drain(..) {
            // As in `next`.
            while !lane.is_finished() && rayon::yield_now().is_some() {
                thread::sleep(Duration::from_micros(100));
            }
            // Panics in batches are caught, so there is nothing to learn here.
            let _ = lane.join();
        }
    }
}
