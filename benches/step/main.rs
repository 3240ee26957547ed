//! criterion benchmarks of a training step, of inference and of each primitive.
//!
//! `cargo bench --bench step`, or `cargo bench --bench step -- step/cnn` for a part.

#[path = "../common/mod.rs"]
mod common;
mod primitives;

use std::time::Duration;

use burn::prelude::*;
use criterion::{Criterion, SamplingMode};

use common::{Cnn, Job, Mlp, Transformer, Workload};
use common::{bare_step, on_threads, sharded_step, wrapped_step};

fn counts() -> Vec<usize> {
    let mut counts = vec![1, 2, common::replicas().max(2)];
    counts.dedup();
    counts
}

fn measure(c: &mut Criterion, group: &str, jobs: Vec<(String, Job)>) {
    let mut group = c.benchmark_group(group);
    group.sampling_mode(SamplingMode::Flat);
    for (name, mut job) in jobs {
        group.bench_function(name, |b| b.iter(&mut job));
    }
}

fn workload<W: Workload>(c: &mut Criterion) {
    let (plain, device) = (Device::flex(), Device::flex().autodiff());
    let wrap = |on: &Device, count| {
        common::config()
            .init(W::new(on), vec![plain.clone(); count])
            .expect("a wrapper")
    };
    let (data, x) = (W::data(W::ROWS, &device), W::data(W::ROWS, &plain).0);

    let bare = on_threads(1, bare_step(W::new(&device), data.clone()));
    let mut steps = vec![("bare, one core".to_owned(), bare)];
    let (net, input) = (W::new(&plain), x.clone());
    let bare = on_threads(1, Box::new(move || drop(net.logits(input.clone()))));
    let mut inferences = vec![("bare, one core".to_owned(), bare)];
    for count in counts() {
        let name = format!("{count} replicas");
        steps.push((
            name.clone(),
            wrapped_step(wrap(&device, count), data.clone()),
        ));
        steps.push((
            format!("{name}, sharded"),
            sharded_step(wrap(&device, count), data.clone()),
        ));
        let (model, x) = (wrap(&plain, count), x.clone());
        let infer = move || drop(model.par_run(x.clone(), W::logits).expect("logits"));
        inferences.push((name, Box::new(infer)));
    }
    measure(c, &format!("step/{}", W::NAME), steps);
    measure(c, &format!("inference/{}", W::NAME), inferences);
}

fn main() {
    let mut c = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    workload::<Mlp>(&mut c);
    workload::<Cnn>(&mut c);
    workload::<Transformer>(&mut c);
    primitives::all(&mut c);
    c.final_summary();
}
