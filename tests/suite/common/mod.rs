//! Devices, data and comparisons for all tests.

mod bare;
#[cfg(feature = "mpi")]
pub(crate) mod launch;
mod models;
pub(crate) mod optimizers;
pub(crate) mod process;

use std::fmt::Debug;

use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::kind::Basic;
use burn_data_parallel::{
    DataParallel, DataParallelConfig, Error, Exchange, NamedTensors, NotWrapped,
};
use proptest::test_runner::{Config, RngSeed};

pub(crate) use bare::{Bare, RATE};
pub(crate) use models::{Mlp, Normed, Scale, batch, cross_entropy, linear, squared_error};

pub(crate) fn flex() -> Device {
    Device::flex()
}

#[allow(deprecated, reason = "it is the one other device that needs no driver")]
pub(crate) fn ndarray() -> Device {
    Device::ndarray()
}

/// Where training models live.
pub(crate) fn home() -> Device {
    flex().autodiff()
}

/// `count` devices, alternating between two back ends. Mixing those in an operation panics, so a
/// missing transfer cannot hide.
pub(crate) fn mixed(count: usize) -> Vec<Device> {
    let devices = [flex(), ndarray()].into_iter().cycle();
    devices.take(count).collect()
}

pub(crate) fn wrap<M: NotWrapped>(module: M, replicas: usize) -> DataParallel<M> {
    DataParallel::new(module, mixed(replicas)).unwrap()
}

/// As `wrap`, where each shard goes by its own statistics.
pub(crate) fn wrap_sharded<M: NotWrapped>(module: M, replicas: usize) -> DataParallel<M> {
    shard_statistics().init(module, mixed(replicas)).unwrap()
}

pub(crate) fn shard_statistics() -> DataParallelConfig {
    DataParallelConfig::new().with_shard_statistics(true)
}

/// Varied values in -1..1. burn's generator is shared by the tests, so it would not repeat.
pub(crate) fn pattern<const D: usize>(shape: [usize; D], seed: usize, on: &Device) -> Tensor<D> {
    let len: usize = shape.iter().product();
    let value = |at: usize| ((at * at + 3 * at + 7 * seed) as f64 * 0.61 + 0.3).sin() as f32;
    Tensor::from_data(TensorData::new((0..len).map(value).collect(), shape), on)
}

/// A column, `[rows, 1]`, on the home device.
pub(crate) fn column(rows: &[f32]) -> Tensor<2> {
    Tensor::<1>::from_data(rows, &home()).unsqueeze_dim(1)
}

pub(crate) fn values<const D: usize, K: Basic>(tensor: &Tensor<D, K>) -> Vec<f64> {
    tensor.to_data().iter::<f64>().collect()
}

pub(crate) const TOLERANCE: f64 = 1e-4;

/// NVIDIA's cards may multiply f32 in TF32, which keeps ten bits. Emulated ones do so only when asked to. For cards
/// behind a worker, set `DP_TEST_TF32`.
fn may_use_tf32() -> bool {
    let is_set = |name| std::env::var_os(name).is_some();
    let listed = std::env::var("DP_TEST_DEVICES").unwrap_or_default();
    match is_set("EMULATED_CARDS") {
        true => is_set("EMULATED_TF32"),
        false => is_set("DP_TEST_TF32") || listed.contains("cuda") || listed.contains("tch-gpu"),
    }
}

/// The tolerance for a result of matrix products, which is `in_f32` unless a device may use TF32.
pub(crate) fn for_products(in_f32: f64) -> f64 {
    if may_use_tf32() { 1e-2 } else { in_f32 }
}

#[track_caller]
pub(crate) fn assert_within(actual: &[f64], expected: &[f64], tolerance: f64) {
    let is_near = |(a, e): (&f64, &f64)| (a - e).abs() <= tolerance * e.abs().max(1.0);
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(is_near),
        "{actual:?} is not {expected:?}"
    );
}

#[track_caller]
pub(crate) fn assert_values<const D: usize, K: Basic>(actual: &Tensor<D, K>, expected: &[f64]) {
    assert_within(&values(actual), expected, for_products(TOLERANCE));
}

#[track_caller]
pub(crate) fn assert_close<const D: usize, K: Basic>(actual: &Tensor<D, K>, oracle: &Tensor<D, K>) {
    assert_eq!(actual.dims(), oracle.dims());
    assert_values(actual, &values(oracle));
}

