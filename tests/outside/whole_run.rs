//! Trains a small classifier, evaluates it, saves it to `run.bpk` and serves it.
//! Each start makes 30 more updates: alone, or under `mpirun -n 2` with the feature `mpi`.

use std::{path::Path, thread};

use burn::data::{dataloader::batcher::Batcher, dataset::InMemDataset};
use burn::nn::{Linear, LinearConfig, loss::CrossEntropyLossConfig};
use burn::{optim::AdamWConfig, prelude::*, tensor::activation::relu};
use burn_data_parallel::{Error, Scatter, Service, prelude::*};

const CHECKPOINT: &str = "run.bpk";

#[derive(Module, Debug)]
struct Mlp {
    hidden: Linear,
    head: Linear,
}

impl Mlp {
    fn new(device: &Device) -> Self {
        Self {
            hidden: LinearConfig::new(2, 32).init(device),
            head: LinearConfig::new(32, 4).init(device),
        }
    }

    fn forward(&self, points: Tensor<2>) -> Tensor<2> {
        self.head.forward(relu(self.hidden.forward(points)))
    }
}

/// A point and its class.
type Row = ([f32; 2], i32);

/// Row `i` lies in one of four quadrants, which is its class. It is the same in every process.
fn row(i: i32) -> Row {
    let class = i % 4;
    let near = |bit: i32, pace: f32| (2 * bit - 1) as f32 + 0.7 * (i as f32 * pace).sin();
    ([near(class % 2, 1.3), near(class / 2, 2.9)], class)
}

#[derive(Clone, Debug, Scatter)]
struct Batch {
    points: Tensor<2>,
    classes: Tensor<1, Int>,
}

struct Stack;

impl Batcher<Row, Batch> for Stack {
    fn batch(&self, rows: Vec<Row>, device: &Device) -> Batch {
        let n = rows.len();
        let (points, classes): (Vec<[f32; 2]>, Vec<i32>) = rows.into_iter().unzip();
        Batch {
            points: Tensor::from_data(TensorData::new(points.concat(), [n, 2]), device),
            classes: Tensor::from_data(TensorData::new(classes, [n]), device),
        }
    }
}

fn loss(net: &Mlp, batch: Batch) -> Loss {
    let criterion = CrossEntropyLossConfig::new().init(&batch.points.device());
    Loss::cross_entropy(&criterion, net.forward(batch.points), batch.classes)
}

/// Sends one request per row, and counts the right answers.
fn count_right(service: Service<Tensor<2>, Tensor<2>>, rows: &[Row]) -> Result<usize, Error> {
    let mut right = 0;
    for &(point, class) in rows {
        let logits = service.call(Tensor::from_floats([point], &Device::flex()))?;
        right += usize::from(logits.argmax(1).into_scalar::<i32>() == class);
    }
    Ok(right)
}

fn main() -> Result<(), Error> {
    let group = ProcessGroup::from_env()?;
    let device = group.devices()[0].clone().autodiff();
    let model = DataParallelConfig::new()
        .with_group(&group)
        .init(Mlp::new(&device), group.devices())?;
    let mut trainer = TrainerConfig::new()
        .with_seed(7)
        .init(model, AdamWConfig::new().init())?;

    let seen: Vec<Row> = (0..1024).map(row).collect();
    let unseen: Vec<Row> = (1024..1224).map(row).collect();
    let config = LoaderConfig::new(64).with_group(&group); // 64 rows in all processes together
    let held_out = config.init(InMemDataset::new(unseen.clone()), Stack, &device)?;
    let training = config
        .with_shuffle(7)
        .init(InMemDataset::new(seen), Stack, &device)?;

    if Path::new(CHECKPOINT).exists() {
        trainer.load(CHECKPOINT)?;
    }
    let start = trainer.attempts();
    if group.is_main() {
        println!("beginning at update {start}");
    }
    for batches in training.updates(start..start + 30) {
        trainer.step_over(2e-2, batches?, loss)?;
    }

    // Evaluating and saving are collective, so every process takes part.
    let batches: Vec<_> = held_out
        .updates(..held_out.updates_per_epoch())
        .collect::<Result<_, _>>()?;
    let found = trainer.evaluate(batches.into_iter().flatten(), loss)?;
    trainer.save(CHECKPOINT)?;
    if !group.is_main() {
        return Ok(());
    }
    println!("held-out loss {:.4}", found.loss);

    // Serving is local: four threads ask for the held-out rows.
    let service = ServiceConfig::new()
        .with_max_batch(16)
        .init(trainer.model().valid(), Mlp::forward)?;
    let right = thread::scope(|scope| {
        let spawn = |rows| {
            let service = service.clone();
            scope.spawn(move || count_right(service, rows))
        };
        let clients: Vec<_> = unseen.chunks(50).map(spawn).collect();
        clients
            .into_iter()
            .map(|client| client.join().expect("a client panicked"))
            .sum::<Result<usize, Error>>()
    })?;
    let accuracy = right as f64 / unseen.len() as f64;
    assert!(accuracy > 0.95, "the accuracy is only {accuracy}");
    println!("began at update {start}, accuracy {accuracy:.3}");
    Ok(())
}
