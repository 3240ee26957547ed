//! Long runs with large tensors, in which a stream that does not wait for another gives wrong weights.
//!
//! The model has no matrix product, whose rounding on a card would hide a small error.

use burn::module::Param;
use burn::optim::{ModuleOptimizer, SgdConfig, momentum::MomentumConfig};
use burn::prelude::*;
use burn::tensor::{DType, FloatDType};
use burn_data_parallel::{
    DataParallel, DataParallelConfig, Loss, ShardedOptimizer, TrainerConfig, autocast,
};

use crate::common::*;
use crate::{cards, is_emulated};

/// On a real card only large tensors and many steps show a race. An emulated card finds one in any.
fn layer_len() -> usize {
    if is_emulated() { 1 << 11 } else { 1 << 19 }
}

fn steps() -> usize {
    if is_emulated() { 6 } else { 60 }
}

type Net = Vec<Param<Tensor<1>>>;

fn net(device: &Device) -> Net {
    let layer =
        |seed| Param::from_tensor((pattern([layer_len()], seed, device) * 0.3 + 1.0).detach());
    (0..8).map(layer).collect()
}

fn loss(net: &Net, x: Tensor<2>) -> Tensor<1> {
    let layer = |x: Tensor<2>, weight: &Param<Tensor<1>>| (x * weight.val().unsqueeze()).tanh();
    let y = net.iter().fold(autocast(x), layer).cast(DType::F32);
    (y - 0.2).square().sum_dim(1).mean()
}

fn mean_loss(net: &Net, x: Tensor<2>) -> Loss {
    Loss::mean(loss(net, x))
}

fn optimizer() -> ModuleOptimizer {
    let momentum = Some(MomentumConfig::new());
    SgdConfig::new().with_momentum(momentum).init()
}

/// How the bare model trains, and how near the wrapper must come to it.
struct Oracle {
    clip: f64,
    /// The largest gap between the weights, as a fraction of how far they have moved.
    tolerance: f64,
}

const EXACT: Oracle = Oracle {
    clip: f64::INFINITY,
    tolerance: 1e-3,
};

/// Compares the steps that `train` makes on the batches with those of the bare model on the first card.
fn compare(
    oracle: Oracle,
    train: impl FnOnce(DataParallel<Net>, &mut dyn Iterator<Item = Tensor<2>>) -> DataParallel<Net>,
) {
    let (cards, home) = (cards(), cards()[0].clone().autodiff());
    let rows = 2 * cards.len();
    let batch = |seed| pattern([rows, 1], seed, &home);
    let config = DataParallelConfig::new().with_bucket_bytes(4 * layer_len());
    let mut held = Vec::new();
    let mut batches = (0..steps()).map(batch).inspect(|_| {
        let pools = cards.iter().filter_map(Device::memory_pool_usage);
        held.push(pools.map(|pool| pool.bytes_in_use >> 20).sum::<u64>());
    });
    let model = train(
        config.init(net(&home), cards.clone()).unwrap(),
        &mut batches,
    );

    let mut bare = Bare::new(net(&home), optimizer());
    bare.clip = oracle.clip;
    for seed in 0..steps() {
        bare.step(|net| loss(net, batch(seed)));
    }
    let largest = |a: &Net, b: &Net| {
        let gaps = a
            .iter()
            .zip(b)
            .map(|(a, b)| (a.val() - b.val()).abs().max());
        values(&Tensor::cat(gaps.collect(), 0).max())[0]
    };
    let [gap, moved] = [&*model, &net(&home)].map(|net| largest(net, &bare.net));
    let third = steps() / 3;
    let [early, late] =
        [&held[third..2 * third], &held[2 * third..]].map(|held| held.iter().max().copied());
    println!("weights moved by {moved:.1e}, off by {gap:.1e}; MB in use: {early:?}, then {late:?}");
    assert!(gap <= oracle.tolerance * moved);
    // Beside tensors as small as an emulated card's, the buffers that wait to be freed would hide a leak.
    assert!(is_emulated() || late <= early.map(|megabytes| megabytes * 3 / 2));
}

fn compare_trainer(config: TrainerConfig, oracle: Oracle) {
    compare(oracle, |model, batches| {
        let mut trainer = config.init(model, optimizer()).unwrap();
        for x in batches {
            assert!(trainer.step(RATE, x, mean_loss).unwrap().applied);
        }
        trainer.into_model()
    });
}

#[test]
fn a_trainer() {
    compare_trainer(TrainerConfig::new(), EXACT);
}

#[test]
fn a_trainer_that_clips() {
    let oracle = Oracle { clip: 1.0, ..EXACT };
    compare_trainer(TrainerConfig::new().with_clip_norm(oracle.clip), oracle);
}

#[test]
fn a_trainer_in_bf16() {
    let config = TrainerConfig::new().with_compute_dtype(FloatDType::BF16);
    let oracle = Oracle {
        tolerance: 0.1,
        ..EXACT
    };
    compare_trainer(config, oracle);
}

#[test]
fn a_trainer_in_f16() {
    let config = TrainerConfig::new().with_compute_dtype(FloatDType::F16);
    let oracle = Oracle {
        tolerance: 0.02,
        ..EXACT
    };
    compare(oracle, |model, batches| {
        let mut trainer = config.init(model, optimizer()).unwrap();
        // An update is skipped until the loss scale is small enough.
        for x in batches {
            while !trainer.step(RATE, x.clone(), mean_loss).unwrap().applied {}
        }
        trainer.into_model()
    });
}

#[test]
fn a_plain_optimizer() {
    compare(EXACT, |model, batches| {
        let mut optimizer = optimizer();
        batches.fold(model, |model, x| {
            let step = model.par_backward(x, mean_loss).unwrap();
            optimizer.step(RATE, model, step.grads)
        })
    });
}

#[test]
fn a_sharded_optimizer() {
    compare(EXACT, |mut model, batches| {
        let mut optimizer = ShardedOptimizer::new(optimizer());
        for x in batches {
            let step = model.par_backward(x, mean_loss).unwrap();
            optimizer.step(RATE, &mut model, step.grads).unwrap();
        }
        model
    });
}

/// CubeCL has a reader wait for the stream that allocated a buffer, and not for one that has since written it in place.
/// The caller allocates the shards here, so only the crate's own fence orders its reads after the replicas' writes.
#[test]
fn replicas_that_share_a_card_hand_over_what_they_write_in_place() {
    let card = cards().remove(0);
    let model = DataParallel::new(Scale::new(1.0, &card), vec![card.clone(); 2]).unwrap();
    for seed in 0..steps() {
        // Rows of this length are not aligned, so each shard is a buffer of its own.
        let x = |device: &Device| pattern([2, layer_len() + 1], seed, device);
        let doubled = model.par_run(x(&card), |_, x| x * 2.0).unwrap();
        assert_close(&doubled, &(x(&flex()) * 2.0));
    }
}
