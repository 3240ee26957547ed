//! The all-gathers and reduce-scatters of one call.
//!
//! The replica requests each weight a little before it needs it, and submits each gradient as soon as it is computed.
//! Two threads work beside the replica. One starts the collectives that any process has requested, in an order that all
//! processes share. The other waits for the collectives in turn, so that several can be in flight.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use burn::module::Module;
use burn::tensor::{DType, StreamId};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::{Plan, ShardedWeights};
use crate::comm::collective::{Addends, Communicator, Handle, Sliced, Sums, Updated};
use crate::comm::group::{AgreedOrder, Announcer, Call, Lane};
use crate::device::HOME;
use crate::device::report::Content;
use crate::error::Error;
use crate::util::panics::catch_stage;
use crate::util::tensor::{Flat, cast};
use crate::wrapper::DataParallel;

/// A collective on one sharded weight, which is identified by its index among the module's float tensors.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum WeightCollective {
    AllGather(usize),
    ReduceScatter(usize),
}

/// A collective that is under way.
enum Started<'a> {
    Weight {
        handle: Handle<'a, Vec<Updated>>,
        is_wanted: bool,
    },
    Gradient(Handle<'a, Vec<Sliced<Addends>>>),
}

/// The handle through which a replica gathers sharded weights and reduces their gradients during one step, evaluation
/// or other use of the model.
pub(crate) struct ShardedPass {
    pub(super) plan: Arc<Plan>,
    /// The size in bytes of each of the module's float tensors, in the type in which it is sent.
    bytes: Vec<usize>,
    /// Whether all sharded weights have been gathered up front, so that the user's closure requests none.
    pub(super) is_whole: AtomicBool,
    /// Whether the user's closure has run a module visitor or mapper on sharded weights that were not gathered, which
    /// spoils its result.
    pub(crate) was_visited: AtomicBool,
    /// The channels to the threads that run the collectives. `None` once those threads have been told to end.
    queues: Mutex<Option<Queues>>,
}

struct Queues {
    announcer: Announcer<WeightCollective>,
    /// The number of micro-batches that have begun in this step or evaluation.
    batches: usize,
    /// The indices of the weights whose all-gather was requested but whose value was not yet used, in the order in
    /// which `weights` delivers them.
    asked: VecDeque<usize>,
    weights: Receiver<Flat>,
    gradients: Sender<Sums>,
}

impl ShardedWeights {
    /// Runs `work` with a handle that gathers these weights on demand for `model`, which holds only placeholders for
    /// them. Returns the result of `work`, and the weighted sums of the gradients of this process's slices.
    pub(crate) fn with_pass<M: Module, T>(
        &self,
        model: &DataParallel<M>,
        call: &Call,
        compute_dtype: Option<DType>,
        work: impl FnOnce(&Arc<ShardedPass>) -> Result<T, Error>,
    ) -> Result<(T, Vec<Sliced<Addends>>), Error> {
        let placement = model.placement()?;
        // To save traffic, a weight is sent in the narrower of its own type and the compute type.
        let mut entries = placement.layout.entries.clone();
        for weight in self.plan.weights.values() {
            let entry = &mut entries[weight.entry];
            let computed = entry.type_under(compute_dtype);
            entry.dtype = std::cmp::min_by_key(weight.dtype, computed, DType::size);
            entry.len = weight.shape.num_elements();
        }
        let (lane, partition) = (call.on(Lane::Shards), self.plan.partition.clone());
        let mut local = placement.communicator(model.mesh(), call, partition, vec![HOME]);
        local.entries = &entries;
        let communicator = &*local.join(&lane, false)?;

        let (announcer, order) = Announcer::begin(call);
        let (weight_sender, weights) = mpsc::channel();
        let (gradients, gradient_receiver) = mpsc::channel();
        let (started_sender, started) = mpsc::channel();
        let pass = Arc::new(ShardedPass {
            plan: self.plan.clone(),
            bytes: entries.iter().map(|it| it.len * it.dtype.size()).collect(),
            is_whole: AtomicBool::new(false),
            was_visited: AtomicBool::new(false),
            queues: Mutex::new(Some(Queues {
                announcer: announcer.clone(),
                batches: 0,
                asked: VecDeque::new(),
                weights,
                gradients,
            })),
        });
        let starter = Starter {
            sharded: self,
            communicator,
            dtypes: entries.iter().map(|entry| entry.dtype).collect(),
            compute_dtype,
            gradients: gradient_receiver,
        };
        // The helper threads use the caller's stream, because a second stream would get a second pool of GPU memory.
        let stream = StreamId::current();
        thread::scope(|scope| {
            // Each thread keeps its channel open until it has reported its failure. Otherwise another thread could
            // report the closed channel first, and hide the cause.
            let starter = scope.spawn(move || {
                stream.executes(|| or_fail(call, || starter.run(order, &started_sender)))
            });
            let finisher = scope.spawn(move || {
                stream.executes(|| or_fail(call, || finish(&started, &weight_sender)))
            });
            let result = or_fail(call, || work(&pass));
            pass.queues.lock().take();
            announcer.end();
            let started = starter.join().expect("panics are caught");
            let sums = finisher.join().expect("panics are caught");
            started.and(sums).and_then(|sums| Ok((result?, sums)))
        })
    }
}

