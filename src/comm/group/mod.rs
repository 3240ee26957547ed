//! Several processes that run one program. `call.rs` states their protocol.
//!
//! | File | Job |
//! |---|---|
//! | `call` | one collective call: exchanges, failure and the vote |
//! | `agree` | finding out that processes differ, and in what |
//! | `tensors` | `all_reduce` and `all_gather` |
//! | `order` | one order for collectives that each process asks for when it needs them |
//! | `mailbox` | messages that have arrived, and waiting for them |
//! | `wire` | the seam under all that, and its threads. `mpi/` is the other side of it |
//! | `launcher` | how this process was started |
//! | `farewell` | leaving when the process ends |
//! | `machine` | sharing a machine's cards and cores |

mod agree;
mod call;
mod farewell;
mod launcher;
mod machine;
mod mailbox;
#[cfg(feature = "mpi")]
mod mpi;
mod order;
mod tensors;
mod wire;

use std::cell::Cell;
use std::fmt;
use std::panic::resume_unwind;
use std::sync::{Arc, LazyLock, Weak};
use std::thread;
use std::time::Duration;

use burn::tensor::Device;
use parking_lot::Mutex;

pub(crate) use call::{Call, Payload};
pub(crate) use mailbox::Lane;
pub(crate) use order::{Announcer, Order, Wish};
pub use tensors::Reduce;
pub(crate) use tensors::concatenate;

use self::launcher::Launch;
use self::machine::Machine;

use self::wire::{Post, Threads};
use crate::device::{STACK_BYTES, available_devices};
use crate::error::Error;

/// The rank of the main process.
pub(crate) const MAIN: usize = 0;

/// The processes that run one program together, each on its own devices and its own rows.
///
/// A model that is wrapped [`with_group`](crate::DataParallelConfig::with_group) trains as one device would
/// on the rows of all processes, in the order of their ranks.
///
/// ```
/// use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*};
/// use burn_data_parallel::{DataParallelConfig, Loss, ProcessGroup, TrainerConfig};
///
/// let group = ProcessGroup::from_env()?;
/// let device = group.devices()[0].clone().autodiff();
/// let net = LinearConfig::new(3, 1).init(&device);
/// let model = DataParallelConfig::new().with_group(&group).init(net, group.devices())?;
/// let mut trainer = TrainerConfig::new().init(model, AdamConfig::new().init())?;
///
/// let own_rows = Tensor::<2>::full([8, 3], group.rank() as f32, &device);
/// let update = trainer.step(1e-3, own_rows, |net, x| Loss::mean(net.forward(x).square().mean()))?;
/// if group.is_main() {
///     println!("loss {}", update.loss);
/// }
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// Wrapping, training, `save`, `load` and the methods here that return a `Result` are *collective*: every
/// process makes the same such calls, in the same order and one at a time. If a call fails in one process,
/// it gives an [`Error::Group`] in all, and has changed nothing.
///
/// A process leaves when its last handle is dropped, of which each wrapped model has one, or else when
/// the process ends. Under MPI it waits there for the others.
#[derive(Clone)]
pub struct ProcessGroup(Arc<Membership>);

struct Membership {
    post: Arc<Post>,
    /// By rank.
    machines: Vec<Machine>,
    /// Whether this stands in for a group that the user has not given.
    is_unset: bool,
}

/// This process's place in its job's group, once `from_env` has been called.
static JOINED: Mutex<Option<Weak<Membership>>> = Mutex::new(None);

thread_local! {
    /// Whether this thread plays one of several processes, in `ProcessGroup::threads`.
    static HAS_PEERS: Cell<bool> = const { Cell::new(false) };
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.post.leave();
    }
}

