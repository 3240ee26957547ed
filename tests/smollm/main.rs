//! Tunes SmolLM2-135M with LoRA over sharded weights in bf16, resumes it, and exports it. `check.py` starts this under `mpirun`.
//!
//! Its arguments are the model's safetensors file and a folder, which has `tokens.json` and the first `adapters.safetensors`.
//! It writes `run.bpk` and `model.safetensors` there, and prints each loss.

use std::path::Path;

use burn::module::{Lora, ModuleMapper, Param, ParamGroup};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{
    Embedding, EmbeddingConfig, Initializer, Linear, LinearConfig, RmsNorm, RmsNormConfig,
};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::tensor::activation::{silu, softmax};
use burn::tensor::{DType, FloatDType};
use burn_data_parallel::{Loss, ProcessGroup, ShardedTrainer, TrainerConfig};

const WIDTH: usize = 576;
const HEAD: usize = 64;
const HEADS: usize = 9;
const KEY_HEADS: usize = 3;
const INNER: usize = 1536;
const ROPE_THETA: f32 = 100_000.0;

#[derive(Module, Debug)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
}

#[derive(Module, Debug)]
struct FeedForward {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

#[derive(Module, Debug)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}

#[derive(Module, Debug)]
struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
}

/// Has each weight cast to bf16 when it is drawn.
struct ToBf16;

impl ModuleMapper for ToBf16 {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.init_mapper(|weight| weight.cast(DType::BF16))
    }
}

/// Turns each head of `x` by its position.
fn rotate(x: Tensor<4>) -> Tensor<4> {
    let (len, half) = (x.dims()[2], HEAD / 2);
    let angle =
        |at: usize| (at / HEAD) as f32 * ROPE_THETA.powf(-((at % half) as f32) / half as f32);
    let angles = TensorData::new((0..len * HEAD).map(angle).collect(), [1, 1, len, HEAD]);
    let angles = Tensor::<4>::from_data(angles, &x.device());
    let swapped = Tensor::cat(
        vec![
            -x.clone().narrow(3, half, half),
            x.clone().narrow(3, 0, half),
        ],
        3,
    );
    x * angles.clone().cos() + swapped * angles.sin()
}

impl Attention {
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let [rows, len, _] = x.dims();
        let heads = |layer: &Linear, count: usize| {
            let own = layer
                .forward(x.clone())
                .reshape([rows, len, count, 1, HEAD]);
            let repeated = own.repeat_dim(3, HEADS / count);
            repeated.reshape([rows, len, HEADS, HEAD]).swap_dims(1, 2)
        };
        let (query, key) = (heads(&self.q_proj, HEADS), heads(&self.k_proj, KEY_HEADS));
        let scores = rotate(query).matmul(rotate(key).transpose()) / (HEAD as f64).sqrt();
        let later = Tensor::<2>::full([len, len], -1e30, &x.device()).triu(1);
        let mixed = softmax(scores + later.unsqueeze(), 3).matmul(heads(&self.v_proj, KEY_HEADS));
        self.o_proj
            .forward(mixed.swap_dims(1, 2).reshape([rows, len, WIDTH]))
    }
}

impl Llama {
    fn new(device: &Device) -> Self {
        let layer = |inputs, outputs| {
            let config = LinearConfig::new(inputs, outputs).with_bias(false);
            config.with_initializer(Initializer::Zeros).init(device)
        };
        let norm = || RmsNormConfig::new(WIDTH).with_epsilon(1e-5).init(device);
        let block = |_| Block {
            input_layernorm: norm(),
            self_attn: Attention {
                q_proj: layer(WIDTH, WIDTH),
                k_proj: layer(WIDTH, KEY_HEADS * HEAD),
                v_proj: layer(WIDTH, KEY_HEADS * HEAD),
                o_proj: layer(WIDTH, WIDTH),
            },
            post_attention_layernorm: norm(),
            mlp: FeedForward {
                gate_proj: layer(WIDTH, INNER),
                up_proj: layer(WIDTH, INNER),
                down_proj: layer(INNER, WIDTH),
            },
        };
        let table = EmbeddingConfig::new(49_152, WIDTH).with_initializer(Initializer::Zeros);
        Self {
            embed_tokens: table.init(device),
            layers: (0..30).map(block).collect(),
            norm: norm(),
        }
    }

    fn loss(&self, tokens: Tensor<2, Int>) -> Loss {
        let len = tokens.dims()[1] - 1;
        let mut x = self.embed_tokens.forward(tokens.clone().narrow(1, 0, len));
        for block in &self.layers {
            x = x.clone() + block.self_attn.forward(block.input_layernorm.forward(x));
            let (h, mlp) = (
                block.post_attention_layernorm.forward(x.clone()),
                &block.mlp,
            );
            x = x + mlp
                .down_proj
                .forward(silu(mlp.gate_proj.forward(h.clone())) * mlp.up_proj.forward(h));
        }
        let table = self.embed_tokens.weight.val();
        let logits = self
            .norm
            .forward(x)
            .flatten::<2>(0, 1)
            .matmul(table.transpose());
        let criterion = CrossEntropyLossConfig::new().init(&tokens.device());
        Loss::cross_entropy(&criterion, logits, tokens.narrow(1, 1, len).flatten(0, 1))
    }
}

fn start(
    group: &ProcessGroup,
    device: &Device,
    weights: &str,
) -> anyhow::Result<ShardedTrainer<Llama>> {
    let optimizer = AdamWConfig::new().with_epsilon(1e-5).with_weight_decay(0.0);
    let net = Llama::new(device).no_grad().map(&mut ToBf16);
    let config = TrainerConfig::new()
        .with_compute_dtype(FloatDType::F32)
        .with_save_frozen(false);
    let mut trainer = config.init_sharded(net, group, device, optimizer.init())?;
    assert!(trainer.import_pytorch(weights)?.missing.is_empty());
    let adapted = ParamGroup::from_any_predicates(vec!["q_proj", "v_proj"]);
    trainer.apply_lora(
        Lora::new(8, 16.0)
            .set_param_group(adapted)
            .set_dtype(FloatDType::F32),
    )?;
    Ok(trainer)
}

fn main() -> anyhow::Result<()> {
    let [_, weights, folder] = &Vec::from_iter(std::env::args())[..] else {
        anyhow::bail!("give the weights and a folder");
    };
    let file = |name| Path::new(folder).join(name);
    let (group, device) = (ProcessGroup::from_env()?, Device::flex().autodiff());
    let rows: Vec<Vec<i32>> = serde_json::from_slice(&std::fs::read(file("tokens.json"))?)?;
    let own = Tensor::<1, Int>::from_data(&rows[group.rank()][..], &device).unsqueeze();

    let (mut trainer, mut losses) = (start(&group, &device, weights)?, Vec::new());
    assert!(
        trainer
            .import_pytorch(file("adapters.safetensors"))?
            .skipped
            .is_empty()
    );
    for update in 0..6 {
        if update == 3 {
            trainer.save(file("run.bpk"))?;
            trainer = start(&group, &device, weights)?;
            trainer.load(file("run.bpk"))?;
        }
        losses.push(trainer.step(3e-4, own.clone(), Llama::loss)?.loss);
    }
    losses.push(trainer.evaluate([own], Llama::loss)?.loss);
    trainer.export_pytorch_with(file("model.safetensors"), None, |name| {
        Some(format!("model.{name}"))
    })?;
    if group.is_main() {
        println!("{losses:?}");
    }
    Ok(())
}
