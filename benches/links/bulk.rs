//! The `bulk` workload and its variants: real compute on one core per process, but so little of it that a step is
//! mostly gradients and the update. `bulk.py` has the same models in PyTorch.

use std::sync::Mutex;
use std::time::Instant;

use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::InMemDataset;
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::optim::{AdamWConfig, ModuleOptimizer};
use burn::prelude::*;
use burn::tensor::{Distribution, FloatDType};
use burn::train::{
    InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_data_parallel::{
    DataParallel, DataParallelConfig, LoaderConfig, Loss, ProcessGroup, RunConfig, TrainerConfig,
    autocast,
};

use crate::common::Ratio;

const ROWS: usize = 8;
const WARM_UP: usize = 4;
const STEPS: usize = 15;
const RATE: f64 = 1e-3;

/// When each forward pass has begun. New weights may arrive during the next step, so a step lasts from one to the next.
static STARTS: Mutex<Vec<Instant>> = Mutex::new(Vec::new());

fn home() -> Device {
    Device::flex().autodiff()
}

fn adamw() -> ModuleOptimizer {
    AdamWConfig::new().init()
}

#[derive(Module, Debug)]
struct Stack {
    table: Option<Embedding>,
    layers: Vec<Linear>,
}

impl Stack {
    fn named(name: &str) -> Self {
        let stack = |layers, width| Self {
            table: None,
            layers: Vec::from_iter(
                (0..layers).map(|_| LinearConfig::new(width, width).init(&home())),
            ),
        };
        match name {
            "bulk" => stack(24, 1024),
            "small" => stack(16, 256),
            "tiny" => stack(1000, 16),
            "embedding" => Self {
                table: Some(EmbeddingConfig::new(50_000, 1024).init(&home())),
                ..stack(1, 1024)
            },
            "frozen" => {
                // The first layer trains, so that the backward pass goes through all.
                let mut net = stack(24, 1024);
                for layer in &mut net.layers[1..23] {
                    *layer = layer.clone().freeze();
                }
                net
            }
            _ => panic!("there is no model `{name}`"),
        }
    }

    fn rows(&self) -> Tensor<2> {
        let width = self.layers[0].weight.dims()[0];
        Tensor::random([ROWS, width], Distribution::Default, &home())
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let x = match &self.table {
            Some(table) => table
                .forward((x.narrow(1, 0, 1) * 49_999).int())
                .flatten(1, 2),
            None => autocast(x),
        };
        self.layers
            .iter()
            .fold(x, |x, layer| layer.forward(x).tanh())
    }

    fn timed_loss(&self, x: Tensor<2>) -> Loss {
        STARTS.lock().expect("no panic").push(Instant::now());
        Loss::mean(self.forward(x).square().mean())
    }
}

impl InferenceStep for Stack {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, x: Tensor<2>) -> RegressionOutput {
        let y = self.forward(x);
        RegressionOutput::new(y.clone().square().mean(), y.clone(), y.zeros_like())
    }
}

