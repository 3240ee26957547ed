//! What a slow batcher adds to a step.

use std::time::{Duration, Instant};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn_data_parallel::{DataParallelConfig, LoaderConfig, Loss, TrainerConfig};

use crate::common::{Data, Job, Transformer, Workload, take_turns, timed};
use crate::{home, wrap};

/// Each turn has several steps, since the first step finds its batch read during the other contenders' turns.
const STEPS: usize = 12;

struct Slow {
    data: Data,
    time: Duration,
    /// Whether the batcher keeps a core busy, or waits as for a disk.
    computes: bool,
}

impl Batcher<(), Data> for Slow {
    fn batch(&self, _: Vec<()>, _: &Device) -> Data {
        let start = Instant::now();
        match self.computes {
            true => while start.elapsed() < self.time {},
            false => std::thread::sleep(self.time),
        }
        self.data.clone()
    }
}

fn steps(batches: impl Iterator<Item = Vec<Data>> + Send + 'static) -> Job {
    let model = wrap(&DataParallelConfig::new(), Transformer::new(&home()));
    let (mut trainer, mut batches) = (
        TrainerConfig::new()
            .init(model, AdamConfig::new().init())
            .expect("a trainer"),
        batches,
    );
    Box::new(move || {
        for batches in batches.by_ref().take(STEPS) {
            trainer
                .step_over(1e-4, batches, |net, data| Loss::mean(net.loss(data)))
                .expect("a step");
        }
    })
}

pub(crate) fn measure() {
    let data = Transformer::data(Transformer::ROWS, &home());
    let ready = || timed(steps(std::iter::repeat(vec![data.clone()])));
    let step = take_turns(3, vec![("ready", ready())]).median("ready") / STEPS as f64;
    let loaded = |computes| {
        let slow = Slow {
            data: data.clone(),
            time: Duration::from_secs_f64(step / 2e3),
            computes,
        };
        let loader = LoaderConfig::new(1)
            .init(InMemDataset::new(vec![()]), slow, &home())
            .expect("a loader");
        timed(steps(
            loader.updates(..).map(|batches| batches.expect("batches")),
        ))
    };
    let times = take_turns(
        9,
        vec![
            ("ready", ready()),
            ("waits", loaded(false)),
            ("computes", loaded(true)),
        ],
    );
    for name in ["waits", "computes"] {
        println!(
            "with a batcher that {name} for half of a {step:.0} ms step, a step takes {} of the time",
            times.speed("ready", name)
        );
    }
}
