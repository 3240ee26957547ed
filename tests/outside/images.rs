//! An image classifier through `Learner`, saved wrapped and loaded bare. Its images show a bar
//! that lies or stands.

use std::error::Error;

use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::InMemDataset;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::{
    ClassificationOutput, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_data_parallel::{DataParallel, Scatter, available_devices};

#[derive(Clone, Debug, Scatter)]
struct Batch {
    images: Tensor<4>,
    targets: Tensor<1, Int>,
}

struct Bars;

impl Batcher<usize, Batch> for Bars {
    fn batch(&self, items: Vec<usize>, device: &Device) -> Batch {
        let lit = |item: usize, at: usize| [at / 4, at % 4][item % 2] == item / 2 % 4;
        let image = |&item: &usize| (0..16).map(move |at| f32::from(lit(item, at)));
        let images = TensorData::new(
            items.iter().flat_map(image).collect(),
            [items.len(), 1, 4, 4],
        );
        let targets: Vec<_> = items.iter().map(|item| *item as i32 % 2).collect();
        Batch {
            images: Tensor::from_data(images, device),
            targets: Tensor::from_data(&targets[..], device),
        }
    }
}

#[derive(Module, Debug)]
struct Model {
    conv: Conv2d,
    norm: BatchNorm,
    head: Linear,
}

impl Model {
    fn new(device: &Device) -> Self {
        Self {
            conv: Conv2dConfig::new([1, 8], [3, 3]).init(device),
            norm: BatchNormConfig::new(8).with_momentum(0.3).init(device),
            head: LinearConfig::new(32, 2).init(device),
        }
    }
}

impl InferenceStep for Model {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, Batch { images, targets }: Batch) -> ClassificationOutput {
        let features = relu(self.norm.forward(self.conv.forward(images)));
        let logits = self.head.forward(features.flatten(1, 3));
        let criterion = CrossEntropyLossConfig::new().init(&logits.device());
        let loss = criterion.forward(logits.clone(), targets.clone());
        ClassificationOutput::new(loss, logits, targets)
    }
}

impl TrainStep for Model {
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
    let model = DataParallel::new(Model::new(&device.clone().autodiff()), devices)?;

    let loader = |count| {
        let builder = DataLoaderBuilder::new(Bars).set_device(device.clone());
        builder
            .batch_size(32)
            .build(InMemDataset::new((0..count).collect()))
    };
    let folder = std::env::temp_dir().join(format!("images-{}", std::process::id()));
    let result = SupervisedTraining::new(&folder, loader(640), loader(8))
        .metrics((AccuracyMetric::new(), LossMetric::new()))
        .with_application_logger(None)
        .launch(Learner::new(model, AdamConfig::new().init(), 0.03));
    result.model.save_file(folder.join("model.bpk"))?;
    let bare = Model::new(&device).try_load_file(folder.join("model.bpk"))?;

    let output = InferenceStep::step(&bare, Bars.batch((0..8).collect(), &device));
    let loss = output.loss.into_scalar::<f32>();
    // Not before now, since burn reads the file when the weights are first used.
    std::fs::remove_dir_all(folder)?;
    println!("loss of the bare model {loss:.4}");
    assert!(loss < 0.3);
    Ok(())
}
