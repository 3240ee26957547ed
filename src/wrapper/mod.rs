//! `DataParallel`, the public wrapper around a module, with its options and its parallel calls.
//!
//! The wrapper holds the module on its home device, the engine with the replicas' threads, and a cache of the weights
//! that have been sent to the other devices. Each `par_*` method runs as a transaction of the engine, and commits only
//! if it succeeds. Every write to the module forks the cache, so no replica uses stale weights, and is recorded in the
//! `History`, which counts optimizer steps and updates the watches.

mod backward;
mod call;
mod config;
mod edit;
mod evaluate;
mod expose;
mod gathered;
mod group;
mod guard;
mod history;
#[cfg(feature = "train")]
mod learner;
mod module;
mod regroup;
mod run;
mod same_model;
mod verify;
mod watch;

use std::marker::PhantomPinned;
use std::ops::DerefMut;
use std::sync::Arc;
use std::time::Duration;

use burn::module::Module;
use burn::tensor::Device;
use derive_more::{Deref, Display};

pub use config::DataParallelConfig;
pub use guard::NotWrapped;
pub use history::Snapshot;
pub(crate) use regroup::ReplicaSpec;
pub use run::Forward;
pub use watch::Watch;

use self::history::{History, News, edited};
use crate::comm::collective::Updated;
use crate::compat::Late;
use crate::device::Endpoint;
use crate::device::report::{Report, Stage};
use crate::device::transport::{Drivers, Transport};
use crate::engine::Engine;
use crate::engine::weights::{Placement, WeightCache};
use crate::error::Error;
use crate::params::overwrite;

/// A model that runs on several devices, with the answer that one device would give.
///
/// [`forward`](Self::forward) and the `par_*` methods use all the devices. Whatever is reached
/// through `Deref` is the plain module on its own device, the *home*, where results and gradients
/// arrive. Every write, through `DerefMut`, an optimizer or a record, reaches every replica.
///
/// The wrapper is a [`Module`] with the same record keys, parameter paths and `Display` as the
/// module inside. Its clones share the replicas' threads, and otherwise behave as that module's clones do.
///
/// Random layers such as dropout draw other numbers than on one device. A call that trains a plain `BatchNorm` runs
/// on one replica; see [`with_shard_statistics`](DataParallelConfig::with_shard_statistics).
///
/// ```
/// use burn::{nn::LinearConfig, optim::SgdConfig, prelude::*};
/// use burn_data_parallel::{DataParallel, Loss};
///
/// let device = Device::flex().autodiff();
/// let layer = LinearConfig::new(3, 1).init(&device);
/// let mut model = DataParallel::new(layer, vec![Device::flex(); 2])?;
/// assert_eq!(model.weight.dims(), [3, 1]);
///
/// let x = Tensor::<2>::ones([5, 3], &device);
/// let step = model.par_backward(x, |layer, x| Loss::mean(layer.forward(x).square().mean()))?;
/// model = SgdConfig::new().init().step(0.1, model, step.grads);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// Wrapping twice does not compile; see [`NotWrapped`].
///
/// ```compile_fail,E0277
/// # use burn::{nn::LinearConfig, prelude::*};
/// # use burn_data_parallel::DataParallel;
/// # let layer = LinearConfig::new(3, 1).init(&Device::flex());
/// let model = DataParallel::new(layer, [Device::flex()]).unwrap();
/// DataParallel::new(model, [Device::flex()]);
/// ```
#[derive(Clone, Deref, Display)]
#[display("{module}")]
pub struct DataParallel<M> {
    #[deref]
    module: M,
    pub(crate) engine: Arc<Engine>,
    config: Arc<DataParallelConfig>,
    /// The copies of the weights on the replicas' devices. The cache is replaced whenever `module` may have changed.
    pub(crate) cache: Arc<WeightCache<M>>,
    history: History<M>,
    /// Makes the wrapper `!Unpin`, as is any module that holds it. [`NotWrapped`] uses that to reject wrapping twice.
    _guard: PhantomPinned,
}

impl<M: Module> DataParallel<M> {
    /// Wraps `module`, with one replica per device. The module stays on its own device.
    ///
    /// A device may be listed several times, which is how CPU cores become replicas.
    /// [`DataParallelConfig`] has the options.
    ///
    /// # Errors
    ///
    /// If there are no devices or more than 1,024, their default float types differ, or the module
    /// is spread over several devices.
    pub fn new(module: M, devices: impl IntoIterator<Item = Device>) -> Result<Self, Error>
    where
        M: NotWrapped,
    {
        DataParallelConfig::new().init(module, devices)
    }

    /// Returns the module inside, after applying the changes that are still queued by [`Watch::edit`].
    pub fn into_inner(mut self) -> M {
        self.history.release_edits(Vec::new(), Duration::MAX);
        self.par_apply_edits();
        self.publish_write();
        self.module
    }

