//! The wrapper's options.

use std::marker::PhantomPinned;
use std::sync::Arc;
use std::time::Duration;

use burn::config::Config;
use burn::module::Module;
use burn::tensor::Device;
use derive_setters::Setters;
use serde::{Deserialize, Serialize};

use super::DataParallel;
use super::guard::NotWrapped;
use super::history::History;
use crate::comm::group::{ProcessGroup, option_facts};
use crate::compat::Kind;
use crate::device::report::Meter;
use crate::device::transport::{DEFAULT_TIMEOUT, Drivers, Transport};
use crate::device::{Endpoint, check_float_types};
use crate::engine::runtime::{Mesh, ReplicaThreads};
use crate::engine::weights::WeightCache;
use crate::engine::{Balancer, Coupling, Engine, Planner};
use crate::error::Error;
use crate::params::Layout;

/// The options of a [`DataParallel`]. They are checked by [`init`](Self::init).
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let layer = LinearConfig::new(3, 1).init(&Device::flex());
/// let model = burn_data_parallel::DataParallelConfig::new()
///     .with_shares(vec![3.0, 1.0])
///     .with_micro_batch(16)
///     .init(layer, vec![Device::flex(); 2])?;
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// This type is a burn [`Config`], so it can be saved and loaded. The process group is not saved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Setters)]
#[serde(default, deny_unknown_fields)]
#[must_use = "options do nothing until `init` is called"]
#[setters(prefix = "with_", strip_option)]
pub struct DataParallelConfig {
    /// Leaves some replicas idle rather than give any replica fewer than this many rows.
    ///
    /// The default is 1. Training with `BatchNorm` raises it to 2, since one row alone normalises
    /// to zeros.
    min_shard: usize,

    /// Splits batches in these proportions, one per device: `[3.0, 1.0]` makes 8 rows 6 and 2.
    /// A replica with a share of 0 sits idle.
    pub(super) shares: Option<Vec<f64>>,

    /// Learns each replica's share of the batch from its measured times, starting from the shares of
    /// [`with_shares`](Self::with_shares) or from equal ones.
    ///
    /// The shares change only for a clear gain, so they settle. Each call waits for its devices to finish, and since
    /// shard sizes depend on timing, runs are no longer bit-identical.
    adaptive_shares: bool,

    /// Runs each replica's rows in balanced micro-batches of at most this many rows, one after another, so that only
    /// one micro-batch's activations are in memory. Gradients add up on the device, and are unchanged.
    ///
    /// With [shard statistics](Self::with_shard_statistics), `BatchNorm` normalises each micro-batch by itself, and its
    /// running statistics move once per call. A limit of 2 then gives one micro-batch of 3 where the rows are odd. A
    /// limit of 1 works only where one row has several values per channel, as an image has. `SyncBatchNorm` is refused.
    ///
    /// Calls that keep their graphs for later, `par_run` on a training model and `par_backward_gathered`, save no
    /// memory this way. Nor does `par_backward` with a loss of several terms, if one of them is a mean with its own
    /// denominator, such as a number of tokens.
    micro_batch: Option<usize>,

    /// Lets a plain `BatchNorm` normalise each shard by that shard's own rows, and sets the model's running state to
    /// the mean over the shards, as PyTorch does. This is fast, but the answer differs from one device's.
    ///
    /// By default a call that trains a plain `BatchNorm`, or that changes running state without
    /// [`all_reduce`](crate::all_reduce), runs unsplit on one replica and prints a warning. In a group, with
    /// micro-batches or with a [`Kept`](crate::Kept), that call is refused. `SyncBatchNorm` and `all_reduce` are both
    /// exact and parallel.
    shard_statistics: bool,

    /// Makes a seeded run give the same bits every time, with dropout and other random layers too.
    ///
    /// A back end has one generator for all its devices, so the replicas take turns to run their closures. Forward
    /// passes then run one after another, and only backward passes run in parallel. Under `Learner`, whose `step`
    /// contains both passes, nothing runs in parallel. Seed each device, and make calls from one thread. This option
    /// cannot be combined with adaptive shares.
    repeatable: bool,

    /// Overlaps communication with computation, which is the default. Gradients are sent while the backward pass still
    /// runs. In a group without NCCL, a [`Trainer`](crate::Trainer) also sends its new weights during the next forward
    /// pass.
    ///
    /// Overlap applies to `par_backward` and the `Trainer`, from the second call of a closure on. It needs a process
    /// group or CUDA cards, and a model of a few megabytes or more. If something else prevents overlap, such as a
    /// `SyncBatchNorm` or adaptive shares, a warning in the report names the cause.
    overlap: bool,

