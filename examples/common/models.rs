//! Ordinary burn models, but for `SyncBatchNorm` in the place of `BatchNorm`.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{BatchNormConfig, DropoutConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn_data_parallel::{Loss, SyncBatchNorm};

pub(crate) fn cross_entropy(logits: Tensor<2>, labels: Tensor<1, Int>) -> Loss {
    let criterion = CrossEntropyLossConfig::new().init(&logits.device());
    Loss::cross_entropy(&criterion, logits, labels)
}

#[derive(Module, Debug)]
pub(crate) struct Cnn {
    blocks: Vec<(Conv2d, SyncBatchNorm)>,
    pool: MaxPool2d,
    head: Linear,
}

impl Cnn {
    pub(crate) fn new(device: &Device) -> Self {
        let block = |channels: [usize; 2]| {
            let conv = Conv2dConfig::new(channels, [3, 3]).with_padding(PaddingConfig2d::Same);
            (
                conv.init(device),
                BatchNormConfig::new(channels[1]).init(device).into(),
            )
        };
        Self {
            blocks: vec![block([1, 32]), block([32, 64])],
            pool: MaxPool2dConfig::new([2, 2]).init(),
            head: LinearConfig::new(64 * 4 * 4, 10).init(device),
        }
    }

    pub(crate) fn forward(&self, mut x: Tensor<4>) -> Tensor<2> {
        for (conv, norm) in &self.blocks {
            x = relu(norm.forward(conv.forward(x)));
        }
        self.head.forward(self.pool.forward(x).flatten(1, 3))
    }
}

#[derive(Module, Debug)]
pub(crate) struct Mlp {
    hidden: Linear,
    head: Linear,
}

impl Mlp {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            hidden: LinearConfig::new(64, 128).init(device),
            head: LinearConfig::new(128, 10).init(device),
        }
    }

    pub(crate) fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        self.forward_with_dropout(images, 0.0)
    }

    /// Dropout acts only on the tensors of a training device.
    pub(crate) fn forward_with_dropout(&self, images: Tensor<4>, dropout: f64) -> Tensor<2> {
        let hidden = relu(self.hidden.forward(images.flatten(1, 3)));
        self.head
            .forward(DropoutConfig::new(dropout).init().forward(hidden))
    }
}