    /// The device of each replica.
    pub fn replica_devices(&self) -> &[Device] {
        &self.engine.mesh.threads.devices
    }

    /// Moves the replicas to other devices, for instance to go on without one that failed. To take a
    /// restarted worker back, get its devices anew from [`parse_devices`](crate::parse_devices).
    ///
    /// A remote worker keeps no optimizer state, so you can stop a worker as soon as it is left out of `devices`.
    ///
    /// The replicas' [shares](DataParallelConfig::with_shares) of each batch apply in order if there are as many
    /// devices as before. Otherwise each device keeps the share that it had. Learnt shares and the timing report start
    /// afresh.
    ///
    /// # Errors
    ///
    /// Fails where [`new`](Self::new) does, or if a device is left without a share. The wrapper is then unchanged.
    pub fn set_devices(&mut self, devices: impl IntoIterator<Item = Device>) -> Result<(), Error> {
        let devices = crate::device::collect(devices)?;
        let config = self.config.moved(self.replica_devices(), &devices)?;
        let endpoints = devices.iter().map(Endpoint::new).collect();
        let engine = config.start(&self.module, devices, endpoints, Drivers::default())?;
        self.engine = Arc::new(engine);
        self.config = Arc::new(config);
        self.cache = self.cache.fork(false);
        Ok(())
    }

    /// Returns where the time has gone since this wrapper, or a clone of it, last called this method. Returns `None`
    /// unless [`with_report`](DataParallelConfig::with_report) is on.
    pub fn take_report(&self) -> Option<Report> {
        self.engine.mesh.transport.meter.take()
    }

    /// Wraps `module` in a new wrapper that shares this wrapper's replica threads and options.
    fn sibling(&self, module: M, cache: Arc<WeightCache<M>>, history: History<M>) -> Self {
        Self {
            module,
            engine: self.engine.clone(),
            config: self.config.clone(),
            cache,
            history,
            _guard: PhantomPinned,
        }
    }

    /// Replaces the module with `change(module)`, invalidates the devices' copies of the weights, and reports the kind
    /// of change, `news`, to the `Watch` handles through which other threads observe the model.
    fn change(mut self, news: News, change: impl FnOnce(M) -> M) -> Self {
        self.cache = self.cache.fork(news == News::Step);
        self.module = change(self.module);
        self.publish(news);
        self
    }

    /// Replaces the module with `update(module)`. If gradients were computed since the last update, this one is counted
    /// and timed as an optimizer step.
    fn update(mut self, update: impl FnOnce(M) -> M) -> Self {
        if self.history.count_update() == News::Change {
            return self.change(News::Change, update);
        }
        let engine = self.engine.clone();
        let meter = &engine.mesh.transport.meter;
        let settle = |module: &M| engine.mesh.settle(&home_of(module, &engine.mesh.transport));
        self.change(News::Step, |module| {
            meter.time(Stage::Update, || update(module), settle)
        })
    }

    /// Runs an optimizer's `step` on the module, and then applies the changes queued by `Watch::edit` that are due. If
    /// rounding has made this process's weights differ from rank 0's, the step starts from rank 0's weights.
    fn optimizer_step(self, step: impl FnOnce(M) -> M) -> Self {
        let edits = self.history.take_edits(true, self.group().is_alone());
        let main_weights = self.cache.main_weights.lock().clone();
        self.update(|module| {
            let module = main_weights.into_iter().fold(module, overwrite);
            edited(step(module), edits)
        })
    }

    /// Writes an optimizer's new weights into the module. `late` has the weights that are still being all-gathered,
    /// each with its index among the module's tensors. Reading one of those blocks until it has arrived.
    pub(crate) fn take_step(
        &mut self,
        placement: &Arc<Placement>,
        updated: Vec<Updated>,
        late: &[(usize, Late)],
    ) {
        (self.module, self.cache) = self
            .cache
            .after_step(&self.module, placement, updated, late);
        let news = self.history.count_update();
        self.publish(news);
    }

    /// Replaces the module without counting an optimizer step, and shows it to the `Watch` handles that observe it.
    pub(crate) fn replace(&mut self, module: M) {
        (self.module, self.cache) = (module, self.cache.fork(false));
        self.publish(News::Change);
    }
}

impl<M> DerefMut for DataParallel<M> {
    fn deref_mut(&mut self) -> &mut M {
        self.cache = self.cache.fork(false);
        self.history.fall_behind();
        &mut self.module
    }
}

/// Returns the device that `module` is on, as `transport` addresses it. The list is empty if the module has no tensors.
fn home_of<M: Module>(module: &M, transport: &Transport) -> Vec<Endpoint> {
    Vec::from_iter(module.devices().iter().map(|home| transport.locate(home)))
}
