//! Trains the digits model through burn's `Learner`, while a second thread tests snapshots of it.
//!
//! Two lines make it parallel: `#[derive(Scatter)]` on the batch, and `DataParallel::new`.
//!
//! `cargo run --release --example learner`

mod common;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::{
    ClassificationOutput, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_data_parallel::DataParallel;
use clap::Parser;

use common::{Batch, Cnn, DeviceArgs, Digit, Outcome, accuracy, load_digits};

const BATCH: usize = 64;

/// Trains a small CNN on handwritten digits through burn's Learner.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    devices: DeviceArgs,

    /// Passes over the training images
    #[arg(long, default_value_t = 15)]
    epochs: usize,
}

struct DigitBatcher;

impl Batcher<Digit, Batch> for DigitBatcher {
    fn batch(&self, digits: Vec<Digit>, device: &Device) -> Batch {
        Batch::new(&digits, device)
    }
}

impl InferenceStep for Cnn {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> ClassificationOutput {
        let logits = self.forward(batch.images);
        let loss = CrossEntropyLossConfig::new()
            .init(&logits.device())
            .forward(logits.clone(), batch.labels.clone());
        ClassificationOutput::new(loss, logits, batch.labels)
    }
}

impl TrainStep for Cnn {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

fn main() -> std::process::ExitCode {
    common::exit(run(&Args::parse()))
}

fn run(args: &Args) -> Outcome {
    let devices = args.devices.devices()?;
    let device = devices[0].clone();
    device.seed(0);
    let model = DataParallel::new(Cnn::new(&device.clone().autodiff()), devices)?;
    let watch = model.watch();

    let (train, test) = load_digits();
    let steps = args.epochs * train.len().div_ceil(BATCH);
    let schedule = LinearLrSchedulerConfig::new(2e-3, 1e-5, steps).init()?;
    let loader = |digits: &[Digit]| {
        let builder = DataLoaderBuilder::new(DigitBatcher).set_device(device.clone());
        let builder = builder.batch_size(BATCH).shuffle(0);
        builder.build(InMemDataset::new(digits.to_vec()))
    };
    let logs = tempfile::tempdir()?;
    let training = SupervisedTraining::new(logs.path(), loader(&train), loader(&test))
        .metrics((AccuracyMetric::new(), LossMetric::new()))
        .num_epochs(args.epochs)
        .summary();

    let score = |net: &Cnn| accuracy(net.forward(Batch::new(&test, &device).images), &test);
    let (result, scores) = std::thread::scope(|scope| {
        let (running, stopped) = mpsc::channel::<()>();
        let observer = scope.spawn(move || {
            let mut scores = Vec::new();
            let pause = Duration::from_millis(500);
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let snapshot = watch.snapshot();
                scores.push((snapshot.step, score(&snapshot.model)));
            }
            scores
        });
        let result = training.launch(Learner::new(model, AdamConfig::new().init(), schedule));
        drop(running);
        (result, observer.join())
    });
    if let Some(error) = result.error {
        return Err(error.into());
    }

    for (step, accuracy) in scores.map_err(|_| "the observer panicked")? {
        println!("snapshot at step {step}: accuracy {accuracy:.4}");
    }
    println!("test accuracy {:.4}", score(&result.model));
    Ok(())
}
