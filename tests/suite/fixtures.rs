//! Files that version 0.1.0 wrote. Every later version must open them, so they never change.
//!
//! They hold a `Stored` with weights 2 and 3 on three replicas, after one step of sharded Adam at
//! a rate of 0.5 on the batch of `step`.

use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::{AdamConfig, OptimizerRecord};
use burn::prelude::*;
use burn_data_parallel::{DataParallel, Exchange, Forward, Loss, NamedTensors, ShardedOptimizer};

use crate::common::*;

#[derive(Module, Debug)]
struct Stored {
    scales: Vec<Scale>,
    norm: BatchNorm,
}

fn stored(weights: [f32; 2], replicas: usize) -> DataParallel<Stored> {
    let scales = weights.map(|w| Scale::new(w, &home())).to_vec();
    let norm = BatchNormConfig::new(1).init(&home());
    wrap(Stored { scales, norm }, replicas)
}

/// The gradients are `6 * sign` and `12 * sign`.
fn step(model: &mut DataParallel<Stored>, optim: &mut ShardedOptimizer, sign: f32) {
    let step = model.par_backward(column(&[0., 2., 10., 12.]), |net, x| {
        let _ = net.norm.forward(x.clone());
        let y = net.scales[0].forward(x.clone()) + net.scales[1].forward(x) * 2.0;
        Loss::mean(y.mean() * sign)
    });
    optim.step(0.5, model, step.unwrap().grads).unwrap();
}

fn path(name: &str) -> String {
    format!("{}/tests/fixtures/0.1.0/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[track_caller]
fn assert_stored(model: &DataParallel<Stored>) {
    let seen = model.par_each(|net, _, _| {
        let tensors = [
            net.scales[0].w.val(),
            net.scales[1].w.val(),
            net.norm.running_mean.value(),
        ];
        values(&Tensor::cat(tensors.to_vec(), 0))
    });
    for replica in seen.unwrap() {
        assert_within(&replica, &[1.5, 2.5, 0.6], TOLERANCE);
    }
}

#[test]
fn a_checkpoint_opens() {
    assert_stored(&stored([0.; 2], 2).load_file(path("model.bpk")));
}

#[test]
fn named_tensors_open() {
    let (mut model, named) = (
        stored([0.; 2], 2),
        NamedTensors::load(path("named.safetensors")).unwrap(),
    );
    assert_eq!(named.len(), 6);
    model.set_parameters(&named).unwrap();
    assert_stored(&model);
}

#[test]
fn a_sharded_optimizers_state_opens() {
    let mut model = stored([0.; 2], 2).load_file(path("model.bpk"));
    let record = OptimizerRecord::load(path("optimizer.bpk")).unwrap();
    let mut optim = ShardedOptimizer::new(AdamConfig::new().init()).load_record(record);
    step(&mut model, &mut optim, -1.0);
    // Opposite gradients nearly cancel in Adam's moment: 0.5 / 19. Without state the step is 0.5.
    assert_values(&model.scales[0].w.val(), &[1.5 + 0.5 / 19.0]);
    assert_values(&model.scales[1].w.val(), &[2.5 + 0.5 / 19.0]);
}
