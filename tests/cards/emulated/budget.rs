//! What a steady step costs each card, by the emulator's counters. The model is an MLP of nine layers, with AdamW.

use burn::module::Param;
use burn::nn::Linear;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::tensor::{DType, FloatDType};
use burn_data_parallel::{DataParallelConfig, Loss, ProcessGroup, TrainerConfig, autocast};

use super::{COUNTING, Counters, cost_of};
use crate::cards;
use crate::common::process::alone;
use crate::common::*;

const WIDTH: usize = 128;
const WEIGHTS: usize = 9 * (WIDTH + 1) * WIDTH;

fn mlp(dtype: DType, device: &Device) -> Vec<Linear> {
    let param = |values: Tensor<_>| Param::from_tensor((values * 0.1).cast(dtype).detach());
    let layer = |seed| Linear {
        weight: param(pattern([WIDTH, WIDTH], seed, device)),
        bias: Some(Param::from_tensor(
            pattern([WIDTH], seed, device).cast(dtype).detach(),
        )),
    };
    (0..9).map(layer).collect()
}

fn loss(net: &[Linear], x: Tensor<2>) -> Loss {
    let y = net
        .iter()
        .fold(autocast(x), |x, layer| layer.forward(x).tanh());
    Loss::mean(y.cast(DType::F32).square().mean())
}

/// Checks a step with weights in `dtype`, in which NCCL is to move `share` of the bytes that it moves for DDP in f32.
fn check(group: &ProcessGroup, dtype: DType, config: TrainerConfig, share: f64) {
    let devices = if group.size() == 1 {
        cards()
    } else {
        group.devices()
    };
    let home = devices[0].clone().autodiff();
    let x = pattern([2 * devices.len(), WIDTH], group.rank(), &home).cast(dtype);
    // A model this small would otherwise have one bucket, and no overlap.
    let wrapper = DataParallelConfig::new().with_bucket_bytes(WIDTH * WIDTH * dtype.size());
    let model = wrapper
        .with_group(group)
        .init(mlp(dtype, &home), devices)
        .unwrap();
    let mut trainer = config.init(model, AdamWConfig::new().init()).unwrap();
    let mut step = || {
        let update = trainer.step(1e-3, x.clone(), |net, x| loss(net, x));
        assert!(update.unwrap().applied);
    };
    // A kernel that is new is tuned first, so the cheapest of some steps is the steady one.
    let steps = Vec::from_iter((0..6).map(|_| cost_of(&mut step)));
    let size = cards().len();
    let ddp = (2 * 4 * WEIGHTS * (size - 1) / size) as f64;
    for card in 0..steps[0].len() {
        let least = |cost: fn(&Counters) -> u64| {
            steps[2..]
                .iter()
                .map(|step| cost(&step[card]))
                .min()
                .unwrap()
        };
        let launches = least(|of| of["launches"]);
        // The thread that drives NCCL waits once for each job.
        let waits = least(|of| of["syncs"] - of["nccl_jobs"]);
        let bytes = least(|of| of["to_host_bytes"] + of["to_card_bytes"]);
        let moved = least(|of| of["nccl_bytes"]) as f64 / ddp;
        println!(
            "cost of a step in {dtype:?} on card {card} of rank {} of {}: {launches} launches, {waits} waits, \
             {bytes} bytes through the host, {} jobs, and {moved:.3} of DDP's bytes",
            group.rank(),
            group.size(),
            least(|of| of["nccl_jobs"]),
        );
        assert!((moved / share - 1.0).abs() < 0.01);
        // A weight in a half type is not cut, since burn would load the parts of its state in another type.
        let even = [
            least(|of| of["reduce_scatters"]),
            least(|of| of["all_gathers"]),
        ];
        assert!(even == [9, 9] || dtype != DType::F32);
        // In one process, the batch's shards pass through the host.
        assert!(bytes < 5000 || group.size() == 1);
        // A compute type takes one more wait, for the casts of the new weights.
        assert!(launches <= 200 && waits <= 4 + u64::from(share == 0.75));
    }
}

/// Checks that a step on sharded weights moves them from card to card alone.
#[cfg(feature = "mpi")]
fn check_sharded(group: &ProcessGroup, config: TrainerConfig) {
    let home = group.devices()[0].clone().autodiff();
    let (net, x) = (
        mlp(DType::F32, &home),
        pattern([2, WIDTH], group.rank(), &home),
    );
    let mut trainer = config
        .init_sharded(net, group, &home, AdamWConfig::new().init())
        .unwrap();
    let mut step = || {
        assert!(
            trainer
                .step(1e-3, x.clone(), |net, x| loss(net, x))
                .unwrap()
                .applied
        )
    };
    let steps = Vec::from_iter((0..4).map(|_| cost_of(&mut step).remove(0)));
    let least = |cost: fn(&Counters) -> u64| steps[2..].iter().map(cost).min().unwrap();
    let bytes = least(|of| of["to_host_bytes"] + of["to_card_bytes"]);
    println!(
        "cost of a sharded step on rank {} of {}: {} launches, {} waits, {bytes} bytes through the host, {} jobs",
        group.rank(),
        group.size(),
        least(|of| of["launches"]),
        least(|of| of["syncs"] - of["nccl_jobs"]),
        least(|of| of["nccl_jobs"]),
    );
    assert!(bytes < 5000);
    // The first layer's input needs no gradient, so its weight is gathered only once.
    assert_eq!(
        [
            least(|of| of["all_gathers"]),
            least(|of| of["reduce_scatters"])
        ],
        [17, 9]
    );
}

fn check_each_type(group: &ProcessGroup) {
    check(group, DType::F32, TrainerConfig::new(), 1.0);
    check(group, DType::BF16, TrainerConfig::new(), 0.5);
    // Every process has the whole model, whose weights are f32, so only the gradients are halved.
    let mixed = TrainerConfig::new().with_compute_dtype(FloatDType::BF16);
    check(group, DType::F32, mixed, 0.75);
}

#[test]
fn in_one_process() {
    alone(&[COUNTING], || check_each_type(&ProcessGroup::alone()));
}

#[cfg(feature = "mpi")]
#[test]
fn in_a_group() {
    launch::passes(cards().len(), &[COUNTING], check_each_type);
}

#[cfg(feature = "mpi")]
#[test]
fn with_sharded_weights() {
    launch::passes(cards().len(), &[COUNTING], |group| {
        check_sharded(group, TrainerConfig::new());
        check_sharded(
            group,
            TrainerConfig::new().with_compute_dtype(FloatDType::BF16),
        );
    });
}
