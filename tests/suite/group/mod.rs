//! Groups of processes. Each program here runs on three threads, and with the feature `mpi` on three processes too.

use burn::nn::{BatchNormConfig, Linear};
use burn::optim::{AdamWConfig, ModuleOptimizer};
use burn::prelude::*;
use burn_data_parallel::{
    DataParallel, DataParallelConfig, Error, Loss, NotWrapped, ProcessGroup, SyncBatchNorm,
    Trainer, TrainerConfig, autocast,
};

use crate::common::process::with_deadline;
use crate::common::*;

/// Makes a test of each program, and lists them all in `PROGRAMS`.
macro_rules! programs {
    ($($name:ident),* $(,)?) => {
        #[cfg(feature = "mpi")]
        pub(in crate::group) const PROGRAMS: &[fn(&ProcessGroup)] = &[$($name),*];

        mod on_threads {
            $(#[test]
            fn $name() {
                crate::group::on_threads(crate::group::SIZE, super::$name);
            })*
        }
    };
}

mod calls;
mod failures;
mod large;
#[cfg(feature = "mpi")]
mod mpi;
mod properties;
mod recipes;
#[cfg(feature = "train")]
mod run;
mod sharded;
mod state;
mod training;

const SIZE: usize = 3;
/// A square weight of this width is large enough to be divided among three processes.
const WIDTH: usize = 80;

type Batch = (Tensor<2>, Tensor<1, Int>);

fn on_threads(size: usize, program: impl Fn(&ProcessGroup) + Send + Sync + 'static) {
    with_deadline(move || drop(ProcessGroup::threads(size, |group| program(&group))));
}

#[derive(Module, Debug)]
struct Net {
    first: Linear,
    norm: Option<SyncBatchNorm>,
    /// Only rows that begin above 0.8 go through it, so some processes give it no gradient.
    expert: Linear,
    middle: Linear,
    unused: Linear,
    frozen: Linear,
}

impl Net {
    fn new() -> Self {
        let layer = |inputs, outputs, seed| linear(inputs, outputs, seed, &home());
        Self {
            first: layer(4, WIDTH, 1),
            norm: None,
            expert: layer(WIDTH, WIDTH, 2),
            middle: layer(WIDTH, WIDTH, 3),
            unused: layer(2, 2, 4),
            frozen: layer(WIDTH, 3, 5).freeze(),
        }
    }

    fn normed() -> Self {
        let norm = Some(BatchNormConfig::new(WIDTH).init(&home()).into());
        Self {
            norm,
            ..Self::new()
        }
    }

    fn logits(&self, x: Tensor<2>) -> Tensor<2> {
        let is_routed = x.clone().narrow(1, 0, 1).greater_elem(0.8);
        let mut h = self.first.forward(autocast(x)).tanh();
        h = self.norm.iter().fold(h, |h, norm| norm.forward(h)) * 0.3;
        if is_routed.clone().any().into_scalar() {
            h = h.clone()
                + self.expert.forward(h.clone()).tanh() * is_routed.float().cast(h.dtype()) * 0.3;
        }
        self.frozen.forward(self.middle.forward(h).tanh() * 0.3)
    }

    fn loss(&self, (x, y): Batch) -> Tensor<1> {
        cross_entropy(self.logits(x).cast(burn::tensor::DType::F32), y)
    }

    fn mean_loss(&self, batch: Batch) -> Loss {
        Loss::mean(self.loss(batch))
    }

    /// A mean over the rows, and one over those of class 0 alone, with their number.
    fn terms(&self, (x, y): Batch) -> (Tensor<1>, Tensor<1>, usize) {
        let (logits, is_first) = (self.logits(x), y.clone().equal_elem(0).float());
        let count = is_first.clone().sum().into_scalar::<f32>();
        let squares = logits.clone().square().mean_dim(1).flatten(0, 1) * is_first;
        (
            cross_entropy(logits, y),
            squares.sum() / count.max(1.0),
            count as usize,
        )
    }

    fn two_terms(&self, batch: Batch) -> Loss {
        let (first, second, count) = self.terms(batch);
        Loss::mean(first) + Loss::mean_over(second, count)
    }
}

/// The epsilon keeps AdamW from turning rounding noise into a step.
fn adamw() -> ModuleOptimizer {
    AdamWConfig::new()
        .with_epsilon(1e-2)
        .with_weight_decay(0.5)
        .init()
}

/// Options under which `Net` has several buckets.
fn config(group: &ProcessGroup) -> DataParallelConfig {
    DataParallelConfig::new()
        .with_group(group)
        .with_bucket_bytes(8 << 10)
        .with_report(true)
}

/// The processes have 1, 2 and 3 replicas.
fn join<M: NotWrapped>(group: &ProcessGroup, net: M) -> DataParallel<M> {
    config(group)
        .init(net, mixed(1 + group.rank() % 3))
        .unwrap()
}

fn trainer(group: &ProcessGroup, net: Net) -> Trainer<Net> {
    TrainerConfig::new()
        .init(join(group, net), adamw())
        .unwrap()
}

/// The rows of all processes, and those of `rank` if it has any.
fn deal(counts: &[usize], rank: usize, seed: usize) -> (Batch, Option<Batch>) {
    let (x, y) = batch(counts.iter().sum(), seed, &home());
    let (start, len) = (counts[..rank].iter().sum::<usize>(), counts[rank]);
    let own = (len > 0).then(|| {
        (
            x.clone().narrow(0, start, len),
            y.clone().narrow(0, start, len),
        )
    });
    ((x, y), own)
}

/// As `deal`, with uneven numbers.
fn rows(group: &ProcessGroup, seed: usize) -> (Batch, Batch) {
    let (all, own) = deal(&[4, 1, 7][..group.size()], group.rank(), seed);
    (all, own.unwrap())
}

/// Makes a step, and compares it with the bare module's.
#[track_caller]
fn step(group: &ProcessGroup, trainer: &mut Trainer<Net>, bare: &mut Bare<Net>) {
    let (all, own) = rows(group, trainer.steps() as usize);
    let update = trainer.step(RATE, own, Net::mean_loss).unwrap();
    assert_within(
        &[update.loss, update.grad_norm],
        &bare.step(|net| net.loss(all)),
        TOLERANCE,
    );
    assert_same_state(trainer.model(), &bare.net);
    assert_same_bits(group, trainer.model(), &[update.loss, update.grad_norm]);
}

/// Checks that all processes have the very same `module` and `numbers`.
#[track_caller]
fn assert_same_bits(group: &ProcessGroup, module: &impl Module, numbers: &[f64]) {
    let state = state(module);
    let all = state
        .iter()
        .flat_map(|(_, data)| data.iter::<f64>())
        .chain(numbers.iter().copied());
    let own = Vec::from_iter(all.map(|value| value.to_bits() as i64));
    let data = TensorData::new(own.clone(), [own.len()]);
    let all = group.all_gather(Tensor::<1, Int>::from_data(
        data,
        (&flex(), burn::tensor::DType::I64),
    ));
    assert!(
        all.unwrap()
            .into_data()
            .iter::<i64>()
            .eq(own.repeat(group.size()))
    );
}

/// Checks that `result` is the group's error, which blames this `rank` and has all of `words`.
#[track_caller]
fn assert_blames<T: std::fmt::Debug>(
    result: Result<T, Error>,
    blamed: Option<usize>,
    words: &[&str],
) {
    let error = assert_error(result, words);
    assert!(
        matches!(error, Error::Group { rank, .. } if rank == blamed),
        "{error}"
    );
    assert!(blamed.is_none_or(|rank| error.to_string().contains(&format!("rank {rank}"))));
}
