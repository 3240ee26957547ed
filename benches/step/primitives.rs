//! Each stage of a call by itself, on two back ends so that bytes really move.

use burn::prelude::*;
use burn_data_parallel::{
    DataParallelConfig, Loss, Workers, gather, parallel_apply, replicate, scatter,
};
use criterion::{BatchSize, BenchmarkId, Criterion};

use crate::common::{Mlp, Workload};

#[allow(deprecated, reason = "it is the one other device that needs no driver")]
fn devices(count: usize) -> Vec<Device> {
    let both = [Device::flex(), Device::ndarray()];
    both.into_iter().cycle().take(count).collect()
}

pub(crate) fn all(c: &mut Criterion) {
    for replicas in [2, 8] {
        for size in [32, 1024] {
            stages(c, &devices(replicas), size);
        }
    }
}

/// `size` is both the rows of the batch and the width of the model.
fn stages(c: &mut Criterion, devices: &[Device], size: usize) {
    let home = Device::flex();
    let (x, net) = (Mlp::data(size, &home).0, Mlp::with_hidden(&[size], &home));
    let id =
        |stage, unit| BenchmarkId::new(stage, format!("{size} {unit}, {} replicas", devices.len()));
    let shards = || scatter(x.clone(), devices).expect("shards");
    let replicas = || replicate(&net, devices).expect("replicas");

    c.bench_with_input(id("scatter", "rows"), &(), |b, ()| b.iter(shards));
    c.bench_with_input(id("replicate", "wide"), &(), |b, ()| b.iter(replicas));
    c.bench_with_input(id("gather", "rows"), &(), |b, ()| {
        b.iter_batched(shards, |s| gather(s, &home), BatchSize::PerIteration);
    });
    let workers = Workers::new(devices.to_vec()).expect("workers");
    c.bench_with_input(id("parallel_apply", "rows"), &(), |b, ()| {
        let apply = |(replicas, shards)| parallel_apply(&workers, replicas, shards, Mlp::logits);
        b.iter_batched(|| (replicas(), shards()), apply, BatchSize::PerIteration);
    });

    // Reducing has no function of its own, so its time comes from the report.
    let config = DataParallelConfig::new().with_report(true);
    let model = config
        .init(net.clone().train(), devices.to_vec())
        .expect("a wrapper");
    let data = Mlp::data(devices.len(), &home);
    c.bench_with_input(id("reduce", "wide"), &(), |b, ()| {
        b.iter_custom(|calls| {
            for _ in 0..calls {
                let step = model.par_backward(data.clone(), |net, d| Loss::mean(net.loss(d)));
                step.expect("a step");
            }
            model.take_report().expect("a report").reduce
        });
    });
}