impl ProcessGroup {
    /// All processes of this `mpirun` or `srun` job, which needs the feature `mpi`. Without a launcher, this
    /// process alone. So it is too where the environment variable `BURN_DATA_PARALLEL_ALONE` is 1.
    ///
    /// # Errors
    ///
    /// Rather than have each process train by itself: if several were launched and this build has no MPI, or
    /// MPI does not see them. Also if the process has left its job's group, which it can join only once.
    pub fn from_env() -> Result<Self, Error> {
        let Some(launch) = Launch::here()? else {
            return Ok(Self::alone());
        };
        let mut joined = JOINED.lock();
        if let Some(known) = &*joined {
            return known.upgrade().map(Self).ok_or_else(|| {
                Error::config(
                    "this process has left its group, and MPI cannot start twice; call \
                     `ProcessGroup::from_env` at the top of `main`, and keep the result",
                )
            });
        }
        let (post, host) = launch.join()?;
        let mut group = Self::new(post, Vec::new());
        let machines = group.call(|call| call.all_gather("`from_env`", Machine::here(host)))?;
        Arc::get_mut(&mut group.0).expect("it is new").machines = machines;
        *joined = Some(Arc::downgrade(&group.0));
        farewell::leave_at_exit(&group.0.post);
        Ok(group)
    }

    /// Runs `program` on `size` threads that form a group, and gives their results by rank. It needs no MPI,
    /// and has the same protocol, so it suits tests.
    ///
    /// ```
    /// use burn::prelude::*;
    /// use burn_data_parallel::{ProcessGroup, Reduce};
    ///
    /// let sums = ProcessGroup::threads(3, |group| {
    ///     let own = Tensor::<1>::from_floats([group.rank() as f32], &Device::flex());
    ///     group.all_reduce(own, Reduce::Sum).unwrap().into_scalar::<f32>()
    /// });
    /// assert_eq!(sums, [3.0; 3]);
    /// ```
    ///
    /// # Panics
    ///
    /// If `program` does, once all threads have ended.
    pub fn threads<R: Send>(size: usize, program: impl Fn(Self) -> R + Sync) -> Vec<R> {
        let (machine, first_panic) = (Machine::here(String::new()), Mutex::new(None));
        let run = |post| {
            HAS_PEERS.set(size > 1);
            let group = Self::new(post, vec![machine.clone(); size]);
            let own = std::panic::AssertUnwindSafe(|| program(group.clone()));
            // The others may panic in turn, once they hear that this one has left.
            let keep = |panic| _ = first_panic.lock().get_or_insert(panic);
            let result = std::panic::catch_unwind(own).map_err(keep);
            // The result may hold a handle.
            group.0.post.leave();
            result.ok()
        };
        let results = thread::scope(|scope| {
            let start = |post| {
                let builder = thread::Builder::new().stack_size(STACK_BYTES);
                builder.spawn_scoped(scope, || run(post)).expect("a thread")
            };
            let threads = Vec::from_iter(Threads::posts(size).map(start));
            Vec::from_iter(threads.into_iter().filter_map(|own| own.join().ok()?))
        });
        first_panic
            .into_inner()
            .map_or(results, |panic| resume_unwind(panic))
    }

    /// A group of one: this process trains by itself, also in a launched job.
    ///
    /// In a job of several processes, a model that trains and a loader are refused unless they are given a group. Give this
    /// one if each process is to train a model of its own, as in a search over learning rates.
    pub fn alone() -> Self {
        Self::new(Threads::posts(1).next().expect("one post"), Vec::new())
    }

    /// The group of a config that has not been given one.
    pub(crate) fn unset() -> Self {
        let mut group = Self::alone();
        Arc::get_mut(&mut group.0).expect("it is new").is_unset = true;
        group
    }

