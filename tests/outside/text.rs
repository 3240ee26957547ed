//! A transformer that classifies padded texts, through `Learner`, and then serves. A text's class
//! is whether it has the word 2.

use std::error::Error;

use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::InMemDataset;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::train::metric::LossMetric;
use burn::train::{
    ClassificationOutput, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_data_parallel::{DataParallel, Forward, Scatter, available_devices};

const TEXTS: [[i32; 4]; 4] = [[1, 3, 4, 0], [1, 2, 0, 0], [1, 4, 0, 0], [1, 3, 4, 2]];

#[derive(Clone, Debug, Scatter)]
struct Texts {
    tokens: Tensor<2, Int>,
    padding: Tensor<2, Bool>,
}

#[derive(Clone, Debug, Scatter)]
struct Batch {
    texts: Texts,
    labels: Tensor<1, Int>,
}

struct Tokenizer;

impl Batcher<usize, Batch> for Tokenizer {
    fn batch(&self, items: Vec<usize>, device: &Device) -> Batch {
        let items: Vec<_> = items.iter().map(|item| *item as i32 % 4).collect();
        let items = Tensor::<1, Int>::from_data(&items[..], device);
        let tokens = Tensor::<2, Int>::from_ints(TEXTS, device).select(0, items.clone());
        let padding = tokens.clone().equal_elem(0);
        Batch {
            texts: Texts { tokens, padding },
            labels: items % 2,
        }
    }
}

#[derive(Module, Debug)]
struct Classifier {
    embedding: Embedding,
    transformer: TransformerEncoder,
    head: Linear,
}

impl Forward<Texts> for Classifier {
    type Output = Tensor<2>;

    fn forward(&self, texts: Texts) -> Tensor<2> {
        let input = TransformerEncoderInput::new(self.embedding.forward(texts.tokens));
        let encoded = self.transformer.forward(input.mask_pad(texts.padding));
        self.head.forward(encoded.narrow(1, 0, 1).squeeze_dim(1))
    }
}

impl InferenceStep for Classifier {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, Batch { texts, labels }: Batch) -> ClassificationOutput {
        let logits = self.forward(texts);
        let criterion = CrossEntropyLossConfig::new().init(&logits.device());
        let loss = criterion.forward(logits.clone(), labels.clone());
        ClassificationOutput::new(loss, logits, labels)
    }
}

impl TrainStep for Classifier {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

pub(crate) fn main() -> Result<(), Box<dyn Error>> {
    let devices = available_devices();
    devices[0].seed(0);
    let device = devices[0].clone();
    let training = device.clone().autodiff();
    let transformer = TransformerEncoderConfig::new(16, 16, 2, 1).with_dropout(0.0);
    let classifier = Classifier {
        embedding: EmbeddingConfig::new(5, 16).init(&training),
        transformer: transformer.init(&training),
        head: LinearConfig::new(16, 2).init(&training),
    };
    let model = DataParallel::new(classifier, devices)?;

    let loader = |count| {
        let builder = DataLoaderBuilder::new(Tokenizer).set_device(device.clone());
        builder
            .batch_size(8)
            .build(InMemDataset::new((0..count).collect()))
    };
    let folder = std::env::temp_dir().join(format!("text-{}", std::process::id()));
    let result = SupervisedTraining::new(&folder, loader(640), loader(4))
        .metrics((LossMetric::new(),))
        .with_application_logger(None)
        .launch(Learner::new(model, AdamConfig::new().init(), 0.01));
    std::fs::remove_dir_all(folder)?;

    let logits = result
        .model
        .forward(Tokenizer.batch(vec![0, 1, 2, 3], &device).texts);
    let classes: Vec<_> = logits.argmax(1).into_data().iter::<i32>().collect();
    println!("classes {classes:?}");
    assert_eq!(classes, [0, 1, 0, 1]);
    Ok(())
}
