//! Time and memory at four times as many replicas, micro-batches, samples or names.

use burn::nn::{BatchNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn_data_parallel::{
    DataParallel, DataParallelConfig, Exchange, Loss, NamedTensors, Samples, SyncBatchNorm,
};

use crate::common::{Job, take_turns, timed};
use crate::memory::peak_of;
use crate::{home, wrap};

fn layer() -> Linear {
    LinearConfig::new(4, 4).init(&home())
}

fn sync_norm(replicas: usize) -> Job {
    let norm = SyncBatchNorm::from(BatchNormConfig::new(64).init(&home()));
    let model = DataParallel::new(norm, vec![Device::flex(); replicas]).expect("a wrapper");
    let x = Tensor::<2>::ones([replicas, 64], &home());
    Box::new(move || {
        drop(
            model
                .par_backward(x.clone(), |net, x| {
                    Loss::mean(net.forward(x).square().mean())
                })
                .expect("a step"),
        )
    })
}

fn gathered(pieces: usize) -> Job {
    let model = wrap(&DataParallelConfig::new().with_micro_batch(1), layer());
    let x = Tensor::<2>::ones([pieces, 4], &home());
    Box::new(move || {
        drop(
            model
                .par_backward_gathered(x.clone(), Linear::forward, |_, y| y.mean())
                .expect("a step"),
        )
    })
}

fn terms(pieces: usize) -> Job {
    let model = wrap(&DataParallelConfig::new().with_micro_batch(1), layer());
    let x = Tensor::<2>::ones([pieces, 4], &home());
    let loss = |net: &Linear, x| {
        Loss::mean_over(net.forward(x).mean(), 1) + Loss::mean(net.weight.val().sum())
    };
    Box::new(move || drop(model.par_backward(x.clone(), loss).expect("a step")))
}

fn samples(count: usize) -> Job {
    let model = wrap(&DataParallelConfig::new(), layer().valid());
    let x = Samples(vec![Tensor::<2>::ones([2, 4], &Device::flex()); count]);
    Box::new(move || drop(model.par_run(x.clone(), |_, x| x).expect("an output")))
}

fn wrong_names(count: usize) -> Job {
    let mut layers: Vec<_> = (0..count / 2).map(|_| layer()).collect();
    let named = layers.named_parameters().expect("names");
    let wrong: NamedTensors = named
        .iter()
        .map(|(name, data)| (format!("x{name}"), data.clone()))
        .collect();
    Box::new(move || {
        drop(
            layers
                .set_parameters(&wrong)
                .expect_err("unknown names")
                .to_string(),
        )
    })
}

pub(crate) fn measure() {
    println!(
        "{:44}{:>10}{:>10}{:>10}",
        "Four times the", "ms", "time x", "memory x"
    );
    for (name, count, job) in [
        (
            "replicas of a SyncBatchNorm",
            256,
            sync_norm as fn(usize) -> Job,
        ),
        ("micro-batches of a gathered loss", 2000, gathered),
        ("micro-batches of a loss of two terms", 2000, terms),
        ("samples", 10_000, samples),
        ("names, all wrong", 3000, wrong_names),
    ] {
        let [mut small, mut large] = [count, 4 * count].map(job);
        let memory = peak_of(&mut large) / peak_of(&mut small);
        let times = take_turns(5, vec![("small", timed(small)), ("large", timed(large))]);
        let (time, growth) = (times.median("small"), times.speed("small", "large").median);
        println!(
            "{:44}{time:10.1}{growth:10.1}{memory:10.1}",
            format!("{name} ({count})")
        );
    }
}
