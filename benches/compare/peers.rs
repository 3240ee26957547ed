//! The other ways to use several cores.

use std::sync::mpsc;
use std::time::Instant;

use burn::data::dataloader::{DataLoaderIterator, Progress};
use burn::data::dataset::DatasetError;
use burn::optim::{AdamConfig, GradientsAccumulator};
use burn::prelude::*;
use burn::train::train::MultiDevicesTrainStep;
use burn::train::{InferenceStep, Learner, TrainOutput, TrainStep};

use crate::common::{Data, Job, Workload, bare_step, on_threads};

/// `count` one-core trainers that share nothing, each on its part of the batch and all at once.
pub(crate) fn unconnected<W: Workload>(device: &Device, count: usize) -> Job {
    let (done, finished) = mpsc::channel();
    let trainer = |_| {
        let mut step = bare_step(W::new(device), W::data(W::ROWS / count, device));
        let ((start, started), done) = (mpsc::channel(), done.clone());
        let serve = move || {
            started.iter().for_each(|()| {
                step();
                done.send(()).expect("the benchmark waits");
            })
        };
        std::thread::spawn(on_threads(1, Box::new(serve)));
        start
    };
    let trainers: Vec<_> = (0..count).map(trainer).collect();
    Box::new(move || {
        trainers
            .iter()
            .for_each(|start| start.send(()).expect("a trainer"));
        assert_eq!(finished.iter().take(count).count(), count);
    })
}

#[derive(Module, Debug)]
struct Trainee<W: Module> {
    net: W,
}

impl<W: Workload> TrainStep for Trainee<W> {
    type Input = Data;
    type Output = ();

    fn step(&self, data: Data) -> TrainOutput<()> {
        TrainOutput::new(self, self.net.loss(data).backward(), ())
    }
}

impl<W: Module> InferenceStep for Trainee<W> {
    type Input = ();
    type Output = ();

    fn step(&self, (): ()) {}
}

/// A loader that has its batch ready.
struct Repeat(Data);

impl Iterator for Repeat {
    type Item = Result<Data, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(Ok(self.0.clone()))
    }
}

impl DataLoaderIterator<Data> for Repeat {
    fn progress(&self) -> Progress {
        Progress::new(0, 1, None)
    }
}

/// One iteration of `Learner`'s multi-device strategy: its own workers and its own optimizer step,
/// without the metrics.
pub(crate) fn multi_device<W: Workload>(device: &Device, count: usize) -> Box<dyn FnMut() -> f64> {
    let workers = MultiDevicesTrainStep::new(&vec![device.clone(); count]);
    let loader =
        |_| Box::new(Repeat(W::data(W::ROWS / count, device))) as Box<dyn DataLoaderIterator<Data>>;
    let mut loaders: Vec<_> = (0..count).map(loader).collect();
    let net = W::new(device);
    let mut learner = Learner::new(Trainee { net }, AdamConfig::new().init(), 1e-4);
    let device = device.clone();
    Box::new(move || {
        let start = Instant::now();
        let (outputs, _) = workers
            .step(&mut loaders, &learner.model())
            .expect("a step");
        let mut sum = GradientsAccumulator::new();
        for item in outputs {
            let grads = item.output.grads.to_device(&device, &learner.model());
            sum.accumulate(&learner.model(), grads);
        }
        learner.lr_step();
        learner.optimizer_step(sum.grads());
        start.elapsed().as_secs_f64() * 1e3
    })
}
