//! The options of a `SyncBatchNorm`.

use burn::config::Config;
use burn::nn::BatchNormConfig;
use burn::tensor::Device;

use super::SyncBatchNorm;

/// Makes a [`SyncBatchNorm`]. It has the fields, defaults and saved form of burn's [`BatchNormConfig`], so one changed
/// `use` line converts a model:
///
/// ```
/// use burn_data_parallel::{SyncBatchNorm as BatchNorm, SyncBatchNormConfig as BatchNormConfig};
///
/// let norm: BatchNorm = BatchNormConfig::new(64).with_momentum(0.05).init(&burn::tensor::Device::flex());
/// assert_eq!((norm.gamma.dims(), norm.momentum, norm.epsilon), ([64], 0.05, 1e-5));
/// ```
#[derive(Config, Debug)]
pub struct SyncBatchNormConfig {
    /// The number of channels.
    pub num_features: usize,
    /// The constant that is added to the variance, so that nothing is divided by zero.
    #[config(default = 1e-5)]
    pub epsilon: f64,
    /// The share of the running statistics that each batch replaces.
    #[config(default = 0.1)]
    pub momentum: f64,
}

impl SyncBatchNormConfig {
    /// Makes the layer on `device`.
    pub fn init(&self, device: &Device) -> SyncBatchNorm {
        let plain = BatchNormConfig::new(self.num_features).with_epsilon(self.epsilon);
        plain.with_momentum(self.momentum).init(device).into()
    }
}
