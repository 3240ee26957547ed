//! Under `Learner`, a loss that is no mean over rows.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use burn::nn::{Dropout, Embedding};
use burn::tensor::Distribution;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};
use burn_data_parallel::ProcessGroup;

use super::*;

#[derive(Module, Debug)]
struct Bigram {
    table: Embedding,
    dropout: Dropout,
    /// The size of some noise, which is drawn in validation mode too.
    noise: f64,
    #[module(skip)]
    inferences: Arc<AtomicUsize>,
}

impl Bigram {
    fn new(dropout: f64, noise: f64) -> Self {
        let weight = burn::module::Param::from_tensor((pattern([5, 5], 0, &home()) * 2.0).detach());
        let dropout = DropoutConfig::new(dropout).init();
        Self {
            table: Embedding { weight },
            dropout,
            noise,
            inferences: Arc::default(),
        }
    }

    fn run(&self, tokens: Tensor<2, Int>) -> ClassificationOutput {
        let logits = self
            .dropout
            .forward(self.table.forward(tokens.clone()))
            .flatten::<2>(0, 1);
        let logits = logits.random_like(Distribution::Default) * self.noise + logits;
        let criterion = CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![PAD]));
        let targets = tokens.flatten(0, 1);
        ClassificationOutput::new(
            criterion
                .init(&logits.device())
                .forward(logits.clone(), targets.clone()),
            logits,
            targets,
        )
    }
}

impl TrainStep for Bigram {
    type Input = Tensor<2, Int>;
    type Output = ClassificationOutput;

    fn step(&self, tokens: Tensor<2, Int>) -> TrainOutput<ClassificationOutput> {
        let output = self.run(tokens);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Bigram {
    type Input = Tensor<2, Int>;
    type Output = ClassificationOutput;

    fn step(&self, tokens: Tensor<2, Int>) -> ClassificationOutput {
        self.inferences.fetch_add(1, Relaxed);
        self.run(tokens)
    }
}

/// The message with which a step on rows of these lengths stops, if it does.
fn stop(model: &DataParallel<Bigram>, lengths: &[usize]) -> Option<String> {
    let row = |&len: &usize| {
        (0..8).map(move |at| {
            if at < len {
                (1 + (at * at + len) % 4) as i32
            } else {
                0
            }
        })
    };
    let tokens = Tensor::from_data(
        TensorData::new(lengths.iter().flat_map(row).collect(), [lengths.len(), 8]),
        &home(),
    );
    let step = std::panic::AssertUnwindSafe(|| TrainStep::step(model, tokens));
    Some(*std::panic::catch_unwind(step).err()?.downcast().unwrap())
}

#[test]
fn a_token_loss_without_a_weight_stops_with_the_cure() {
    for (lengths, dropout) in [(&[8, 8, 7, 6, 3, 1, 2][..], 0.0), (&[8, 7, 0, 0], 0.5)] {
        let message = stop(&wrap(Bigram::new(dropout, 0.0), 2), lengths).unwrap();
        assert!(
            message.contains("`output.loss`") && message.contains("#[scatter(weight = …)]"),
            "{message}"
        );
        assert_eq!(stop(&wrap(Bigram::new(dropout, 0.0), 1), lengths), None);
    }
    // Each process's rows are alike, so only those of two together show it.
    let messages = ProcessGroup::threads(3, |group| {
        let model = DataParallelConfig::new()
            .with_group(&group)
            .init(Bigram::new(0.0, 0.0), [flex()])
            .unwrap();
        assert_eq!(stop(&model, &[8, 8]), None);
        stop(&model, &[[8, 2, 8][group.rank()]; 2]).unwrap()
    });
    assert!(
        messages
            .iter()
            .all(|message| message.contains("#[scatter(weight = …)]")),
        "{messages:?}"
    );
}

#[test]
fn a_mean_over_rows_goes_on_and_is_checked_at_doubling_intervals() {
    for (dropout, noise) in [(0.5, 0.0), (0.0, 1.0)] {
        let model = wrap(Bigram::new(dropout, noise), 2);
        let is_checked =
            |_: &usize| stop(&model, &[8; 5]).is_none() && model.inferences.swap(0, Relaxed) > 0;
        assert_eq!(
            Vec::from_iter((1..=33).filter(is_checked)),
            [1, 2, 3, 4, 8, 16, 32]
        );
    }
}