#[track_caller]
pub(crate) fn assert_named_within(actual: &NamedTensors, oracle: &NamedTensors, tolerance: f64) {
    assert!(actual.names().eq(oracle.names()), "{actual:?} {oracle:?}");
    for (name, data) in actual {
        assert_eq!(data.shape(), oracle[name].shape(), "{name}");
        let [a, b] = [data, &oracle[name]].map(|data| data.iter::<f64>().collect::<Vec<_>>());
        assert_within(&a, &b, tolerance);
    }
}

/// Compares each gradient relative to its own norm, so that a small one cannot be wrong unseen.
///
/// A gradient that is zero in theory, such as that of a bias before a `BatchNorm`, is rounding
/// noise on both sides. It is known by being tiny beside the other gradients of its own layer.
#[track_caller]
pub(crate) fn assert_named_gradients(actual: &NamedTensors, oracle: &NamedTensors, tolerance: f64) {
    const NOISE: f64 = 1e-5;
    fn norm(values: impl Iterator<Item = f64>) -> f64 {
        values.map(|value| value * value).sum::<f64>().sqrt()
    }
    fn layer(name: &str) -> &str {
        name.rsplit_once('.').map_or("", |(layer, _)| layer)
    }

    assert!(actual.names().eq(oracle.names()), "{actual:?} {oracle:?}");
    for (name, data) in actual {
        let expected = &oracle[name];
        assert_eq!(data.shape(), expected.shape(), "{name}");
        let pairs = data.iter::<f64>().zip(expected.iter::<f64>());
        let (gap, size) = (norm(pairs.map(|(a, e)| a - e)), norm(expected.iter()));
        let siblings = oracle.iter().filter(|(n, _)| layer(n) == layer(name));
        let noise = NOISE * norm(siblings.flat_map(|(_, data)| data.iter::<f64>()));
        assert!(
            gap <= tolerance * size || (size <= noise && gap <= noise),
            "`{name}` is off by {gap:e}, and its norm is {size:e}"
        );
    }
}

/// Compares the parameters and the running statistics.
#[track_caller]
pub(crate) fn assert_same_state(actual: &impl Module, oracle: &impl Module) {
    assert_trained_alike(&state(actual), &state(oracle), TOLERANCE);
}

/// Compares weights after some steps. TF32 can flip the sign of a tiny gradient, of which Adam makes a whole step.
/// So where a device may use TF32, each tensor is compared by its norm, and not element by element.
#[track_caller]
pub(crate) fn assert_trained_alike(actual: &NamedTensors, oracle: &NamedTensors, tolerance: f64) {
    match may_use_tf32() {
        true => assert_named_gradients(actual, oracle, for_products(tolerance)),
        false => assert_named_within(actual, oracle, tolerance),
    }
}

pub(crate) fn state(module: &impl Module) -> NamedTensors {
    let mut state = module.named_parameters().unwrap();
    state.extend(module.named_buffers().unwrap());
    state
}

/// The gradients of `loss`, which was computed with `module`.
pub(crate) fn gradients(module: &impl Module, loss: Tensor<1>) -> GradientsParams {
    GradientsParams::from_grads(loss.backward(), module)
}

/// Compares a wrapper's gradients with those of `loss`, which was computed with `bare`.
#[track_caller]
pub(crate) fn assert_gradients(
    model: &impl Module,
    grads: &GradientsParams,
    bare: &impl Module,
    loss: Tensor<1>,
) {
    let oracle = bare.named_gradients(&gradients(bare, loss)).unwrap();
    assert!(!oracle.is_empty());
    let actual = model.named_gradients(grads).unwrap();
    assert_named_gradients(&actual, &oracle, for_products(TOLERANCE));
}

/// Checks that `result` is an error whose message has all of `words`, and returns it.
#[track_caller]
pub(crate) fn assert_error<T: Debug>(result: Result<T, Error>, words: &[&str]) -> Error {
    let error = result.unwrap_err();
    let message = error.to_string();
    // It is what `unwrap` and `main` show.
    assert_eq!(format!("{error:?}"), message);
    for word in words {
        assert!(message.contains(word), "`{word}` is not in: {message}");
    }
    error
}

pub(crate) fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}
