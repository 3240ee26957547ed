//! GPT-2, with a key-value cache. Its fields have the names that `transformers` gives them.

use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::{gelu_approximate, softmax};
use serde::Deserialize;

/// This is added to an attention score to mask it out.
const HIDDEN: f32 = -1e30;

#[derive(Deserialize)]
pub(crate) struct Gpt2Config {
    pub(crate) model_type: String,
    pub(crate) activation_function: String,
    pub(crate) vocab_size: usize,
    pub(crate) n_positions: usize,
    pub(crate) eos_token_id: u32,
    n_embd: usize,
    n_head: usize,
    n_layer: usize,
    n_inner: Option<usize>,
    layer_norm_epsilon: f64,
}

impl Gpt2Config {
    pub(crate) fn init(&self, device: &Device) -> Gpt2 {
        let (width, inner) = (self.n_embd, self.n_inner.unwrap_or(4 * self.n_embd));
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        let norm = LayerNormConfig::new(width).with_epsilon(self.layer_norm_epsilon);
        let block = |_| Block {
            ln_1: norm.init(device),
            attn: Attention {
                c_attn: linear(width, 3 * width),
                c_proj: linear(width, width),
                heads: self.n_head,
            },
            ln_2: norm.init(device),
            mlp: FeedForward {
                c_fc: linear(width, inner),
                c_proj: linear(inner, width),
            },
        };
        Gpt2 {
            wte: EmbeddingConfig::new(self.vocab_size, width).init(device),
            wpe: EmbeddingConfig::new(self.n_positions, width).init(device),
            h: (0..self.n_layer).map(block).collect(),
            ln_f: norm.init(device),
        }
    }
}

#[derive(Module, Debug)]
pub(crate) struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
}

#[derive(Module, Debug)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: FeedForward,
}

#[derive(Module, Debug)]
struct Attention {
    c_attn: Linear,
    c_proj: Linear,
    heads: usize,
}

#[derive(Module, Debug)]
struct FeedForward {
    c_fc: Linear,
    c_proj: Linear,
}

/// What a replica remembers of its rows' texts.
#[derive(Default)]
pub(crate) struct Cache {
    /// The keys and the values of each layer.
    layers: Vec<Option<[Tensor<4>; 2]>>,
    /// For each row and each place so far, 0 for a token and `HIDDEN` for padding.
    padding: Option<Tensor<2>>,
    /// The tokens in each row so far.
    lengths: Vec<usize>,
}

impl Gpt2 {
    /// Adds the tokens of `rows` to the texts in `cache`, and gives the likeliest next token of each.
    pub(crate) fn next_tokens(&self, rows: &[Vec<u32>], cache: &mut Cache) -> Vec<u32> {
        let device = self.wte.weight.device();
        let [batch, steps] = [rows.len(), rows.iter().map(Vec::len).max().unwrap_or(0)];
        cache.lengths.resize(batch, 0);
        cache.layers.resize(self.h.len(), None);

        // Shorter rows are padded on the left, so that every text ends in the last place.
        let (mut tokens, mut positions, mut padding) = (Vec::new(), Vec::new(), Vec::new());
        for (row, length) in rows.iter().zip(&mut cache.lengths) {
            let gap = || 0..steps - row.len();
            tokens.extend(gap().map(|_| 0).chain(row.iter().map(|&id| id as i32)));
            positions.extend(gap().map(|_| 0).chain((*length as i32..).take(row.len())));
            padding.extend(gap().map(|_| HIDDEN).chain(row.iter().map(|_| 0.0)));
            *length += row.len();
        }
        let ids = |ids| Tensor::from_data(TensorData::new(ids, [batch, steps]), &device);
        let mut x = self.wte.forward(ids(tokens)) + self.wpe.forward(ids(positions));

        let padding = Tensor::from_data(TensorData::new(padding, [batch, steps]), &device);
        let padding = append(cache.padding.take(), padding, 1);
        let places = padding.dims()[1];
        let future = Tensor::<2>::full([steps, places], HIDDEN, &device);
        let future = future.triu((places - steps) as i64 + 1).unsqueeze::<4>();
        let mask = padding.clone().reshape([batch, 1, 1, places]) + future;
        cache.padding = Some(padding);

        for (block, past) in self.h.iter().zip(&mut cache.layers) {
            x = x.clone() + block.attn.forward(block.ln_1.forward(x), &mask, past);
            let inner = block.mlp.c_fc.forward(block.ln_2.forward(x.clone()));
            x = x + block.mlp.c_proj.forward(gelu_approximate(inner));
        }
        let last: Tensor<2> = self.ln_f.forward(x.narrow(1, steps - 1, 1)).squeeze_dim(1);
        let logits = last.matmul(self.wte.weight.val().transpose());
        logits.argmax(1).into_data().iter::<u32>().collect()
    }
}

impl Attention {
    fn forward(
        &self,
        x: Tensor<3>,
        mask: &Tensor<4>,
        past: &mut Option<[Tensor<4>; 2]>,
    ) -> Tensor<3> {
        let [batch, steps, width] = x.dims();
        let (all, size) = (self.c_attn.forward(x), width / self.heads);
        let [query, keys, values] = [0, 1, 2].map(|part| {
            let part = all.clone().narrow(2, part * width, width);
            part.reshape([batch, steps, self.heads, size])
                .swap_dims(1, 2)
        });
        let [old_keys, old_values] = past.take().map_or([None, None], |past| past.map(Some));
        let (keys, values) = (append(old_keys, keys, 2), append(old_values, values, 2));
        *past = Some([keys.clone(), values.clone()]);

        let scores = query.matmul(keys.swap_dims(2, 3)) / (size as f64).sqrt();
        let mixed = softmax(scores + mask.clone(), 3).matmul(values);
        (self.c_proj).forward(mixed.swap_dims(1, 2).reshape([batch, steps, width]))
    }
}

fn append<const D: usize>(old: Option<Tensor<D>>, new: Tensor<D>, dim: usize) -> Tensor<D> {
    Tensor::cat(old.into_iter().chain([new]).collect(), dim)
}
