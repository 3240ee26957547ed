//! Running a series of batches, each whole on one replica.
//!
//! The source stays on the caller's thread, so it can be any iterator. Its batches go to *lanes*:
//! threads that each make one ordinary call at a time. A GPU or a worker has two, so that one
//! moves its input or output while the other computes.

use std::collections::VecDeque;
use std::iter::Fuse;
use std::sync::mpsc::{self, Sender};

use burn::module::Module;
use parking_lot::Mutex;

use super::lane::Origin;
use super::reply::{Reply, ReplyReceiver};
use crate::engine::Spread;
use crate::engine::batch::{Gather, Measure, Scatter};
use crate::engine::runtime::JoinOnDrop;
use crate::error::Error;
use crate::util::panics::catch;
use crate::wrapper::DataParallel;

const LANES_PER_DEVICE: usize = 2;

/// How many batches per replica `par_stream` reads ahead. Outputs are yielded in order, so this also limits how far a
/// fast replica can run ahead of a slow one.
const BATCHES_PER_REPLICA: usize = 8;

impl<M: Module + 'static> DataParallel<M> {
    /// Runs `f` on each of `batches`, and yields the outputs in order, on the model's own device.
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
    /// The work goes on between your calls of `next`, so `f` must own what it captures: write `move`. The stream keeps
    /// the weights that the model has now. Stream a model from `valid()`: while gradients are tracked, or with
    /// [`with_repeatable`](crate::DataParallelConfig::with_repeatable), only one batch runs at a time.
    ///
    /// # Errors
    ///
    /// If a batch fails, for any reason that [`par_run`](Self::par_run) can, the stream yields an `Err` in its place
    /// and goes on. A stream that cannot start yields one `Err`, and ends.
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
        let (stream, error) = match BatchStream::start(self, batches.into_iter(), f) {
            Ok(stream) => (Some(stream), None),
            Err(error) => (None, Some(Err(error))),
        };
        error.into_iter().chain(stream.into_iter().flatten())
    }
}

/// A batch to run, the GPU stream and devices on which it was made, and the channel for its output.
type Submission<I, O> = (I, Origin, Reply<O>);

/// The iterator behind `par_stream`. Its fields drop in an order that stops the work: the threads that run batches
/// (`lanes`) end at the first batch whose output is not wanted, or once no batch can come, and only then can they be
/// joined.
struct BatchStream<B: Iterator, O> {
    /// The channels for the outputs of the batches that have been read, in order. There are at most `limit`.
    pending: VecDeque<ReplyReceiver<O>>,
    submissions: Sender<Submission<B::Item, O>>,
    lanes: JoinOnDrop,
    batches: Fuse<B>,
    limit: usize,
}

impl<B: Iterator<Item: Scatter + 'static>, O: Gather + 'static> BatchStream<B, O> {
    fn start<M: Module + 'static>(
        model: &DataParallel<M>,
        batches: B,
        f: impl Fn(&M, B::Item) -> O + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let placement = model.attempt(|| model.placement())?;

        if placement.layout.is_tracked() {
            model.note_training();
        }
        let (all, threads) = (model.engine.planner.by_share(), &model.mesh().threads);
        // burn's autodiff can deadlock if one thread extends a graph while another runs it backward.
        let is_serial = placement.layout.is_tracked() || model.engine.is_repeatable;
        let (replicas, per_device, limit) = match is_serial {
            true => (&all[..1], 1, 1),
            false => (&all[..], LANES_PER_DEVICE, all.len() * BATCHES_PER_REPLICA),
        };
        let (submissions, queue) = mpsc::channel::<Submission<B::Item, O>>();
        let mut stream = Self {
            batches: batches.fuse(),
            pending: VecDeque::new(),
            limit,
            submissions,
            lanes: JoinOnDrop::default(),
        };
        let queue = Mutex::new(queue);
        // A module need not be `Sync`, so each thread that runs batches (a lane) takes a clone.
        let model = Mutex::new(model.clone());
        let lane = move || {
            let model = model.lock().clone();
            // Receiving inside a closure releases the queue's lock before the batch runs.
            let next = || queue.lock().recv();
            while let Ok((batch, origin, reply)) = next()
                && reply.is_wanted()
            {
                let run = |_: &_| model.run_spread(batch, Spread::Whole, &f);
                reply.send(model.after([&origin], run));
            }
        };
        threads.start_lanes(replicas, per_device, &mut stream.lanes, lane)?;
        Ok(stream)
    }

    /// Sends the next batch to the threads that run batches, if there is one and fewer than `limit` outputs are
    /// pending. Returns whether a batch was sent.
    fn read_ahead(&mut self) -> bool {
        let has_room = self.pending.len() < self.limit;
        let Some(batch) = has_room.then(|| self.batches.next()).flatten() else {
            return false;
        };
        let (reply, pending) = Reply::channel();
        self.pending.push_back(pending);
        let mut devices = Vec::new();
        // An error in inspecting the batch is ignored here, because the thread that runs it meets and reports it too.
        if let Ok(Ok(measure)) = catch(|| Measure::of(&batch, true)) {
            if measure.is_tracked {
                self.limit = 1;
            }
            devices = measure.devices;
        }
        let submission = (batch, Origin::here(devices), reply);
        self.submissions.send(submission).is_ok()
    }
}

impl<B: Iterator<Item: Scatter + 'static>, O: Gather + 'static> Iterator for BatchStream<B, O> {
    type Item = Result<O, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        // One batch is read to replace the output that is yielded. More are read only while the next output is not
        // ready.
        while self.read_ahead() && !self.pending[0].has_message() {}
        let answer = self.pending.pop_front()?.recv();
        Some(answer.expect("every batch is answered"))
    }
}
