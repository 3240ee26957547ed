//! RoBERTa with its masked-language head. Nothing here knows about devices or replicas.

use std::ops::Range;

use burn::module::{Lora, Param, ParamGroup};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{
    Dropout, DropoutConfig, Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear,
    LinearConfig,
};
use burn::prelude::*;
use burn::tensor::activation::gelu;

/// The part of a `config.json` that the model needs.
#[derive(Clone, Debug, serde::Deserialize)]
pub(crate) struct RobertaConfig {
    pub(crate) model_type: String,
    pub(crate) hidden_act: String,
    pub(crate) vocab_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) bos_token_id: u32,
    pub(crate) eos_token_id: u32,
    pub(crate) pad_token_id: u32,
    pub(crate) hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    layer_norm_eps: f64,
}

impl RobertaConfig {
    pub(crate) fn init(&self, dropout: f64, device: &Device) -> MaskedLm {
        let width = self.hidden_size;
        let table = |rows| EmbeddingConfig::new(rows, width).init(device);
        let norm = LayerNormConfig::new(width).with_epsilon(self.layer_norm_eps);
        let (heads, layers) = (self.num_attention_heads, self.num_hidden_layers);
        let encoder = TransformerEncoderConfig::new(width, self.intermediate_size, heads, layers)
            .with_layer_norm_eps(self.layer_norm_eps)
            .with_dropout(dropout);
        let embeddings = Embeddings {
            words: table(self.vocab_size),
            positions: table(self.max_position_embeddings),
            segments: table(self.type_vocab_size),
            norm: norm.init(device),
            dropout: DropoutConfig::new(dropout).init(),
        };
        MaskedLm {
            transformer: Transformer {
                embeddings,
                encoder: encoder.init(device),
                pad_token: self.pad_token_id as usize,
            },
            head: Head {
                dense: LinearConfig::new(width, width).init(device),
                norm: norm.init(device),
                bias: Param::from_tensor(Tensor::zeros([self.vocab_size], device)),
            },
        }
    }

    /// RoBERTa counts positions from one past the padding token.
    pub(crate) fn longest_row(&self) -> usize {
        let first = self.pad_token_id as usize + 1;
        self.max_position_embeddings.saturating_sub(first)
    }
}

/// Adapters for the queries and the values of these layers.
pub(crate) fn lora(rank: usize, layers: Range<usize>) -> Lora {
    let paths = layers.flat_map(|layer| {
        ["query", "value"]
            .map(|name| format!("transformer.encoder.layers.{layer}.mha.{name}.weight"))
    });
    Lora::new(rank, 2.0 * rank as f64).set_param_group(ParamGroup::from_paths(paths.collect()))
}

#[derive(Module, Debug)]
pub(crate) struct MaskedLm {
    pub(crate) transformer: Transformer,
    head: Head,
}

impl MaskedLm {
    /// The logits at `places`, which count through the rows of `tokens`.
    pub(crate) fn logits(&self, tokens: Tensor<2, Int>, places: Tensor<1, Int>) -> Tensor<2> {
        let hidden = self.transformer.forward(tokens).flatten::<2>(0, 1);
        let hidden = self.head.dense.forward(hidden.select(0, places));
        // The output layer is tied to the word embeddings, by using that one field twice.
        let words = self.transformer.embeddings.words.weight.val();
        let logits = self
            .head
            .norm
            .forward(gelu(hidden))
            .matmul(words.transpose());
        logits + self.head.bias.val().unsqueeze()
    }
}

#[derive(Module, Debug)]
pub(crate) struct Transformer {
    embeddings: Embeddings,
    encoder: TransformerEncoder,
    pad_token: usize,
}

impl Transformer {
    /// Freezes the lowest `layers` layers, and with them the embeddings.
    pub(crate) fn freeze_lowest(&mut self, layers: usize) {
        if layers > 0 {
            self.embeddings = self.embeddings.clone().freeze();
        }
        for layer in &mut self.encoder.layers[..layers] {
            *layer = layer.clone().freeze();
        }
    }

    /// Rows are padded at their ends.
    fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        let (embeddings, device) = (&self.embeddings, tokens.device());
        let padding = tokens.clone().equal_elem(self.pad_token as i64);
        let first = self.pad_token as i64 + 1;
        let positions = Tensor::<1, Int>::arange(first..first + tokens.dims()[1] as i64, &device);
        let x = embeddings.words.forward(tokens)
            + embeddings.positions.forward(positions.unsqueeze())
            + embeddings.segments.forward(Tensor::zeros([1, 1], &device));
        let x = embeddings.dropout.forward(embeddings.norm.forward(x));
        self.encoder
            .forward(TransformerEncoderInput::new(x).mask_pad(padding))
    }
}

#[derive(Module, Debug)]
struct Embeddings {
    words: Embedding,
    positions: Embedding,
    segments: Embedding,
    norm: LayerNorm,
    dropout: Dropout,
}

#[derive(Module, Debug)]
struct Head {
    dense: Linear,
    norm: LayerNorm,
    bias: Param<Tensor<1>>,
}