    /// Refuses to train `what` if this process is one of several, and the user has not said whether they work together.
    pub(crate) fn check_given(&self, what: &str) -> Result<(), Error> {
        static IS_LAUNCHED: LazyLock<bool> = LazyLock::new(Launch::has_others);
        let has_joined = || {
            JOINED
                .lock()
                .as_ref()
                .and_then(Weak::upgrade)
                .is_some_and(|it| it.post.size > 1)
        };
        match self.0.is_unset && (HAS_PEERS.get() || *IS_LAUNCHED || has_joined()) {
            false => Ok(()),
            true => Err(Error::config(format!(
                "this process is one of several, but {what} has no group; give its config \
                 `with_group(&group)` to train together, or the group `ProcessGroup::alone()` if each process \
                 is to train by itself"
            ))),
        }
    }

    fn new(post: Post, machines: Vec<Machine>) -> Self {
        Self(Arc::new(Membership {
            post: Arc::new(post),
            machines,
            is_unset: false,
        }))
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.post.rank
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.0.post.size
    }

    /// Whether the rank is 0. That process gives the others its weights, and writes the checkpoints.
    pub fn is_main(&self) -> bool {
        self.rank() == MAIN
    }

    /// This process's share of [`available_devices`]: cards that no other process has, or else a replica for
    /// each of its cores. What the launcher has bound to one process stays with it. Where there are more
    /// processes than cores, each has one replica.
    ///
    /// # Panics
    ///
    /// As `available_devices`, or if the machine has more processes than cards.
    pub fn devices(&self) -> Vec<Device> {
        match self.is_alone() {
            true => available_devices(),
            false => machine::share(available_devices(), &self.0.machines, self.rank()),
        }
    }

    /// Waits until every process has called it.
    ///
    /// # Errors
    ///
    /// If a process makes another call, has left, or does not come within the
    /// [timeout](crate::DataParallelConfig::with_timeout) of the model that was wrapped last.
    pub fn barrier(&self) -> Result<(), Error> {
        self.call(|call| call.all_gather("`barrier`", ()).map(drop))
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.size() == 1
    }

    /// The cores that are this process's to use.
    pub(crate) fn cores(&self) -> usize {
        match self.is_alone() {
            true => crate::device::cores(),
            false => machine::cores(&self.0.machines, self.rank()),
        }
    }

    /// The share of the processes that run on this one's machine.
    #[cfg(feature = "train")]
    pub(crate) fn local_share(&self) -> f64 {
        let machines = &self.0.machines;
        let local = machines
            .iter()
            .filter(|it| it.host == machines[self.rank()].host);
        local.count().max(1) as f64 / self.size() as f64
    }

    /// Threads draw from their process's generators, and so get different numbers as it is.
    pub(crate) fn has_own_generators(&self) -> bool {
        self.0.post.wire.joins_processes()
    }

    pub(crate) fn timeout(&self) -> Duration {
        *self.0.post.mailbox.timeout.lock()
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        *self.0.post.mailbox.timeout.lock() = timeout;
    }

    /// Runs a collective call. Its first exchange must be among all, and have its name as the topic.
    pub(crate) fn call<T>(&self, work: impl FnOnce(&Call) -> Result<T, Error>) -> Result<T, Error> {
        self.call_within(self.timeout(), work)
    }

    /// Fails the collective call that this process is in, or else the next, which it then does not make.
    #[cfg(feature = "train")]
    pub(crate) fn stop_all(&self, error: Error) -> Error {
        let Some(call) = self.0.post.mailbox.current() else {
            let Err(error) = self.call(|_| Err::<std::convert::Infallible, _>(error));
            return error;
        };
        self.0.post.fail(call, &error);
        error
    }

    /// As `call`, with a timeout of its own.
    pub(crate) fn call_within<T>(
        &self,
        timeout: Duration,
        work: impl FnOnce(&Call) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.is_alone() {
            return work(&Call::default());
        }
        Call::begin(&self.0.post, timeout)?.run(work)
    }
}

/// Handles are equal if they are those of one process in one group.
impl PartialEq for ProcessGroup {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || (self.is_alone() && other.is_alone())
    }
}

impl fmt::Debug for ProcessGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessGroup")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}
