//! The training run, and the same run on one device.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use burn::module::Param;
use burn::nn::Linear;
use burn::optim::{AdamConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn_data_parallel::{DataParallelConfig, Exchange, Loss, TrainerConfig, parse_devices};

const WIDTH: usize = 24;
pub(crate) const RATE: f64 = 1e-3;
const TIMEOUT: Duration = Duration::from_secs(2);

/// One update moves a weight by up to `RATE`, so one that is lost, doubled or made without the
/// optimizer's state shows far above this.
const TOLERANCE: f64 = RATE / 50.0;

pub(crate) type Net = Vec<Linear>;

fn pattern(shape: [usize; 2], seed: u64) -> Tensor<2> {
    let value =
        |at: usize| ((at * at) as f64 * 0.37 + (at as f64 + 1.0) * seed as f64 * 1.3).sin() as f32;
    let values = (0..shape[0] * shape[1]).map(value).collect();
    Tensor::from_data(TensorData::new(values, shape), &Device::flex().autodiff())
}

pub(crate) fn net() -> Net {
    let weight = |seed| Param::from_tensor(pattern([WIDTH; 2], seed) * 0.2);
    (0..6)
        .map(|seed| Linear {
            weight: weight(seed),
            bias: None,
        })
        .collect()
}

pub(crate) fn batch(step: u64) -> (Tensor<2>, Tensor<2>) {
    (
        pattern([23, WIDTH], 2 * step),
        pattern([23, WIDTH], 2 * step + 1),
    )
}

/// The layers are side by side, which keeps the run from being chaotic.
#[allow(clippy::ptr_arg, reason = "it is the module")]
pub(crate) fn loss(net: &Net, (x, y): (Tensor<2>, Tensor<2>)) -> Tensor<1> {
    let errors = net
        .iter()
        .map(|layer| (layer.forward(x.clone()).tanh() - y.clone()).square());
    Tensor::cat(errors.collect(), 1).mean()
}

fn weights(net: &Net) -> Vec<f64> {
    let named = net.named_parameters().unwrap();
    (&named)
        .into_iter()
        .flat_map(|(_, data)| data.iter::<f64>())
        .collect()
}

/// Weights from every part of the model.
fn sample(net: &Net) -> Vec<f64> {
    weights(net).into_iter().step_by(97).collect()
}

fn gap(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    let gap = a
        .iter()
        .zip(b)
        .map(|(a, b)| (a - b).abs())
        .max_by(f64::total_cmp)
        .unwrap();
    assert!(gap < TOLERANCE, "a weight is off by {gap}");
    gap
}

/// Trains from the checkpoint, if there is one, until standard input closes.
pub(crate) fn train(devices: &str, bucket: usize, checkpoint: &Path) {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    std::thread::spawn(|| IS_OVER.store(std::io::stdin().lines().count() == 0, Relaxed));
    let config = DataParallelConfig::new()
        .with_timeout(TIMEOUT)
        .with_bucket_bytes(bucket);
    let model = config.init(net(), parse_devices(devices).unwrap()).unwrap();
    let config = TrainerConfig::new().with_recovery(true);
    let mut trainer = config.init(model, AdamConfig::new().init()).unwrap();
    if checkpoint.exists() {
        trainer.load(checkpoint).unwrap();
    }
    loop {
        let is_last = IS_OVER.load(Relaxed);
        let update = trainer.step(RATE, batch(trainer.steps()), |net, batch| {
            Loss::mean(loss(net, batch))
        });
        let lost = Vec::from_iter(update.unwrap().lost.iter().map(port_of));
        let (step, model) = (trainer.steps(), trainer.model());
        let report = (step, model.replica_devices().len(), lost, sample(model));
        println!("{}", serde_json::to_string(&report).unwrap());
        if is_last || step.is_multiple_of(10) {
            trainer.save(checkpoint).unwrap();
        }
        if is_last {
            return;
        }
    }
}

fn port_of(device: &Device) -> String {
    let printed = format!("{device:?}");
    printed
        .split(['(', ')'])
        .find(|part| part.parse::<u16>().is_ok())
        .unwrap()
        .to_owned()
}

pub(crate) struct Update {
    pub(crate) step: u64,
    pub(crate) replicas: usize,
    pub(crate) lost: Vec<String>,
    pub(crate) finished: Instant,
    sample: Vec<f64>,
}

impl Update {
    /// `None` for a line that a kill has cut off.
    pub(crate) fn parse(line: &str) -> Option<Self> {
        let (step, replicas, ports, sample): (_, _, Vec<String>, _) =
            serde_json::from_str(line).ok()?;
        let lost = ports
            .iter()
            .map(|port| format!("ws://127.0.0.1:{port}"))
            .collect();
        Some(Self {
            step,
            replicas,
            lost,
            finished: Instant::now(),
            sample,
        })
    }
}

/// The run without faults.
pub(crate) struct Oracle {
    net: Net,
    adam: ModuleOptimizer,
    /// After each update so far.
    samples: Vec<Vec<f64>>,
}

impl Oracle {
    pub(crate) fn new() -> Self {
        Self {
            net: net(),
            adam: AdamConfig::new().init(),
            samples: Vec::new(),
        }
    }

    pub(crate) fn steps(&self) -> u64 {
        self.samples.len() as u64
    }

    fn advance_to(&mut self, steps: u64) {
        for step in self.steps()..steps {
            let grads =
                GradientsParams::from_grads(loss(&self.net, batch(step)).backward(), &self.net);
            self.net = self.adam.step(RATE, self.net.clone(), grads);
            self.samples.push(sample(&self.net));
        }
    }

    pub(crate) fn gap_after(mut self, steps: u64, net: &Net) -> f64 {
        self.advance_to(steps);
        gap(&weights(net), &weights(&self.net))
    }

    pub(crate) fn check(&mut self, update: &Update) {
        self.advance_to(update.step);
        gap(&update.sample, &self.samples[update.step as usize - 1]);
    }

    pub(crate) fn gap_to(&self, checkpoint: &Path) -> f64 {
        gap(&weights(&net().load_file(checkpoint)), &weights(&self.net))
    }
}
