//! Batch normalisation over the whole batch.
//!
//! Each replica computes the mean and variance of its shard per channel. `moments.rs` pools those over all replicas,
//! and exchanges their gradients in the backward pass. Each replica then normalises its shard with the pooled values.

mod config;
mod moments;

use burn::module::{
    Content, Devices, DisplaySettings, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
    ModuleVisitor, RunningState,
};
use burn::nn::BatchNorm;
use burn::tensor::{Device, Tensor};
use derive_more::{Deref, DerefMut, Display, From};

pub use self::config::SyncBatchNormConfig;
use crate::engine::runtime::{Graphs, Member};
use crate::params::SYNC_MARKER;
use crate::util::tensor::{cast, widen};

/// A [`BatchNorm`] whose statistics are those of the whole batch, and not of one shard.
///
/// Its outputs, gradients and running statistics are those of `BatchNorm` on one device, even with
/// shards of one row. It has the same record keys, and outside a parallel call it is plain
/// `BatchNorm`.
///
/// In training, the replicas meet at each such layer, once forward and once backward, and exchange
/// two numbers per channel, as [`all_reduce`](crate::all_reduce) does. So every replica must run the same layers in the
/// same order. If one does not, or panics, the call fails with an error.
///
/// ```
/// # use burn::{nn::BatchNormConfig, prelude::*};
/// use burn_data_parallel::{DataParallel, SyncBatchNorm};
///
/// let device = Device::flex().autodiff();
/// let norm = SyncBatchNorm::from(BatchNormConfig::new(1).init(&device));
/// let model = DataParallel::new(norm, vec![Device::flex(); 2])?;
/// let x = Tensor::<2>::from_floats([[0.0], [2.0], [10.0], [12.0]], &device);
/// let y = model.par_run(x, SyncBatchNorm::forward)?;
/// assert!((y.max().into_scalar::<f32>() - 1.177).abs() < 1e-3);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
#[derive(Clone, Debug, Deref, DerefMut, Display, From)]
#[display("{}", self.format(DisplaySettings::default()))]
pub struct SyncBatchNorm(BatchNorm);

impl From<SyncBatchNorm> for BatchNorm {
    fn from(norm: SyncBatchNorm) -> Self {
        norm.0
    }
}

impl SyncBatchNorm {
    /// Normalises `input`.
    ///
    /// # Shapes
    ///
    /// Input and output are `[batch, channels, ...]`.
    ///
    /// # Panics
    ///
    /// If `input` and the layer differ in their number of channels.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let is_training = input.is_autodiff() && self.training.is_enabled();
        let member = is_training.then(|| Member::current("a SyncBatchNorm"));
        let Some(member) = member.flatten() else {
            return self.by_itself(input);
        };
        assert!(
            member.rendezvous.graphs != Graphs::InPieces,
            "SyncBatchNorm needs the whole batch at once; drop `with_micro_batch`, or use BatchNorm"
        );
        if member.rendezvous.is_of_one() || member.rendezvous.graphs == Graphs::NoBatch {
            return self.by_itself(input);
        }

        let (shape, dtype, [channels]) = (input.dims(), input.dtype(), self.gamma.dims());
        assert!(
            shape.get(1) == Some(&channels),
            "SyncBatchNorm expects the shape [batch, {channels}, ...], but got {shape:?}"
        );
        let count = input.shape().num_elements() / channels;
        let x = widen(input).reshape([shape[0], channels, count / shape[0]]);
        let per_channel = |x: Tensor<3>| x.mean_dim(2).mean_dim(0);
        let own_mean = per_channel(x.clone());
        let centered = x - own_mean.clone();
        let own_variance = per_channel(centered.clone().square());

        let [mean, variance] = [own_mean.clone(), own_variance].map(|it| it.reshape([channels]));
        let [mean, variance] = moments::whole_batch(&member, self.gamma.id, mean, variance, count);
        self.track(&self.running_mean, &mean);
        self.track(&self.running_var, &variance);

        // The output is `(x - mean) * scale + beta`, rearranged to reuse `centered`.
        let scale = widen(self.gamma.val()) / (variance + self.epsilon).sqrt();
        let shift = widen(self.beta.val()) + (own_mean.reshape([channels]) - mean) * scale.clone();
        let [scale, shift] = [scale, shift].map(|values| values.reshape([1, channels, 1]));
        cast((centered * scale + shift).reshape(shape), dtype)
    }

    /// Runs plain `BatchNorm`, without the other replicas. If the weights have been cast to a type other than that of
    /// the running statistics, it computes in the statistics' type.
    fn by_itself<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let (dtype, wide) = (input.dtype(), self.running_mean.value().dtype());
        if self.gamma.dtype() == wide {
            return self.0.forward(input);
        }
        let mut norm = self.0.clone();
        norm.gamma = norm.gamma.map(|value| cast(value, wide));
        norm.beta = norm.beta.map(|value| cast(value, wide));
        cast(norm.forward(cast(input, wide)), dtype)
    }

    fn track(&self, running: &RunningState<Tensor<1>>, batch: &Tensor<1>) {
        let old = running.value_sync();
        let batch = cast(batch.clone().detach(), old.dtype());
        running.update((old * (1.0 - self.momentum) + batch * self.momentum).detach());
    }
}

// `Module` is implemented by hand, since the derive would add a level to the record keys.
impl Module for SyncBatchNorm {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.0.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self(self.0.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        Self(self.0.to_device(device))
    }

    fn train(self) -> Self {
        Self(self.0.train())
    }

    fn valid(&self) -> Self {
        Self(self.0.valid())
    }

    fn materialize(self) -> Self {
        Self(self.0.materialize())
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        // Visiting an empty marker submodule lets `DataParallel` recognise this layer, and adds no key to records.
        visitor.enter_module("synchronised", SYNC_MARKER);
        visitor.exit_module("synchronised", SYNC_MARKER);
        self.0.visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        Self(self.0.map(mapper))
    }
}

impl ModuleDisplayDefault for SyncBatchNorm {
    fn content(&self, content: Content) -> Option<Content> {
        self.0.content(content)
    }

    fn num_params(&self) -> usize {
        Module::num_params(&self.0)
    }
}

impl ModuleDisplay for SyncBatchNorm {
    fn custom_settings(&self) -> Option<DisplaySettings> {
        self.0.custom_settings()
    }

    fn custom_content(&self, content: Content) -> Option<Content> {
        self.0.custom_content(content)
    }
}
