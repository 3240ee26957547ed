//! Three models with their batches, in f32 and without dropout.

use burn::module::ModuleDisplay;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::activation::relu;
use burn_data_parallel::{NotWrapped, SyncBatchNorm};

/// Inputs as rows of features, and their classes.
pub(crate) type Data = (Tensor<2>, Tensor<1, Int>);

pub(crate) fn cross_entropy(logits: Tensor<2>, classes: Tensor<1, Int>) -> Tensor<1> {
    let criterion = CrossEntropyLossConfig::new().init(&logits.device());
    criterion.forward(logits, classes)
}

pub(crate) trait Workload: NotWrapped + ModuleDisplay + 'static {
    const NAME: &str;
    const ROWS: usize;
    const FEATURES: usize;

    fn new(device: &Device) -> Self;

    fn logits(&self, x: Tensor<2>) -> Tensor<2>;

    fn loss(&self, (x, y): Data) -> Tensor<1> {
        cross_entropy(self.logits(x), y)
    }

    fn data(rows: usize, device: &Device) -> Data {
        let x = Tensor::random([rows, Self::FEATURES], Distribution::Default, device);
        (x, Tensor::arange(0..rows as i64, device) % 10)
    }
}

#[derive(Module, Debug)]
pub(crate) struct Mlp {
    layers: Vec<Linear>,
}

impl Mlp {
    pub(crate) fn with_hidden(widths: &[usize], device: &Device) -> Self {
        let sizes = [&[Self::FEATURES], widths, &[10]].concat();
        let layer = |pair: &[usize]| LinearConfig::new(pair[0], pair[1]).init(device);
        Self {
            layers: sizes.windows(2).map(layer).collect(),
        }
    }
}

impl Workload for Mlp {
    const NAME: &str = "mlp";
    const ROWS: usize = 512;
    const FEATURES: usize = 784;

    fn new(device: &Device) -> Self {
        Self::with_hidden(&[1024, 1024], device)
    }

    fn logits(&self, x: Tensor<2>) -> Tensor<2> {
        let first = self.layers[0].forward(x);
        (self.layers[1..].iter()).fold(first, |x, layer| layer.forward(relu(x)))
    }
}

#[derive(Module, Debug)]
pub(crate) struct Cnn {
    convs: [Conv2d; 2],
    norms: Vec<nn::BatchNorm>,
    sync_norms: Vec<SyncBatchNorm>,
    head: Linear,
}

impl Cnn {
    /// The same model with `SyncBatchNorm`.
    pub(crate) fn synchronised(mut self) -> Self {
        self.sync_norms = self.norms.drain(..).map(SyncBatchNorm::from).collect();
        self
    }
}

impl Workload for Cnn {
    const NAME: &str = "cnn";
    const ROWS: usize = 64;
    const FEATURES: usize = 3 * 32 * 32;

    fn new(device: &Device) -> Self {
        let first = Conv2dConfig::new([3, 32], [3, 3]).with_padding(PaddingConfig2d::Same);
        let second = Conv2dConfig::new([32, 64], [3, 3]).with_stride([2, 2]);
        Self {
            convs: [first, second].map(|conv| conv.init(device)),
            norms: [32, 64]
                .map(|n| BatchNormConfig::new(n).init(device))
                .to_vec(),
            sync_norms: Vec::new(),
            head: LinearConfig::new(64 * 15 * 15, 10).init(device),
        }
    }

    fn logits(&self, x: Tensor<2>) -> Tensor<2> {
        let mut x = x.reshape([-1, 3, 32, 32]);
        for (index, conv) in self.convs.iter().enumerate() {
            x = relu(match self.norms.get(index) {
                Some(norm) => norm.forward(conv.forward(x)),
                None => self.sync_norms[index].forward(conv.forward(x)),
            });
        }
        self.head.forward(x.flatten(1, 3))
    }
}

#[derive(Module, Debug)]
pub(crate) struct Transformer {
    encoder: TransformerEncoder,
    head: Linear,
}

impl Workload for Transformer {
    const NAME: &str = "transformer";
    const ROWS: usize = 32;
    const FEATURES: usize = 64 * 128;

    fn new(device: &Device) -> Self {
        let encoder = TransformerEncoderConfig::new(128, 512, 4, 2).with_dropout(0.0);
        Self {
            encoder: encoder.init(device),
            head: LinearConfig::new(128, 10).init(device),
        }
    }

    fn logits(&self, x: Tensor<2>) -> Tensor<2> {
        let x = TransformerEncoderInput::new(x.reshape([-1, 64, 128]));
        self.head
            .forward(self.encoder.forward(x).mean_dim(1).squeeze_dim(1))
    }
}