    /// Collects a [`Report`](crate::Report) of where the time goes. Each stage, such as the forward pass, then waits
    /// for its devices, so that their work is timed in the stage that started it.
    report: bool,

    /// How long to wait for a GPU, a remote device or another process to answer, or for the other replicas to reach
    /// a `SyncBatchNorm` or an `all_reduce`, before a call fails. The default is 10 minutes.
    ///
    /// A wait that burn gives no deadline, such as a read in your closure, is ended about a second
    /// later, by closing the connection to the silent worker. That needs a Unix system.
    timeout: Duration,

    /// The size of the buckets in which [overlap](Self::with_overlap) sends gradients, like DDP's `bucket_cap_mb`. A
    /// bucket holds whole tensors, and a model of fewer than two buckets is sent without overlap. By default the crate
    /// chooses up to 16 buckets, from the sizes of the model and the group.
    ///
    /// This size also limits each transfer between the devices of one process, by default to 16 MiB. NCCL cuts its
    /// transfers by itself, and a value below 32 KiB only limits how many tensors are packed together.
    bucket_bytes: Option<usize>,

    #[serde(skip, default = "ProcessGroup::unset")]
    #[setters(skip)]
    pub(super) group: ProcessGroup,

    /// The sequence number of the process group's collective call in which the model was wrapped. The processes compare
    /// it to check that they are all working on the same model.
    #[serde(skip)]
    #[setters(skip)]
    pub(super) wrapped_in: u64,
}

impl Config for DataParallelConfig {}

impl Default for DataParallelConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl DataParallelConfig {
    /// The options that [`DataParallel::new`] uses.
    pub fn new() -> Self {
        Self {
            min_shard: 1,
            shares: None,
            adaptive_shares: false,
            micro_batch: None,
            shard_statistics: false,
            repeatable: false,
            overlap: true,
            report: false,
            timeout: DEFAULT_TIMEOUT,
            bucket_bytes: None,
            group: ProcessGroup::unset(),
            wrapped_in: 0,
        }
    }

    /// Trains together with the other processes of `group`, each on its own devices and its own rows.
    ///
    /// [`init`](Self::init) then copies the main process's parameters and running state to every process, and gives
    /// each process a random stream of its own. All processes must use the same model and options, except for the
    /// shares and the report.
    ///
    /// In a job of several processes, a model that trains must be given a group, if only [`ProcessGroup::alone`].
    pub fn with_group(mut self, group: &ProcessGroup) -> Self {
        self.group = group.clone();
        self
    }

    /// Wraps `module`, as [`DataParallel::new`] does.
    ///
    /// # Errors
    ///
    /// Fails where [`DataParallel::new`] does, or if an option is out of range or does not suit the devices or the
    /// module.
    pub fn init<M: NotWrapped>(
        &self,
        module: M,
        devices: impl IntoIterator<Item = Device>,
    ) -> Result<DataParallel<M>, Error> {
        self.init_with(module, devices, Drivers::default())
    }

    pub(crate) fn init_with<M: Module>(
        &self,
        module: M,
        devices: impl IntoIterator<Item = Device>,
        drivers: Drivers,
    ) -> Result<DataParallel<M>, Error> {
        let timeout = Some(self.timeout).filter(|timeout| !timeout.is_zero());
        let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
        let model = self.group.call_within(timeout, |call| {
            let devices = crate::device::collect(devices)?;
            let endpoints = drivers.devices.open(&devices);
            let engine = self.start(&module, devices, endpoints, drivers)?;
            if Layout::of(&module).is_tracked() {
                self.group.check_given("the model")?;
            }
            let mut model = DataParallel {
                module,
                engine: Arc::new(engine),
                config: Arc::new(Self {
                    wrapped_in: call.number(),
                    ..self.clone()
                }),
                cache: WeightCache::new(Arc::default()),
                history: History::new(),
                _guard: PhantomPinned,
            };
            if !call.is_alone() {
                model.join(call)?;
            }
            Ok(model)
        })?;
        self.group.set_timeout(self.timeout);
        Ok(model)
    }

    /// Describes each option that must be equal in all processes of a group, so that the processes can compare them.
    pub(super) fn facts(&self) -> Vec<String> {
        option_facts!(
            self: min_shard, adaptive_shares, micro_batch, shard_statistics, repeatable, overlap, timeout, bucket_bytes
        )
    }

