//! Imports GPT-2 into sharded weights, trains it for a few steps, and exports it. `check.py` starts this under `mpirun`.
//!
//! Its arguments are the safetensors file, a JSON file with rows of tokens, and the file to write. It prints each loss.

use burn::module::Param;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Embedding, EmbeddingConfig, Initializer, LayerNorm, LayerNormConfig};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::tensor::activation::{gelu_approximate, softmax};
use burn::tensor::module::linear;
use burn_data_parallel::{Loss, ProcessGroup, TrainerConfig};

const WIDTH: usize = 768;
const HEADS: usize = 12;

/// GPT-2's own linear layer, whose weight is not transposed as PyTorch's is.
#[derive(Module, Debug)]
struct Conv1D {
    weight: Param<Tensor<2>>,
    bias: Param<Tensor<1>>,
}

#[derive(Module, Debug)]
struct Attention {
    c_attn: Conv1D,
    c_proj: Conv1D,
}

#[derive(Module, Debug)]
struct FeedForward {
    c_fc: Conv1D,
    c_proj: Conv1D,
}

#[derive(Module, Debug)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: FeedForward,
}

#[derive(Module, Debug)]
struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
}

impl Conv1D {
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        linear(x, self.weight.val(), Some(self.bias.val()))
    }
}

impl Gpt2 {
    fn new(device: &Device) -> Self {
        let zeros = Initializer::Zeros;
        let layer = |inputs, outputs| Conv1D {
            weight: zeros.init([inputs, outputs], device),
            bias: zeros.init([outputs], device),
        };
        let norm = || LayerNormConfig::new(WIDTH).init(device);
        let block = |_| Block {
            ln_1: norm(),
            attn: Attention {
                c_attn: layer(WIDTH, 3 * WIDTH),
                c_proj: layer(WIDTH, WIDTH),
            },
            ln_2: norm(),
            mlp: FeedForward {
                c_fc: layer(WIDTH, 4 * WIDTH),
                c_proj: layer(4 * WIDTH, WIDTH),
            },
        };
        let table = |rows| {
            EmbeddingConfig::new(rows, WIDTH)
                .with_initializer(zeros.clone())
                .init(device)
        };
        Self {
            wte: table(50_257),
            wpe: table(1024),
            h: (0..12).map(block).collect(),
            ln_f: norm(),
        }
    }

    fn loss(&self, tokens: Tensor<2, Int>) -> Loss {
        let ([rows, len], device) = (tokens.dims(), tokens.device());
        let len = len - 1;
        let positions = Tensor::<1, Int>::arange(0..len as i64, &device).unsqueeze();
        let mut x =
            self.wte.forward(tokens.clone().narrow(1, 0, len)) + self.wpe.forward(positions);
        let later = Tensor::<2>::full([len, len], -1e30, &device)
            .triu(1)
            .unsqueeze::<4>();
        for Block {
            ln_1,
            attn,
            ln_2,
            mlp,
        } in &self.h
        {
            let all = attn.c_attn.forward(ln_1.forward(x.clone()));
            let head = |at| {
                all.clone()
                    .narrow(2, at * WIDTH, WIDTH)
                    .reshape([rows, len, HEADS, WIDTH / HEADS])
                    .swap_dims(1, 2)
            };
            let scores = head(0).matmul(head(1).transpose()) / ((WIDTH / HEADS) as f64).sqrt();
            let mixed = softmax(scores + later.clone(), 3).matmul(head(2));
            x = x + attn
                .c_proj
                .forward(mixed.swap_dims(1, 2).reshape([rows, len, WIDTH]));
            x = x.clone()
                + mlp
                    .c_proj
                    .forward(gelu_approximate(mlp.c_fc.forward(ln_2.forward(x))));
        }
        let logits = self
            .ln_f
            .forward(x)
            .flatten::<2>(0, 1)
            .matmul(self.wte.weight.val().transpose());
        Loss::cross_entropy(
            &CrossEntropyLossConfig::new().init(&device),
            logits,
            tokens.narrow(1, 1, len).flatten(0, 1),
        )
    }
}

fn main() -> anyhow::Result<()> {
    let [_, weights, tokens, output] = &Vec::from_iter(std::env::args())[..] else {
        anyhow::bail!("give the weights, the tokens and the file to write");
    };
    let (group, device) = (ProcessGroup::from_env()?, Device::flex().autodiff());
    let rows: Vec<Vec<i32>> = serde_json::from_slice(&std::fs::read(tokens)?)?;
    let own = Tensor::<1, Int>::from_data(&rows[group.rank()][..], &device).unsqueeze();
    let optimizer = AdamWConfig::new()
        .with_epsilon(1e-5)
        .with_weight_decay(0.0)
        .init();
    let mut trainer =
        TrainerConfig::new().init_sharded(Gpt2::new(&device), &group, &device, optimizer)?;
    assert!(trainer.import_pytorch(weights)?.missing.is_empty());
    let step = |_| Ok(trainer.step(1e-4, own.clone(), Gpt2::loss)?.loss);
    let mut losses: Vec<_> = (0..3).map(step).collect::<anyhow::Result<_>>()?;
    losses.push(trainer.evaluate([own], Gpt2::loss)?.loss);
    trainer.export_pytorch(output)?;
    if group.is_main() {
        println!("{losses:?}");
    }
    Ok(())
}
