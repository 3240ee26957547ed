//! Options that change the size of shards.

use std::sync::Mutex;
use std::time::Duration;

use burn::nn::{BatchNorm, BatchNormConfig};
use burn::prelude::*;
use burn_data_parallel::{DataParallel, DataParallelConfig, Loss};

use crate::common::*;

fn config() -> DataParallelConfig {
    DataParallelConfig::new()
}

/// The size of each piece that `rows` rows are run in, in the order of the rows.
fn pieces<M: Module>(model: &DataParallel<M>, rows: i64) -> Vec<usize> {
    let seen = Mutex::new(Vec::new());
    let note = |_: &M, x: Tensor<1, Int>| {
        seen.lock()
            .unwrap()
            .push((values(&x)[0] as u64, x.dims()[0]))
    };
    model
        .par_run(Tensor::arange(0..rows, &home()), note)
        .unwrap();
    let mut seen = seen.into_inner().unwrap();
    seen.sort_unstable();
    seen.into_iter().map(|(_, size)| size).collect()
}

#[test]
fn shares_of_three_to_one_split_eight_rows_with_the_same_gradient() {
    let bare = Mlp::new(&home());
    let model = config()
        .with_shares(vec![3.0, 1.0])
        .init(bare.clone(), mixed(2))
        .unwrap();
    assert_eq!(pieces(&model, 8), [6, 2]);
    let step = model
        .par_backward(batch(8, 0, &home()), Mlp::mean_loss)
        .unwrap();
    assert_gradients(&model, &step.grads, &bare, bare.loss(batch(8, 0, &home())));
}

#[test]
fn unusable_options_are_refused() {
    let init = |config: DataParallelConfig| config.init(Mlp::new(&home()), mixed(2));
    for (shares, cure) in [
        (vec![1.0, -1.0], "0 or more"),
        (vec![1.0, f64::NAN], "finite"),
        (vec![1.0, f64::INFINITY], "finite"),
        (vec![0.0, 0.0], "more than 0"),
        (vec![1.0; 3], "each of the 2 devices"),
    ] {
        assert_error(init(config().with_shares(shares)), &["shares", cure]);
    }
    assert_error(init(config().with_min_shard(0)), &["with_min_shard"]);
    assert_error(init(config().with_micro_batch(0)), &["with_micro_batch"]);
    assert_error(init(config().with_bucket_bytes(0)), &["with_bucket_bytes"]);
    assert_error(
        init(config().with_timeout(Duration::ZERO)),
        &["with_timeout"],
    );
}

#[test]
fn surviving_devices_keep_their_shares() {
    let model = config()
        .with_shares(vec![1.0, 2.0, 5.0])
        .init(Mlp::new(&home()), mixed(3));
    let mut model = model.unwrap();
    assert_error(model.set_devices(mixed(4)), &["shares", "`into_inner`"]);
    assert_eq!(pieces(&model, 8), [1, 2, 5]);
    model.set_devices([flex(), flex()]).unwrap();
    assert_eq!(pieces(&model, 12), [2, 10]);
}

#[test]
fn a_minimum_shard_leaves_replicas_idle() {
    let model = config()
        .with_min_shard(3)
        .init(Mlp::new(&home()), mixed(4))
        .unwrap();
    assert_eq!(
        (pieces(&model, 7), pieces(&model, 2)),
        (vec![4, 3], vec![2])
    );
}

#[test]
fn adaptive_shares_move_rows_away_from_a_replica_that_sleeps() {
    let model = config()
        .with_adaptive_shares(true)
        .init(Mlp::new(&home()), mixed(2))
        .unwrap();
    assert_eq!(pieces(&model, 16), [8, 8]);
    for _ in 0..6 {
        let slow = |_: &Mlp, x: Tensor<2>| {
            std::thread::sleep(Duration::from_millis(100) * u32::from(x.device() == ndarray()));
        };
        model.par_run(column(&[0.; 16]), slow).unwrap();
    }
    assert!(pieces(&model, 16)[0] > 8);
}

#[test]
fn micro_batches_are_balanced_pieces_of_each_shard() {
    let model = config()
        .with_micro_batch(3)
        .init(Mlp::new(&home()), mixed(2))
        .unwrap();
    assert_eq!(pieces(&model, 13), [3, 2, 2, 3, 3]);
}

#[test]
fn batch_norm_moves_once_per_call_and_never_gets_a_piece_of_one_row() {
    let init = |rows| {
        let norm = BatchNormConfig::new(1).init(&home());
        config()
            .with_shard_statistics(true)
            .with_micro_batch(rows)
            .init(norm, mixed(2))
            .unwrap()
    };
    let step = |model: &DataParallel<BatchNorm>| {
        let x = column(&[0., 2., 10., 12., 20., 22., 30., 32.]);
        model.par_backward(x, |net, x| Loss::sum(net.forward(x).sum()))
    };
    let model = init(2);
    assert_eq!(pieces(&model, 9), [3, 2, 2, 2]);
    step(&model).unwrap();
    assert_values(&model.running_mean.value(), &[1.6]);
    assert_values(&model.running_var.value(), &[1.0]);
    assert_error(step(&init(1)), &["BatchNorm", "2 or more"]);
}