impl TrainStep for Stack {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, x: Tensor<2>) -> TrainOutput<RegressionOutput> {
        STARTS.lock().expect("no panic").push(Instant::now());
        let output = InferenceStep::step(self, x);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

/// Gives the same rows for every item.
struct Repeat(Tensor<2>);

impl Batcher<(), Tensor<2>> for Repeat {
    fn batch(&self, _: Vec<()>, device: &Device) -> Tensor<2> {
        self.0.clone().without_autodiff().to_device(device)
    }
}

fn learn(model: DataParallel<Stack>, x: &Tensor<2>) {
    let loader = |batches| {
        let builder = DataLoaderBuilder::new(Repeat(x.clone())).batch_size(1);
        builder.build(InMemDataset::new(vec![(); batches]))
    };
    let logs = tempfile::tempdir().expect("a folder");
    let training = SupervisedTraining::new(logs.path(), loader(WARM_UP + STEPS + 1), loader(1));
    let result = training
        .num_epochs(1)
        .launch(Learner::new(model, adamw(), RATE));
    assert!(result.error.is_none());
}

fn wrap(group: &ProcessGroup, net: Stack) -> DataParallel<Stack> {
    let config = DataParallelConfig::new().with_group(group);
    config.init(net, [Device::flex()]).expect("a wrapper")
}

/// Trains the model `name` in this `way`. The main process prints the median step time in ms.
pub(crate) fn measure(group: &ProcessGroup, name: &str, way: &str) {
    let net = Stack::named(name);
    let (x, steps) = (net.rows(), 0..=WARM_UP + STEPS);
    let config = match way {
        "clipped" => TrainerConfig::new().with_clip_norm(1e-9),
        "bf16" => TrainerConfig::new().with_compute_dtype(FloatDType::BF16),
        _ => TrainerConfig::new(),
    };
    match way {
        "compute" => steps.for_each(|_| {
            STARTS.lock().expect("no panic").push(Instant::now());
            drop(net.forward(x.clone()).square().mean().backward());
        }),
        "trainer" | "clipped" | "bf16" => {
            let mut trainer = config.init(wrap(group, net), adamw()).expect("a trainer");
            for _ in steps {
                let update = trainer.step(RATE, x.clone(), Stack::timed_loss);
                assert!(update.expect("an update").applied);
            }
        }
        "sharded" => {
            let trainer = config.init_sharded(net, group, &Device::flex(), adamw());
            let mut trainer = trainer.expect("a trainer");
            for _ in steps {
                let update = trainer.step(RATE, x.clone(), Stack::timed_loss);
                assert!(update.expect("an update").applied);
            }
        }
        "plain" => {
            let (mut model, mut optim) = (wrap(group, net), adamw());
            for _ in steps {
                let step = model.par_backward(x.clone(), Stack::timed_loss);
                model = optim.step(RATE, model, step.expect("a step").grads);
            }
        }
        "learner" => learn(wrap(group, net), &x),
        _ => panic!("there is no way `{way}`"),
    }
    let starts = STARTS.lock().expect("no panic");
    let ms = |pair: &[Instant]| (pair[1] - pair[0]).as_secs_f64() * 1e3;
    let times = Ratio::of(starts[WARM_UP..].windows(2).map(ms).collect());
    if group.is_main() {
        println!("step: {:.1} ms", times.median);
    }
}

/// Prints what a checkpoint every 20 steps adds to a `Run` on `bulk`. Stretches with and without checkpoints take turns.
pub(crate) fn measure_saving(group: &ProcessGroup, folder: &str) {
    const SAVE_EVERY: u64 = 20;
    let start = |name: &str, save_every| {
        let net = Stack::named("bulk");
        let rows = LoaderConfig::new(group.size()).with_group(group);
        let rows = rows.init(
            InMemDataset::new(vec![(); 1000]),
            Repeat(net.rows()),
            &home(),
        );
        let trainer = TrainerConfig::new().init(wrap(group, net), adamw());
        let config = RunConfig::new(format!("{folder}/{name}")).with_save_every(save_every);
        let run = config.init(trainer.expect("a trainer"), rows.expect("a loader"), RATE);
        run.expect("a run")
    };
    let mut runs = [start("never", u64::MAX), start("often", SAVE_EVERY)];
    if group.size() == 1 {
        // The replicas' threads stay on the first core. This thread, and those that it starts to save, get the second too.
        let own = std::process::id().to_string();
        let widened = std::process::Command::new("taskset")
            .args(["-pc", "0,1", &own])
            .output();
        assert!(widened.expect("`taskset`").status.success());
    }
    let mut time = |run: usize, steps| {
        let start = Instant::now();
        for _ in 0..steps {
            runs[run].step(Stack::timed_loss).expect("an update");
        }
        start.elapsed().as_secs_f64()
    };
    // Each stretch then begins just before a checkpoint, and has all of its writing.
    for run in [0, 1] {
        time(run, SAVE_EVERY - 1);
    }
    let rounds = Vec::from_iter((0..9).map(|_| [0, 1].map(|run| time(run, SAVE_EVERY))));
    if group.is_main() {
        let step = Ratio::of(
            rounds
                .iter()
                .map(|[never, _]| never * 1e3 / SAVE_EVERY as f64)
                .collect(),
        );
        let cost = Ratio::of(rounds.iter().map(|[never, often]| often / never).collect());
        println!(
            "a step takes {:.0} ms, and with checkpoints {cost} times that",
            step.median
        );
    }
}

/// Prints how long the calls around training take on `bulk`, each until the last process has ended it.
pub(crate) fn measure_calls(group: &ProcessGroup, folder: &str) {
    let (net, path) = (Stack::named("bulk"), format!("{folder}/bulk.bpk"));
    let x = net.rows();
    // burn makes the weights when they are first read.
    drop(net.forward(x.clone()));
    let mut last = Instant::now();
    let mut lap = |name: &str| {
        group.barrier().expect("a barrier");
        if group.is_main() {
            println!("{name:24}{:6} ms", last.elapsed().as_millis());
        }
        last = Instant::now();
    };
    lap("meeting");
    let trainer = TrainerConfig::new().init(wrap(group, net), adamw());
    let mut trainer = trainer.expect("a trainer");
    lap("wrapping");
    for name in ["first step", "second step", "third step"] {
        trainer
            .step(RATE, x.clone(), Stack::timed_loss)
            .expect("an update");
        trainer.model();
        lap(name);
    }
    for name in ["first evaluation", "second evaluation"] {
        trainer
            .evaluate([x.clone().without_autodiff()], Stack::timed_loss)
            .expect("a loss");
        lap(name);
    }
    trainer.save(&path).expect("a checkpoint");
    lap("save");
    trainer.load(&path).expect("a checkpoint");
    lap("load");
    trainer.step(RATE, x, Stack::timed_loss).expect("an update");
    lap("step after load");
}

/// Prints the time of a step in a group of so many threads, which fill all cores, and that time for each thread.
pub(crate) fn measure_threads(count: usize) {
    let times = ProcessGroup::threads(count, |group| {
        let net = Stack::named("small");
        let x = net.rows();
        let trainer = TrainerConfig::new().init(wrap(&group, net), adamw());
        let mut trainer = trainer.expect("a trainer");
        let mut run = |steps| {
            let start = Instant::now();
            for _ in 0..steps {
                trainer
                    .step(RATE, x.clone(), Stack::timed_loss)
                    .expect("an update");
            }
            start.elapsed().as_secs_f64() * 1e3 / steps as f64
        };
        run(WARM_UP);
        run(STEPS)
    });
    println!(
        "{count:3} threads{:8.1} ms{:8.2} ms each",
        times[0],
        times[0] / count as f64
    );
}

/// Prints the medians of the lines on standard input. Each has a case, our time and PyTorch's, from one round.
pub(crate) fn print_table() {
    let mut cases: Vec<(String, Vec<[f64; 2]>)> = Vec::new();
    for line in std::io::stdin().lines() {
        let line = line.expect("the times");
        let [case, ours, theirs] = Vec::from_iter(line.split(' '))[..] else {
            panic!("`{line}` is not a pair of times");
        };
        let times = [ours, theirs].map(|ms| ms.parse().expect("a time"));
        match cases.iter_mut().find(|(name, _)| name == case) {
            Some((_, rounds)) => rounds.push(times),
            None => cases.push((case.to_owned(), vec![times])),
        }
    }
    println!("Step time in ms, and our speed as a share of PyTorch's");
    println!("case            ours  PyTorch");
    for (case, rounds) in cases {
        let of = |figure: fn(&[f64; 2]) -> f64| Ratio::of(rounds.iter().map(figure).collect());
        let [ours, theirs] = [of(|ms| ms[0]).median, of(|ms| ms[1]).median];
        println!(
            "{case:12}{ours:8.0}{theirs:9.0}{:>18}",
            of(|ms| ms[1] / ms[0])
        );
    }
}
