//! The `links` workload: 4.2 MB of weights, 4 rows per host, and 600 ms of compute per step.

use std::time::Instant;

use burn::nn::{Linear, LinearConfig};
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_data_parallel::{DataParallel, DataParallelConfig, Loss, ShardedOptimizer};

use crate::wait::{LAYERS, wait};

const WARM_UP: usize = 3;
const STEPS: usize = 7;
const RATE: f64 = 1e-3;

#[derive(Module, Debug)]
struct Stack {
    layers: Vec<Linear>,
}

impl Stack {
    fn new(layers: u32, width: usize) -> Self {
        let layer = |_| LinearConfig::new(width, width).init(&Device::flex().autodiff());
        Self {
            layers: (0..layers).map(layer).collect(),
        }
    }

    fn loss(&self, mut x: Tensor<2>) -> Loss {
        for layer in &self.layers {
            x = layer.forward(x).tanh();
            x = (0..LAYERS as usize / self.layers.len()).fold(x, |x, _| wait(x));
        }
        Loss::mean(x.square().mean())
    }
}

type Step = Box<dyn FnMut(DataParallel<Stack>, Tensor<2>) -> DataParallel<Stack>>;

fn plain() -> Step {
    let mut optim = AdamConfig::new().init();
    Box::new(move |model, x| {
        let step = model.par_backward(x, Stack::loss).expect("a step");
        optim.step(RATE, model, step.grads)
    })
}

fn sharded() -> Step {
    let mut optim = ShardedOptimizer::new(AdamConfig::new().init());
    Box::new(move |mut model, x| {
        let step = model.par_backward(x, Stack::loss).expect("a step");
        optim.step(RATE, &mut model, step.grads).expect("an update");
        model
    })
}

/// Prints a line per contender: its name, the number of hosts and its median step time.
/// With `DP_BENCH_REPORT` set, each one's report goes to standard error.
pub(crate) fn measure(devices: &[Device]) {
    let stack = || Stack::new(LAYERS, 256);
    // The first layer trains, so that the backward pass is as long as ever.
    let mut frozen = stack();
    (frozen.layers[1..].iter_mut()).for_each(|layer| *layer = layer.clone().freeze());
    let mut one_tensor = Stack::new(1, 1024);
    one_tensor.layers[0].bias = None;

    let report = std::env::var_os("DP_BENCH_REPORT").is_some();
    for (name, net, mut step) in [
        ("plain optimizer", stack(), plain()),
        ("plain, one tensor", one_tensor, plain()),
        ("plain, 15 of 16 frozen", frozen, plain()),
        ("ShardedOptimizer", stack(), sharded()),
    ] {
        let shape = [4 * devices.len(), net.layers[0].weight.dims()[0]];
        let x = Tensor::random(shape, Distribution::Default, &Device::flex().autodiff());
        let config = DataParallelConfig::new().with_report(report);
        let mut model = config.init(net, devices.to_vec()).expect("a wrapper");
        for _ in 0..WARM_UP {
            model = step(model, x.clone());
        }
        model.take_report();
        let mut times = Vec::new();
        for _ in 0..STEPS {
            let start = Instant::now();
            model = step(model, x.clone());
            times.push(start.elapsed());
        }
        times.sort();
        println!(
            "{name}\t{}\t{}",
            devices.len(),
            times[STEPS / 2].as_millis()
        );
        if let Some(report) = model.take_report() {
            eprintln!("{name}: {report}\n");
        }
    }
}