    /// Checks these options against `module` and `devices`, and starts the replicas' threads.
    pub(super) fn start<M: Module>(
        &self,
        module: &M,
        devices: Vec<Device>,
        endpoints: Vec<Endpoint>,
        drivers: Drivers,
    ) -> Result<Engine, Error> {
        self.check(devices.len())?;
        let home = Layout::home(module)?;
        check_float_types(&[home.as_slice(), &devices].concat())?;
        // `Layout::of` also initialises lazy parameters here, in a fixed order, so that the replicas do not race to.
        if Layout::of(module).synchronised && self.micro_batch.is_some() {
            return Err(Error::config(
                "`with_micro_batch` cannot be used with SyncBatchNorm, which needs the whole \
                 batch at once; drop the option, or use plain BatchNorm and `with_shard_statistics(true)`",
            ));
        }
        let has_worker = home.as_ref().map(Kind::of) == Some(Kind::Remote)
            || endpoints.iter().any(|it| it.kind == Kind::Remote);
        if has_worker && !self.group.is_alone() {
            return Err(Error::config(
                "workers cannot be among the devices of a group; run the program itself on their \
                 machines, or train on workers without a group",
            ));
        }
        let shares = self.shares.clone().unwrap_or(vec![1.0; devices.len()]);
        let threads = ReplicaThreads::new(devices, endpoints, self.group.cores())?;
        let mut transport =
            Transport::new(drivers, &threads.endpoints, home.as_ref(), self.timeout);
        transport.bucket_bytes = self.bucket_bytes;
        if self.report {
            transport.meter = Meter::on(&threads.devices);
        }
        Ok(Engine {
            mesh: Mesh::new(threads, transport),
            planner: Planner {
                min_shard: self.min_shard,
                micro_batch: self.micro_batch,
                is_adaptive: self.adaptive_shares,
                balancer: Balancer::new(shares).into(),
            },
            coupling: Coupling::new(self.shard_statistics),
            #[cfg(feature = "train")]
            learner_steps: Default::default(),
            shared: Default::default(),
            is_repeatable: self.repeatable,
            overlaps: self.overlap,
            orders: Default::default(),
            awaits_weights: Default::default(),
            proven: Default::default(),
        })
    }

    fn check(&self, replicas: usize) -> Result<(), Error> {
        Error::unless_zero([
            (self.min_shard == 0, "with_min_shard"),
            (self.micro_batch == Some(0), "with_micro_batch"),
            (self.bucket_bytes == Some(0), "with_bucket_bytes"),
            (self.timeout.is_zero(), "with_timeout"),
        ])?;
        if self.repeatable && self.adaptive_shares {
            return Err(Error::config(
                "`with_repeatable` cannot be used with `with_adaptive_shares`, whose shards depend \
                 on timing; give fixed shares through `with_shares`",
            ));
        }
        let Some(shares) = &self.shares else {
            return Ok(());
        };
        let cure = if shares.len() != replicas {
            format!("give one share for each of the {replicas} devices")
        } else if shares.iter().any(|s| !s.is_finite() || *s < 0.0) {
            "each must be finite, and 0 or more".to_owned()
        } else if shares.iter().all(|&share| share == 0.0) {
            "at least one must be more than 0".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::config(format!(
            "cannot use the shares {shares:?}: {cure}"
        )))
    }

    /// Returns these options with each device's share of the batch carried over from the `old` devices to the `new`.
    /// Shares go by position if the number of devices is the same, and otherwise by device.
    pub(super) fn moved(&self, old: &[Device], new: &[Device]) -> Result<Self, Error> {
        let Some(shares) = self.shares.as_ref().filter(|_| old.len() != new.len()) else {
            return Ok(self.clone());
        };
        let mut unclaimed: Vec<_> = old.iter().zip(shares).collect();
        let claim = |device| {
            let at = unclaimed.iter().position(|(old, _)| *old == device)?;
            Some(*unclaimed.remove(at).1)
        };
        let shares = new.iter().map(claim).collect::<Option<_>>().ok_or_else(|| {
            Error::config(format!(
                "the shares {shares:?} do not cover the {} new devices; take the wrapper off with \
                 `into_inner`, and wrap again with one share per device",
                new.len()
            ))
        })?;
        Ok(self.clone().with_shares(shares))
    }
}