/// Runs `work`. If it fails or panics, marks the collective `call` as failed, so that all other threads and processes
/// stop waiting.
fn or_fail<T>(call: &Call, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_stage("collective", work).inspect_err(|error| call.fail(error))
}

/// The state of the thread that starts the all-gathers and reduce-scatters.
struct Starter<'a> {
    sharded: &'a ShardedWeights,
    communicator: &'a dyn Communicator,
    /// The type in which each of the module's float tensors is sent.
    dtypes: Vec<DType>,
    compute_dtype: Option<DType>,
    /// The replica's gradients, in the order in which it has asked to reduce them.
    gradients: Receiver<Sums>,
}

impl<'a> Starter<'a> {
    fn run(
        self,
        mut order: AgreedOrder<WeightCollective>,
        finisher: &Sender<Started<'a>>,
    ) -> Result<(), Error> {
        while let Some((collective, is_wanted)) = order.next()? {
            let started = match collective {
                WeightCollective::AllGather(entry) => {
                    let narrow = |it: Sliced<_>| it.map(|value| cast(value, self.dtypes[entry]));
                    let slices = self.sharded.slices(entry).map(narrow).collect();
                    let handle = self.communicator.gather(slices, Content::Weights)?;
                    Started::Weight { handle, is_wanted }
                }
                WeightCollective::ReduceScatter(_) => {
                    let own = self.gradients.try_iter().take(usize::from(is_wanted));
                    let bucket = own.map(|sums| (HOME, sums)).collect();
                    let handle = self.communicator.reduce_scatter(bucket, self.compute_dtype);
                    Started::Gradient(handle?)
                }
            };
            if finisher.send(started).is_err() {
                break;
            }
        }
        Ok(())
    }
}

/// Waits for each started collective in turn, and sends the gathered weights to the `replica`. Returns the sum of the
/// reduced gradients of each weight slice that this process holds.
fn finish(
    all: &Receiver<Started<'_>>,
    replica: &Sender<Flat>,
) -> Result<Vec<Sliced<Addends>>, Error> {
    let mut sums = BTreeMap::new();
    for started in all {
        match started {
            Started::Weight { handle, is_wanted } => {
                let whole = handle()?[0].at_home();
                // The send may fail, because a replica that has ended needs no more weights.
                if is_wanted {
                    let _ = replica.send(whole);
                }
            }
            Started::Gradient(handle) => {
                for Sliced { slice, value } in handle()? {
                    let sum = sums.entry((slice.entry, slice.range.start));
                    let sum = sum.or_insert_with(|| Sliced::new(&slice, Addends::default()));
                    sum.value.absorb(value);
                }
            }
        }
    }
    Ok(sums.into_values().collect())
}

impl ShardedPass {
    pub(super) fn begin_batch(&self) {
        self.plan.prefetch.lock().restart();
        self.queues().batches += 1;
    }

    /// Gathers the weight at index `entry`, and prefetches the weights that are likely to follow. Returns the whole
    /// weight, flat and in the type in which it was sent.
    pub(super) fn gather(&self, entry: usize, is_backward: bool) -> Result<Flat, Error> {
        let mut queues = self.queues();
        let found = queues.asked.iter().position(|&other| other == entry);
        let wrong_guesses = found.unwrap_or(queues.asked.len());
        let (place, mut prefetch) = (self.place(entry, is_backward), self.plan.prefetch.lock());
        let bytes = |place| self.bytes[self.entry_at(place)];
        let ahead = prefetch.advance(place, found.is_some(), bytes);
        for &place in found.is_none().then_some(place).iter().chain(ahead) {
            queues.ask(WeightCollective::AllGather(self.entry_at(place)), place);
            queues.asked.push_back(self.entry_at(place));
        }
        queues.asked.drain(..=wrong_guesses);
        let whole = queues.weights.iter().nth(wrong_guesses);
        whole.ok_or_else(|| Error::config("a sharded weight could not be gathered"))
    }

    /// Starts the reduce-scatter of `grad`, the gradient of the weight at index `entry`, scaled by `sum_weight`.
    pub(super) fn reduce(&self, entry: usize, grad: Flat, sum_weight: f64) {
        let queues = self.queues();
        // The send fails only if the thread that starts the collectives has failed, and that thread reports its own
        // error.
        let _ = queues.gradients.send(Sums::of(entry, grad, sum_weight));
        let place = self.place(entry, true);
        queues.ask(WeightCollective::ReduceScatter(entry), place);
    }

    /// Numbers a use of the weight at index `entry`, so that the processes can order their collectives. The numbers
    /// grow through the forward and then the backward pass, if layers run in the order of their fields. Any other order
    /// of layers only costs time.
    fn place(&self, entry: usize, is_backward: bool) -> usize {
        if is_backward {
            2 * self.bytes.len() - entry
        } else {
            entry
        }
    }

    /// Returns the index of the weight whose use in the forward or backward pass has the number `place`. This is the
    /// inverse of `Self::place`.
    fn entry_at(&self, place: usize) -> usize {
        place.min(2 * self.bytes.len() - place)
    }

    fn queues(&self) -> MappedMutexGuard<'_, Queues> {
        let queues = MutexGuard::try_map(self.queues.lock(), Option::as_mut).ok();
        queues.expect("a sharded model was used after its closure had returned; use it only inside")
    }
}

impl Queues {
    fn ask(&self, collective: WeightCollective, place: usize) {
        self.announcer.request(collective, (self.batches, place));
    }
}
