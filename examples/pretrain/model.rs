//! A small GPT over bytes, with rotary positions and an output layer that is tied to its embedding.

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::{gelu, softmax};
use burn_data_parallel::{Loss, autocast};

const BYTES: usize = 256;
pub(crate) const HEAD_WIDTH: usize = 16;

#[derive(Module, Debug)]
pub(crate) struct Gpt {
    embedding: Embedding,
    positions: RotaryEncoding,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

#[derive(Module, Debug)]
struct Block {
    norms: [LayerNorm; 2],
    qkv: Linear,
    mix: Linear,
    up: Linear,
    down: Linear,
    dropout: Dropout,
}

impl Gpt {
    pub(crate) fn new([layers, width, context]: [usize; 3], dropout: f64, device: &Device) -> Self {
        let small = Initializer::Normal {
            mean: 0.0,
            std: 0.02,
        };
        let linear = |inputs, outputs| {
            LinearConfig::new(inputs, outputs)
                .with_bias(false)
                .with_initializer(small.clone())
                .init(device)
        };
        let norm = || LayerNormConfig::new(width).init(device);
        let block = |_| Block {
            norms: [norm(), norm()],
            qkv: linear(width, 3 * width),
            mix: linear(width, width),
            up: linear(width, 4 * width),
            down: linear(4 * width, width),
            dropout: DropoutConfig::new(dropout).init(),
        };
        Self {
            embedding: EmbeddingConfig::new(BYTES, width)
                .with_initializer(small.clone())
                .init(device),
            positions: RotaryEncodingConfig::new(context, HEAD_WIDTH).init(device),
            blocks: (0..layers).map(block).collect(),
            norm: norm(),
        }
    }

    /// The cross-entropy of predicting each byte of `rows` from the bytes before it.
    pub(crate) fn loss(&self, rows: Tensor<2, Int>) -> Loss {
        let context = rows.dims()[1] - 1;
        let (inputs, targets) = (
            rows.clone().narrow(1, 0, context),
            rows.narrow(1, 1, context),
        );
        let x = self
            .blocks
            .iter()
            .fold(self.embedding.forward(inputs), |x, block| {
                block.forward(x, &self.positions)
            });
        let logits = self
            .norm
            .forward(x)
            .flatten::<2>(0, 1)
            .matmul(self.embedding.weight.val().transpose());
        let criterion = CrossEntropyLossConfig::new().init(&logits.device());
        Loss::cross_entropy(&criterion, logits, targets.flatten(0, 1))
    }
}

impl Block {
    fn forward(&self, x: Tensor<3>, positions: &RotaryEncoding) -> Tensor<3> {
        let attended = self.attend(self.norms[0].forward(x.clone()), positions);
        let x = x + self.dropout.forward(self.mix.forward(attended));
        let hidden = gelu(self.up.forward(self.norms[1].forward(x.clone())));
        x + self.dropout.forward(self.down.forward(hidden))
    }

    fn attend(&self, x: Tensor<3>, positions: &RotaryEncoding) -> Tensor<3> {
        let ([rows, context, width], device) = (x.dims(), x.device());
        let all = self.qkv.forward(x);
        let [query, key, value] = [0, 1, 2].map(|at| {
            let part = all.clone().narrow(2, at * width, width);
            part.reshape([rows, context, width / HEAD_WIDTH, HEAD_WIDTH])
                .swap_dims(1, 2)
        });
        // The rotary encoding stays in f32, since half precision is too coarse for its angles.
        let [query, key] = [query, key].map(|x| autocast(positions.forward(x.cast(DType::F32))));
        let scores = query.matmul(key.transpose()).cast(DType::F32) / (HEAD_WIDTH as f64).sqrt();
        let is_later = Tensor::<2, Bool>::tril_mask([context, context], 0, &device)
            .unsqueeze::<4>()
            .expand(scores.shape());
        let weights = autocast(softmax(scores.mask_fill(is_later, f32::NEG_INFINITY), 3));
        weights
            .matmul(value)
            .swap_dims(1, 2)
            .reshape([rows, context, width])
    }
}
