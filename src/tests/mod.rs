//! The whole engine on the fake driver, where any number of cards or workers, and their faults, take
//! milliseconds. The oracle is the bare module.

mod cuda;
mod fake;
mod faults;
mod group;
mod layout;
mod overlap;
mod pause;
mod recovery;
mod rounding;
mod serving;
mod traffic;
mod trainer;

use std::sync::Arc;

use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig, Linear};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;

use crate::compat::Kind;
use crate::tests::fake::{Call, Fake, number};
use crate::{
    DataParallel, DataParallelConfig, Error, Exchange, Loss, NamedTensors, ShardedOptimizer,
    Shared, SyncBatchNorm,
};

const WIDTH: usize = 4;

fn pattern<const D: usize>(shape: [usize; D], seed: usize) -> Tensor<D> {
    let value = |at: usize| ((at * at + 3 * at + 7 * seed) as f64 * 0.61 + 0.3).sin() as f32;
    let values = (0..shape.iter().product()).map(value).collect();
    Tensor::from_data(TensorData::new(values, shape), &Device::flex().autodiff())
}

fn linear(inputs: usize, outputs: usize, seed: usize) -> Linear {
    Linear {
        weight: Param::from_tensor(pattern([inputs, outputs], seed)),
        bias: None,
    }
}

/// Has every kind of tensor that travels: trainable, frozen, and running statistics.
#[derive(Module, Debug)]
struct Net {
    layers: Vec<Linear>,
    norm: SyncBatchNorm,
    frozen: Linear,
}

impl Net {
    fn new() -> Self {
        let norm: BatchNorm = BatchNormConfig::new(WIDTH).init(&Device::flex().autodiff());
        Self {
            layers: (0..3).map(|seed| linear(WIDTH, WIDTH, seed)).collect(),
            norm: norm.into(),
            frozen: linear(WIDTH, WIDTH, 9).freeze(),
        }
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let x = self
            .layers
            .iter()
            .fold(x, |x, layer| layer.forward(x).tanh());
        self.frozen.forward(self.norm.forward(x)).sin()
    }
}

/// One device of `kind` per replica. Servers come with a home on the CPU.
fn devices(kind: Kind, count: usize) -> Vec<(usize, Kind)> {
    let kind_of = |id| {
        if id == 1 && kind == Kind::Remote {
            Kind::Cpu
        } else {
            kind
        }
    };
    (1..=count).map(|id| (id, kind_of(id))).collect()
}

/// Buckets that hold one layer of `Net` each, so that it takes a ring and several rounds.
fn ring() -> DataParallelConfig {
    DataParallelConfig::new().with_bucket_bytes(4 * WIDTH * WIDTH)
}

fn wrap<M: Module>(
    config: &DataParallelConfig,
    module: M,
    replicas: Vec<(usize, Kind)>,
) -> (DataParallel<M>, Arc<Fake>) {
    let (devices, fake) = (vec![Device::flex(); replicas.len()], Fake::new(replicas));
    (
        config.init_with(module, devices, fake.drivers()).unwrap(),
        fake,
    )
}

fn take_calls(fake: &Fake) -> Vec<Call> {
    std::mem::take(&mut fake.world.lock().calls)
}

fn state(module: &impl Module) -> NamedTensors {
    let mut state = module.named_parameters().unwrap();
    state.extend(module.named_buffers().unwrap());
    state
}

#[track_caller]
fn assert_close(actual: &NamedTensors, oracle: &NamedTensors) {
    assert!(actual.names().eq(oracle.names()) && !oracle.is_empty());
    for (name, data) in actual {
        let pairs = || data.iter::<f64>().zip(oracle[name].iter::<f64>());
        let gap: f64 = pairs().map(|(a, b)| (a - b).powi(2)).sum();
        let size: f64 = pairs().map(|(_, b)| b * b).sum();
        assert!(
            gap.sqrt() <= 1e-4 * size.sqrt(),
            "`{name}` is off by {}",
            gap.sqrt()
        );
    }
}

/// The ways to get gradients.
#[derive(Clone, Copy, Debug)]
enum Path {
    Separate,
    Joined,
    Gathered,
}

const PATHS: [Path; 3] = [Path::Separate, Path::Joined, Path::Gathered];

