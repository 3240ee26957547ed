//! What moves between devices, counted.

use burn::nn::Linear;
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn_data_parallel::{
    DataParallel, DataParallelConfig, Loss, Report, ShardedOptimizer, Traffic,
};

use crate::common::*;

const WIDTH: usize = 8;

fn stack(layers: usize, home: &Device) -> Vec<Linear> {
    let layer = |seed| linear(WIDTH, WIDTH, seed, &home.clone().autodiff());
    (0..layers).map(layer).collect()
}

#[allow(clippy::ptr_arg, reason = "the `Vec` is the module")]
fn run(layers: &Vec<Linear>, x: Tensor<2>) -> Tensor<2> {
    layers.iter().fold(x, |x, layer| layer.forward(x).tanh())
}

fn measured(layers: usize, devices: &[Device], bucket: usize) -> DataParallel<Vec<Linear>> {
    let config = DataParallelConfig::new()
        .with_report(true)
        .with_bucket_bytes(bucket);
    config
        .init(stack(layers, &devices[0]), devices.to_vec())
        .unwrap()
}

/// The report of one training step, whose gradients are checked too.
fn one_step(mut model: DataParallel<Vec<Linear>>, sharded: bool) -> Report {
    let devices = model.replica_devices().to_vec();
    let x = |device: &Device| pattern([devices.len() + 1, WIDTH], 0, device);
    let step = model
        .par_backward(x(&devices[0]), |net, x| Loss::mean(run(net, x).mean()))
        .unwrap();
    let bare = stack(model.len(), &flex());
    assert_gradients(&model, &step.grads, &bare, run(&bare, x(&home())).mean());
    let mut adam = AdamConfig::new().init();
    match sharded {
        true => ShardedOptimizer::new(adam)
            .step(0.1, &mut model, step.grads)
            .unwrap(),
        false => model = adam.step(0.1, model, step.grads),
    }
    model.take_report().unwrap()
}

/// Checks the bounds on `devices`, the first of which is the home.
fn check_bounds(devices: &[Device]) {
    let model_bytes = 16 * 4 * (WIDTH * WIDTH + WIDTH) as u64;
    for (bucket, sharded) in [(1 << 20, false), (300, false), (1 << 20, true), (300, true)] {
        let report = one_step(measured(16, devices, bucket), sharded);
        assert_eq!(report.traffic.len(), devices.len());
        // A payload as small as one large bucket takes the short route, through the home.
        let is_bound = |t: &&Traffic| bucket == 300 || t.device != devices[0];
        // A first sharded step also sends the weights that the second will find in place.
        let most = if sharded { 8 } else { 5 };
        for traffic in report.traffic.iter().filter(is_bound) {
            let moved = traffic.weight_bytes + traffic.gradient_bytes;
            assert!(
                (2 * model_bytes..=most * model_bytes).contains(&moved),
                "{report}"
            );
        }
    }

    let transfers = |layers| {
        let report = one_step(measured(layers, devices, 1 << 20), false);
        report.traffic.iter().map(|t| t.transfers).sum::<u64>()
    };
    assert_eq!(transfers(2), transfers(20));

    let serving = measured(2, devices, 1 << 20).valid();
    let weight_bytes = || {
        serving
            .par_run(pattern([16, WIDTH], 0, &flex()), run)
            .unwrap();
        let traffic = serving.take_report().unwrap().traffic;
        traffic.iter().map(|t| t.weight_bytes).sum::<u64>()
    };
    assert!(weight_bytes() > 0);
    assert_eq!(weight_bytes(), 0);
}

#[test]
fn two_devices_keep_the_bounds() {
    check_bounds(&mixed(2));
}

#[cfg(feature = "remote")]
#[test]
fn two_to_sixteen_remote_devices_keep_the_bounds() {
    let server = crate::remote_faults::Server::start(16, None);
    let devices = server.devices();
    for count in [2, 3, 5, 16] {
        check_bounds(&devices[..count]);
    }
}

#[test]
fn replicas_on_the_home_device_move_nothing() {
    let report = one_step(measured(2, &[flex(), flex(), flex()], 1 << 20), true);
    assert!(report.traffic.is_empty());
}

#[test]
#[should_panic(expected = "`0.bias` is off by")]
fn the_suite_sees_a_wrong_gradient_however_small() {
    use burn_data_parallel::Exchange;
    let bare = stack(20, &flex());
    let loss = run(&bare, pattern([3, WIDTH], 0, &home())).mean() * 1e-3;
    let oracle = bare.named_gradients(&gradients(&bare, loss)).unwrap();
    let mut zeroed = oracle.clone();
    zeroed.insert("0.bias", TensorData::zeros::<f32, _>([WIDTH]));
    assert_named_within(&zeroed, &oracle, TOLERANCE);
    assert_named_gradients(&zeroed, &oracle, TOLERANCE);
}
