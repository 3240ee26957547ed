//! The `links` workload: 4.2 MB of weights, 4 rows per host, and 600 ms of compute per step.

use std::time::Instant;

use burn::nn::{Linear, LinearConfig};
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::tensor::{Distribution, FloatDType};
use burn_data_parallel::{
    DataParallel, DataParallelConfig, Loss, ProcessGroup, Report, ShardedOptimizer, TrainerConfig,
    autocast,
};

use crate::wait::{LAYERS, wait};

pub(crate) const TRAINER: &str = "Trainer";
pub(crate) const SERIAL: &str = "Trainer, no overlap";
pub(crate) const CLIPPED: &str = "Trainer, clipped";
pub(crate) const WORKERS: &str = "workers, Trainer";
pub(crate) const HALF: &str = "Trainer, bf16";
pub(crate) const PLAIN: &str = "plain optimizer";

pub(crate) const SHARDED: &str = "sharded weights";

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

    fn loss(&self, x: Tensor<2>) -> Loss {
        let mut x = autocast(x);
        for layer in &self.layers {
            x = layer.forward(x).tanh();
            x = (0..LAYERS as usize / self.layers.len()).fold(x, |x, _| wait(x));
        }
        Loss::mean(x.square().mean())
    }
}

/// Makes one step on a batch, and gives its report if those are on.
type Step = Box<dyn FnMut(Tensor<2>) -> Option<Report>>;

fn is_reporting() -> bool {
    std::env::var_os("DP_BENCH_REPORT").is_some()
}

fn plain(model: DataParallel<Stack>) -> Step {
    let (mut model, mut optim) = (Some(model), AdamConfig::new().init());
    Box::new(move |x| {
        let step = model
            .as_ref()?
            .par_backward(x, Stack::loss)
            .expect("a step");
        model = model
            .take()
            .map(|model| optim.step(RATE, model, step.grads));
        model.as_ref()?.take_report()
    })
}

fn sharded(mut model: DataParallel<Stack>) -> Step {
    let mut optim = ShardedOptimizer::new(AdamConfig::new().init());
    Box::new(move |x| {
        let step = model.par_backward(x, Stack::loss).expect("a step");
        optim.step(RATE, &mut model, step.grads).expect("an update");
        model.take_report()
    })
}

fn trainer(config: TrainerConfig, model: DataParallel<Stack>) -> Step {
    let mut trainer = config
        .init(model, AdamConfig::new().init())
        .expect("a trainer");
    Box::new(move |x| {
        assert!(
            trainer
                .step(RATE, x, Stack::loss)
                .expect("an update")
                .applied
        );
        // `model` waits for weights that could arrive during the next step.
        is_reporting().then(|| trainer.model().take_report())?
    })
}

fn sharded_weights(group: &ProcessGroup, net: Stack) -> Step {
    let trainer =
        TrainerConfig::new().init_sharded(net, group, &Device::flex(), AdamConfig::new().init());
    let mut trainer = trainer.expect("a trainer");
    Box::new(move |x| {
        assert!(
            trainer
                .step(RATE, x, Stack::loss)
                .expect("an update")
                .applied
        );
        None
    })
}

/// Times the contenders in `group`, or on workers if there are several `devices`. The main process prints a line
/// for each: its name, the number of hosts and its median step time. With `DP_BENCH_REPORT` set, that step's
/// report goes to standard error. `DP_BENCH_ONLY` names the contenders to run, with `|` between them.
pub(crate) fn measure(group: &ProcessGroup, devices: &[Device]) {
    let stack = || Stack::new(LAYERS, 256);
    // The first layer trains, so that the backward pass is as long as ever.
    let mut frozen = stack();
    (frozen.layers[1..].iter_mut()).for_each(|layer| *layer = layer.clone().freeze());
    let mut one_tensor = Stack::new(1, 1024);
    one_tensor.layers[0].bias = None;

    let only = std::env::var("DP_BENCH_ONLY").ok();
    let contenders: [(_, _, fn(_) -> Step); _] = [
        (TRAINER, stack(), |model| {
            trainer(TrainerConfig::new(), model)
        }),
        (SERIAL, stack(), |model| {
            trainer(TrainerConfig::new(), model)
        }),
        (CLIPPED, stack(), |model| {
            trainer(TrainerConfig::new().with_clip_norm(1e-9), model)
        }),
        (HALF, stack(), |model| {
            trainer(
                TrainerConfig::new().with_compute_dtype(FloatDType::BF16),
                model,
            )
        }),
        ("ShardedOptimizer", stack(), sharded),
        (SHARDED, stack(), |_| unreachable!("it has no wrapper")),
        (PLAIN, stack(), plain),
        ("plain, one tensor", one_tensor, plain),
        ("plain, 15 of 16 frozen", frozen, plain),
        (WORKERS, stack(), |model| {
            trainer(TrainerConfig::new(), model)
        }),
        ("workers, recovery", stack(), |model| {
            trainer(TrainerConfig::new().with_recovery(true), model)
        }),
        ("workers, plain", stack(), plain),
    ];
    for (name, net, start) in contenders.into_iter().filter(|(name, ..)| {
        name.starts_with("workers") == (devices.len() > 1)
            && only
                .as_ref()
                .is_none_or(|only| only.split('|').any(|one| one == *name))
    }) {
        let shape = [4 * devices.len(), net.layers[0].weight.dims()[0]];
        let x = Tensor::random(shape, Distribution::Default, &Device::flex().autodiff());
        let config = DataParallelConfig::new()
            .with_group(group)
            .with_report(is_reporting())
            .with_overlap(name != SERIAL);
        let mut step = match name {
            SHARDED => sharded_weights(group, net),
            _ => start(config.init(net, devices.to_vec()).expect("a wrapper")),
        };
        (0..WARM_UP).for_each(|_| drop(step(x.clone())));
        let mut steps = [(); STEPS].map(|()| {
            let start = Instant::now();
            let report = step(x.clone());
            (start.elapsed(), report)
        });
        steps.sort_by_key(|(time, _)| *time);
        let (time, report) = &steps[STEPS / 2];
        if !group.is_main() {
            continue;
        }
        println!(
            "{name}\t{}\t{}",
            group.size() * devices.len(),
            time.as_millis()
        );
        if let Some(report) = report {
            eprintln!("{name}: {report}\n");
        }
    }
}