fn batch(model: &DataParallel<Net>) -> Tensor<2> {
    pattern([2 * model.replica_devices().len() + 1, WIDTH], 5)
}

fn teacher() -> Linear {
    linear(WIDTH, WIDTH, 11).valid()
}

/// The gradients of one batch, with a shared input and an output.
fn gradients(model: &DataParallel<Net>, fake: &Fake, path: Path) -> Result<GradientsParams, Error> {
    let input = (batch(model), Shared(teacher()));
    let forward = |net: &Net, (x, teacher): (Tensor<2>, Shared<Linear>)| {
        fake.compute();
        net.forward(x.clone()) - teacher.forward(x)
    };
    let loss = |errors: Tensor<2>| errors.square().mean();
    Ok(match path {
        Path::Separate => {
            let both = |errors: Tensor<2>| Loss::mean(loss(errors.clone())).with_output(errors);
            model
                .par_backward(input, |net, input| both(forward(net, input)))?
                .grads
        }
        Path::Joined => {
            GradientsParams::from_grads(loss(model.par_run(input, forward)?).backward(), model)
        }
        Path::Gathered => {
            model
                .par_backward_gathered(input, forward, |_, errors| loss(errors))?
                .grads
        }
    })
}

fn bare_gradients(bare: &Net, x: Tensor<2>) -> GradientsParams {
    let errors = bare.forward(x.clone()) - teacher().forward(x);
    GradientsParams::from_grads(errors.square().mean().backward(), bare)
}

/// Trains on every path with a sharded optimizer, and compares each step with the bare module's.
fn check_training(config: &DataParallelConfig, replicas: Vec<(usize, Kind)>) -> Arc<Fake> {
    let (mut model, fake) = wrap(config, Net::new(), replicas);
    let (mut bare, mut plain) = (Net::new(), AdamConfig::new().init());
    let mut sharded = ShardedOptimizer::new(plain.clone());
    for path in PATHS {
        let grads = gradients(&model, &fake, path).unwrap();
        let oracle = bare_gradients(&bare, batch(&model));
        assert_close(
            &model.named_gradients(&grads).unwrap(),
            &bare.named_gradients(&oracle).unwrap(),
        );
        sharded.step(0.01, &mut model, grads).unwrap();
        bare = plain.step(0.01, bare, oracle);
        // Loaded state starts on the default device, and has to find its owners.
        sharded = sharded.clone().load_record(sharded.to_record().unwrap());
    }
    assert_close(&state(&model), &state(&bare));
    fake.assert_sound();
    fake
}

#[test]
fn every_path_is_exact_on_every_kind_of_device() {
    for kind in [Kind::Remote, Kind::Wgpu, Kind::OtherGpu, Kind::TorchGpu] {
        for count in [2, 3, 8] {
            check_training(&ring(), devices(kind, count));
        }
        check_training(&DataParallelConfig::new(), devices(kind, 4));
    }
    let kinds = [
        Kind::Cuda,
        Kind::Cuda,
        Kind::Remote,
        Kind::Remote,
        Kind::Cpu,
        Kind::Wgpu,
    ];
    check_training(&ring(), (1..).zip(kinds).collect());
    check_training(&ring(), (1..=4).map(|id| (id, Kind::Remote)).collect());
}

#[test]
fn a_tensor_that_is_cut_across_chunks_is_exact() {
    for kind in [Kind::Remote, Kind::Cuda] {
        let bare = (linear(WIDTH, 9000, 0), linear(9000, 3, 1));
        let config = DataParallelConfig::new().with_bucket_bytes(32 << 10);
        let (model, fake) = wrap(&config, bare.clone(), devices(kind, 4));
        let loss =
            |net: &(Linear, Linear), x| net.1.forward(net.0.forward(x).tanh()).square().mean();
        let x = pattern([5, WIDTH], 0);
        let step = model
            .par_backward(x.clone(), |net, x| Loss::mean(loss(net, x)))
            .unwrap();
        let oracle = GradientsParams::from_grads(loss(&bare, x).backward(), &bare);
        assert_close(
            &model.named_gradients(&step.grads).unwrap(),
            &bare.named_gradients(&oracle).unwrap(),
        );
        let sizes = take_calls(&fake).into_iter().map(Call::bytes);
        assert_eq!(sizes.max(), Some(32 << 10));
        fake.assert_sound();
    }
}
