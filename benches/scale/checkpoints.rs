//! What saving and loading cost, in time and in heap.

use std::path::Path;
use std::time::Instant;

use burn::module::Param;
use burn::optim::{AdamWConfig, AdanConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn_data_parallel::{DataParallelConfig, Loss, Trainer, TrainerConfig, autocast};

use crate::common::{Mlp, Workload};
use crate::memory::HEAP;
use crate::{home, wrap};

type Tensors = Vec<Param<Tensor<1>>>;

fn tensors(count: usize) -> Tensors {
    (0..count)
        .map(|_| Param::from_data([1.0; 16], &home()))
        .collect()
}

fn total(net: &Tensors) -> Tensor<1> {
    Tensor::cat(net.iter().map(Param::val).collect(), 0)
        .square()
        .mean()
}

fn stepped(net: Tensors, optimizer: ModuleOptimizer) -> Trainer<Tensors> {
    let mut trainer = TrainerConfig::new()
        .init(wrap(&DataParallelConfig::new(), net), optimizer)
        .expect("a trainer");
    trainer
        .step(0.1, Tensor::<1>::ones([1], &home()), |net, _| {
            Loss::mean(total(net))
        })
        .expect("a step");
    trainer
}

/// The heap's peak during `work`, and its size afterwards.
pub(crate) fn heap(work: impl FnOnce()) -> [f64; 2] {
    HEAP.reset_peak_usage();
    work();
    [HEAP.peak_usage(), HEAP.current_usage()].map(|bytes| bytes as f64)
}

pub(crate) fn measure() {
    let folder = tempfile::tempdir().expect("a folder");
    let path = &folder.path().join("run.bpk");
    // In this order, since burn frees the graphs of many small tensors only later.
    bytes(path);
    given_state();
    times(path);
}

fn bytes(path: &Path) {
    let (before, net) = (HEAP.current_usage() as f64, || {
        Mlp::with_hidden(&[784; 24], &home())
    });
    let parameters = net().num_params() as f64;
    let start = || {
        let config = TrainerConfig::new().with_compute_dtype(FloatDType::BF16);
        config
            .init(
                wrap(&DataParallelConfig::new(), net()),
                AdamWConfig::new().init(),
            )
            .expect("a trainer")
    };
    let step = |trainer: &mut Trainer<Mlp>| {
        let loss = |net: &Mlp, (x, y)| Loss::mean(net.loss((autocast(x), y)));
        trainer
            .step(1e-3, Mlp::data(4, &home()), loss)
            .expect("a step");
    };
    let show = |name: &str, bytes: [f64; 2]| {
        let [peak, after] = bytes.map(|bytes| (bytes - before) / parameters);
        println!("{name:40}{peak:8.1}{after:8.1}");
    };
    println!(
        "{:40}{:>8}{:>8}",
        "bytes per parameter, bf16 and AdamW", "peak", "after"
    );
    let mut trainer = start();
    step(&mut trainer);
    show("a step", heap(|| step(&mut trainer)));
    show("saving", heap(|| trainer.save(path).expect("a save")));
    show(
        "loading over a run that has stepped",
        heap(|| trainer.load(path).expect("a load")),
    );
    drop(trainer);
    let mut trainer = start();
    show(
        "loading into a new trainer",
        heap(|| trainer.load(path).expect("a load")),
    );
    show("the step after that", heap(|| step(&mut trainer)));
}

fn given_state() {
    let (net, mut optimizer, before) = (
        tensors(4000),
        AdamWConfig::new().init(),
        HEAP.current_usage() as f64,
    );
    let grads = GradientsParams::from_grads(total(&net).backward(), &net);
    let net = optimizer.step(0.1, net, grads);
    let [peak, _] = heap(|| drop(stepped(net, optimizer)));
    println!(
        "a trainer from an optimizer with state for 4,000 tensors peaks at {:.0} MB",
        (peak - before) / 1e6
    );
}

fn times(path: &Path) {
    let least = |work: &mut dyn FnMut()| {
        let time = |_| {
            let start = Instant::now();
            work();
            start.elapsed().as_secs_f64()
        };
        (0..3).map(time).fold(f64::INFINITY, f64::min)
    };
    println!(
        "{:>20}{:>10}{:>10}",
        "tensors, with Adan", "save s", "load s"
    );
    for count in [2_500, 20_000, 50_000] {
        let mut trainer = stepped(tensors(count), AdanConfig::new().init());
        let save = least(&mut || trainer.save(path).expect("a save"));
        let load = least(&mut || trainer.load(path).expect("a load"));
        println!("{count:20}{save:10.2}{load:10.2}");
    }
}
