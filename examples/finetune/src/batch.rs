//! Batches with some of their tokens masked.

use burn::data::dataloader::batcher::Batcher;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_data_parallel::Scatter;
use rand::rngs::StdRng;
use rand::seq::index::sample;
use rand::{RngExt, SeedableRng};

use crate::model::MaskedLm;

/// The loss is a mean over masked tokens, and shards hold different numbers of those. The weight
/// makes `Loss::mean` count tokens instead of rows.
#[derive(Clone, Debug, Scatter)]
#[scatter(weight = Self::masked_tokens)]
pub(crate) struct Batch {
    pub(crate) tokens: Tensor<2, Int>,
    /// The place of each masked token in its row, and the token that stood there.
    #[scatter(rows)]
    pub(crate) answers: Vec<Vec<(usize, u32)>>,
}

impl Batch {
    fn masked_tokens(&self) -> usize {
        self.answers.iter().map(Vec::len).sum()
    }

    pub(crate) fn loss(self, net: &MaskedLm) -> Tensor<1> {
        let ([_, width], device) = (self.tokens.dims(), self.tokens.device());
        let (mut places, mut targets) = (Vec::new(), Vec::new());
        for (row, answers) in self.answers.iter().enumerate() {
            places.extend(answers.iter().map(|(at, _)| (row * width + at) as i64));
            targets.extend(answers.iter().map(|&(_, token)| i64::from(token)));
        }
        let [places, targets] = [places, targets].map(|v| Tensor::from_data(&v[..], &device));
        let criterion = CrossEntropyLossConfig::new().init(&device);
        // A softmax over 50,000 words needs more digits than half precision has.
        criterion.forward(net.logits(self.tokens, places).cast(DType::F32), targets)
    }
}

/// `rows`, filled up to the longest with `pad`.
pub(crate) fn padded(rows: &[Vec<u32>], pad: u32, device: &Device) -> Tensor<2, Int> {
    let width = rows.iter().map(Vec::len).max().unwrap_or(0);
    let fill = |row: &Vec<u32>| [row.clone(), vec![pad; width - row.len()]].concat();
    let tokens = rows.iter().flat_map(fill).map(i64::from).collect();
    Tensor::from_data(TensorData::new(tokens, [rows.len(), width]), device)
}

#[derive(Clone, Copy)]
pub(crate) struct Masker {
    pub(crate) mask: u32,
    pub(crate) pad: u32,
    pub(crate) vocabulary: u32,
}

/// Each row comes with a seed. So each epoch has other masks, and a resumed run has the same.
impl Batcher<(Vec<u32>, u64), Batch> for Masker {
    /// Masks as BERT does: 15% of each row, of which a tenth is swapped and a tenth kept.
    fn batch(&self, rows: Vec<(Vec<u32>, u64)>, device: &Device) -> Batch {
        let (mut rows, seeds): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        let mut answers = Vec::new();
        for (row, seed) in rows.iter_mut().zip(seeds) {
            let rng = &mut StdRng::seed_from_u64(seed);
            let words = row.len() - 2;
            let places = sample(rng, words, (words * 15).div_ceil(100));
            let mut mask = |word: usize| {
                let token = row[word + 1];
                row[word + 1] = match rng.random_range(0..10) {
                    0 => token,
                    1 => rng.random_range(0..self.vocabulary),
                    _ => self.mask,
                };
                (word + 1, token)
            };
            answers.push(places.iter().map(&mut mask).collect());
        }
        let tokens = padded(&rows, self.pad, device);
        Batch { tokens, answers }
    }
}
