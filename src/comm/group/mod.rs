//! Several processes that run one program. They exchange messages over a *wire*, which is MPI or, for tests, threads.
//! Every message belongs to a *collective call*, which all processes make and which succeeds in all or in none.
//! `call.rs` states that protocol.
//!
//! | File | Job |
//! |---|---|
//! | `call` | one collective call: exchanges, failure and the vote |
//! | `agree` | finding out that processes differ, and in what |
//! | `tensors` | `all_reduce` and `all_gather` |
//! | `order` | one order for collectives that each process asks for when it needs them |
//! | `mailbox` | messages that have arrived, and waiting for them |
//! | `roster` | which processes are alive: leaving, roll calls and pings |
//! | `wire` | the trait that carries messages, implemented for threads there and for MPI in `mpi/` |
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
mod roster;
mod tensors;
mod wire;

use std::cell::Cell;
use std::panic::resume_unwind;
use std::sync::{Arc, LazyLock, Weak};
use std::thread;
use std::time::Duration;

use burn::tensor::Device;
use parking_lot::Mutex;

pub(crate) use agree::option_facts;
pub(crate) use call::{Call, Payload};
pub(crate) use mailbox::Lane;
pub(crate) use order::{AgreedOrder, Announcer};
pub use tensors::Reduce;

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
/// Wrapping, training, `save`, `load` and the methods here that return a `Result` are *collective*: every process makes
/// the same collective calls, in the same order and one at a time. If a call fails in one process, it returns an
/// [`Error::Group`] in every process, and has changed nothing.
///
/// A process leaves the group when its last `ProcessGroup` handle is dropped, or else when the process ends. Each
/// wrapped model holds a handle. Under MPI, leaving waits for the other processes to leave too.
#[derive(Clone, derive_more::Debug)]
#[debug("ProcessGroup {{ rank: {}, size: {} }}", self.rank(), self.size())]
pub struct ProcessGroup(Arc<Membership>);

struct Membership {
    post: Arc<Post>,
    /// The machine of each process, by rank.
    machines: Vec<Machine>,
    /// Whether this group is the default of a config to which the user has given no group.
    is_unset: bool,
}

/// This process's connection to the other processes of its `mpirun` or `srun` job, once `from_env` has made it.
static JOINED: Mutex<Option<Weak<Membership>>> = Mutex::new(None);

thread_local! {
    /// Whether this thread acts as one of several ranks, in a group that `ProcessGroup::threads` simulates.
    static HAS_PEERS: Cell<bool> = const { Cell::new(false) };
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.post.leave();
    }
}

impl ProcessGroup {
    /// Returns the group of all processes of this `mpirun` or `srun` job, which needs the feature `mpi`. The group is
    /// this process alone if no launcher started it, or if the environment variable `BURN_DATA_PARALLEL_ALONE` is 1.
    ///
    /// # Errors
    ///
    /// If several processes were launched but this build has no MPI, or MPI does not see them, since each would
    /// otherwise train by itself. Also if the process has left its job's group, which it can join only once.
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

    /// Runs `program` on `size` threads that form a group, and returns their results by rank. Such a group needs no MPI
    /// and follows the same protocol as processes do, so it suits tests.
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
    /// If `program` panics on any thread. The first panic is resumed once all threads have ended.
    pub fn threads<R: Send>(size: usize, program: impl Fn(Self) -> R + Sync) -> Vec<R> {
        let (machine, first_panic) = (Machine::here(String::new()), Mutex::new(None));
        let run = |post| {
            HAS_PEERS.set(size > 1);
            let group = Self::new(post, vec![machine.clone(); size]);
            let own = std::panic::AssertUnwindSafe(|| program(group.clone()));
            // Only the first panic is kept, because the other threads may panic in turn once they hear that this thread
            // has left.
            let keep = |panic| _ = first_panic.lock().get_or_insert(panic);
            let result = std::panic::catch_unwind(own).map_err(keep);
            // The thread leaves explicitly, because its result may hold a handle to the group, which would delay
            // leaving.
            group.0.post.leave();
            result.ok()
        };
        let results = thread::scope(|scope| {
            let start = |post| {
                let builder = thread::Builder::new().stack_size(STACK_BYTES);
                builder.spawn_scoped(scope, || run(post)).expect("a thread")
            };
            let threads = Vec::from_iter(Threads::posts(size).into_iter().map(start));
            Vec::from_iter(threads.into_iter().filter_map(|own| own.join().ok()?))
        });
        first_panic
            .into_inner()
            .map_or(results, |panic| resume_unwind(panic))
    }

    /// A group of one: this process trains by itself, also in a launched job.
    ///
    /// In a job of several processes, a model that trains and a loader are refused unless they are given a group. Give
    /// them `ProcessGroup::alone()` if each process is to train a model of its own, as in a search over learning rates.
    pub fn alone() -> Self {
        Self::new(Threads::posts(1).remove(0), Vec::new())
    }

