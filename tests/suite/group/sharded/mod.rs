//! Sharded weights, and the models that their tests train.

mod files;
pub(super) mod training;
pub(super) mod tuning;

use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, LinearConfig, LinearLayout};
use burn::tensor::DType;
use burn_data_parallel::ShardedTrainer;

use super::*;

pub(super) fn shard<M: NotWrapped>(
    group: &ProcessGroup,
    config: TrainerConfig,
    net: M,
) -> ShardedTrainer<M> {
    config.init_sharded(net, group, &home(), adamw()).unwrap()
}

/// A `Net` whose frozen layer and unused layer are large enough to be sharded too.
fn net() -> Net {
    Net {
        expert: linear(WIDTH, WIDTH, 2, &home()),
        unused: linear(WIDTH, WIDTH, 4, &home()),
        frozen: linear(WIDTH, 60, 5, &home()).freeze(),
        ..Net::normed()
    }
}

/// A model whose embedding is its output layer too, and whose layer `again` runs three times.
#[derive(Module, Debug)]
struct Language {
    embedding: Embedding,
    encoder: TransformerEncoder,
    again: Linear,
}

impl Language {
    /// Makes the model without drawing any of its random weights.
    fn lazy() -> Self {
        Self {
            embedding: EmbeddingConfig::new(70, 64).init(&home()),
            encoder: TransformerEncoderConfig::new(64, 96, 2, 1)
                .with_dropout(0.0)
                .init(&home()),
            again: LinearConfig::new(64, 64)
                .with_layout(LinearLayout::Col)
                .init(&home()),
        }
    }

    fn loss(&self, tokens: Tensor<2, Int>) -> Tensor<1> {
        let x = self.encoder.forward(TransformerEncoderInput::new(
            self.embedding.forward(tokens.clone()),
        ));
        let x = (0..3)
            .fold(x, |x, _| self.again.forward(x).tanh())
            .flatten::<2>(0, 1);
        cross_entropy(
            x.matmul(self.embedding.weight.val().transpose())
                .cast(DType::F32),
            tokens.flatten(0, 1),
        )
    }
}

/// The tokens of the process `rank`, or of all three processes.
fn tokens(rank: Option<usize>) -> Tensor<2, Int> {
    let all = Tensor::<1, Int>::arange(0..18, &home()).reshape([6, 3]) * 3;
    rank.map_or(all.clone(), |rank| all.narrow(0, 2 * rank, 2))
}