    /// Returns the default group of a config: this process alone, marked so that `check_given` can refuse it in a job
    /// of several processes, since the user did not choose it.
    pub(crate) fn unset() -> Self {
        let mut group = Self::alone();
        Arc::get_mut(&mut group.0).expect("it is new").is_unset = true;
        group
    }

    /// Returns an error that names `what` if this process is one of several and the user has given no group, and so has
    /// not said whether the processes work together.
    pub(crate) fn check_given(&self, what: &str) -> Result<(), Error> {
        static IS_LAUNCHED: LazyLock<bool> = LazyLock::new(Launch::has_others);
        let has_joined = || Self::joined().is_some_and(|group| !group.is_alone());
        match self.0.is_unset && (HAS_PEERS.get() || *IS_LAUNCHED || has_joined()) {
            false => Ok(()),
            true => Err(Error::config(format!(
                "this process is one of several, but {what} has no group; give its config \
                 `with_group(&group)` to train together, or the group `ProcessGroup::alone()` if each process \
                 is to train by itself"
            ))),
        }
    }

    /// Returns the group of the launched job, if this process has joined it and still has a handle to it.
    fn joined() -> Option<Self> {
        JOINED.lock().as_ref()?.upgrade().map(Self)
    }

    fn new(post: Arc<Post>, machines: Vec<Machine>) -> Self {
        Self(Arc::new(Membership {
            post,
            machines,
            is_unset: false,
        }))
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.post.mailbox.rank
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.0.post.mailbox.size
    }

    /// Whether this is the main process, of rank 0, which sends its weights to the others and writes the checkpoints.
    pub fn is_main(&self) -> bool {
        self.rank() == MAIN
    }

    /// This process's share of [`available_devices`]: cards that no other process uses, or else a replica for each of
    /// its cores. Cards or cores that the launcher has bound to one process stay with that process. Where there are
    /// more processes than cores, each process has one replica.
    ///
    /// # Panics
    ///
    /// If `available_devices` panics, or if the machine has more processes than cards.
    pub fn devices(&self) -> Vec<Device> {
        match self.is_alone() {
            true => available_devices(),
            false => machine::share(available_devices(), &self.0.machines, self.rank()),
        }
    }

    /// Waits until every process of the group has called `barrier`.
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

    /// Returns how many of the machine's cores this process may use.
    pub(crate) fn cores(&self) -> usize {
        match self.is_alone() {
            true => crate::device::cores(),
            false => machine::cores(&self.0.machines, self.rank()),
        }
    }

    /// Returns the fraction of the group's processes that run on this process's machine.
    #[cfg(feature = "train")]
    pub(crate) fn local_share(&self) -> f64 {
        let machines = &self.0.machines;
        let is_local = |it: &&Machine| it.host == machines[self.rank()].host;
        machines.iter().filter(is_local).count().max(1) as f64 / self.size() as f64
    }

    /// Whether each rank has its own random generators, as real processes do. Ranks that are threads share their
    /// process's generators, and so draw different numbers without being reseeded.
    pub(crate) fn has_own_generators(&self) -> bool {
        Self::joined().is_some_and(|group| group == *self)
    }

    pub(crate) fn timeout(&self) -> Duration {
        *self.0.post.timeout.lock()
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        *self.0.post.timeout.lock() = timeout;
    }

    /// Runs `work` as a collective call, which every process makes. Its first messages must go among all processes and
    /// be labelled with the call's name (their `topic`), so that processes which make different calls find out.
    pub(crate) fn call<T>(&self, work: impl FnOnce(&Call) -> Result<T, Error>) -> Result<T, Error> {
        self.call_within(self.timeout(), work)
    }

    /// Fails the current collective call in every process with `error`. If no call is under way, this fails the next
    /// call of the other processes, which this process must then not make.
    #[cfg(feature = "train")]
    pub(crate) fn stop_all(&self, error: Error) -> Error {
        let current = self.0.post.mailbox.state.lock().current;
        let Some(call) = current else {
            let Err(error) = self.call(|_| Err::<std::convert::Infallible, _>(error));
            return error;
        };
        self.0.post.fail(call, &error);
        error
    }

    /// Runs `work` as a collective call whose waits use `timeout` instead of the group's timeout.
    pub(crate) fn call_within<T>(
        &self,
        timeout: Duration,
        work: impl FnOnce(&Call) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.is_alone() {
            return work(&Call::default());
        }
        Call::new(&self.0.post, self.0.post.mailbox.begin()?, timeout).run(work)
    }
}

/// Two handles are equal if they belong to the same process in the same group. All groups of one process are equal.
impl PartialEq for ProcessGroup {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || (self.is_alone() && other.is_alone())
    }
}
