//! `SyncBatchNorm`. The device suite compares it with `BatchNorm` on every training path.

use std::time::Duration;

use burn::nn::{BatchNorm, BatchNormConfig};
use burn::prelude::*;
use burn_data_parallel::{DataParallel, DataParallelConfig, Loss, Rows, Shared, SyncBatchNorm};

use crate::common::process::with_deadline;
use crate::common::*;

fn norm(channels: usize) -> SyncBatchNorm {
    BatchNormConfig::new(channels).init(&home()).into()
}

#[test]
fn statistics_are_those_of_the_whole_batch_even_with_idle_replicas() {
    for replicas in [1, 2, 4, 6] {
        let model = wrap(norm(1), replicas);
        let y = model.par_run(column(&[0., 2., 10., 12.]), SyncBatchNorm::forward);
        assert_within(&values(&y.unwrap()), &[-1.177, -0.784, 0.784, 1.177], 1e-3);
        assert_values(&model.running_mean.value(), &[0.6]);
        assert_values(&model.running_var.value(), &[3.5]);
    }
}

#[test]
fn shards_of_one_row_are_allowed() {
    let sizes = wrap(norm(1), 4).par_run(column(&[0.; 4]), |_, x| Rows(vec![x.dims()[0]]));
    assert_eq!(*sizes.unwrap(), [1; 4]);
}

#[test]
fn images_far_from_zero_are_normalised_as_on_one_device() {
    let (model, bare) = (wrap(norm(3), 3), BatchNorm::from(norm(3)));
    let (x, target) = (
        pattern([4, 3, 2, 5], 0, &home()) + 50.0,
        pattern([4, 3, 2, 5], 1, &home()),
    );
    let step = model.par_backward((x.clone(), target.clone()), |net, (x, target)| {
        Loss::mean(squared_error(net.forward(x), target))
    });
    let oracle = squared_error(bare.forward(x), target);
    assert_gradients(&model, &step.unwrap().grads, &bare, oracle);
    assert_same_state(&model, &bare);
}

#[test]
fn outside_a_wrapper_it_is_batch_norm_with_the_same_keys() {
    let (sync, plain) = (
        Normed::<SyncBatchNorm>::new(&home()),
        Normed::<BatchNorm>::new(&home()),
    );
    let x = batch(5, 0, &home()).0;
    assert_eq!(
        sync.logits(x.clone()).into_data(),
        plain.logits(x).into_data()
    );
    let loaded = Normed::<BatchNorm>::new(&home()).load_record(sync.valid().into_record());
    assert_eq!(state(&loaded), state(&plain));
    assert!(sync.to_string().contains("SyncBatchNorm {num_features: 5"));
}

#[test]
fn token_weights_hold_and_rows_of_padding_still_shape_the_statistics() {
    let device = home().gradient_checkpointing();
    let model = wrap(Normed::<SyncBatchNorm>::new(&device), 3);
    let bare = Normed::<BatchNorm>::new(&device);
    let x = batch(6, 0, &device).0;
    let real = Tensor::<2>::from_data([[1.], [1.], [0.], [0.], [1.], [0.]], &device);
    let loss = |y: Tensor<2>, real: Tensor<2>| (y.square() * real.clone()).sum() / real.sum();
    let step = model.par_backward((x.clone(), real.clone()), |net, (x, real)| {
        Loss::weighted(loss(net.logits(x), real.clone()), real.sum())
    });
    assert_gradients(
        &model,
        &step.unwrap().grads,
        &bare,
        loss(bare.logits(x), real),
    );
}

#[test]
fn a_shared_critic_is_synchronised_too() {
    let (generator, bare) = (wrap(linear(4, 4, 9, &home()), 3), linear(4, 4, 9, &home()));
    let (x, y) = batch(4, 0, &home());
    let input = (
        x.clone(),
        y.clone(),
        Shared(Normed::<SyncBatchNorm>::new(&home())),
    );
    let step = generator.par_backward(input, |net, (x, y, critic)| {
        Loss::mean(critic.loss((net.forward(x), y)))
    });
    let oracle = Normed::<BatchNorm>::new(&home()).loss((bare.forward(x), y));
    assert_gradients(&generator, &step.unwrap().grads, &bare, oracle);
}

type Net = Normed<SyncBatchNorm>;

/// Replica 1 runs `odd_one_out`, and the others the whole model.
#[track_caller]
fn fails(odd_one_out: fn(&Net, Tensor<2>) -> Tensor<2>, words: &[&str]) {
    fails_with(DataParallelConfig::new(), odd_one_out, words);
}

#[track_caller]
fn fails_with(
    config: DataParallelConfig,
    odd_one_out: fn(&Net, Tensor<2>) -> Tensor<2>,
    words: &[&str],
) {
    let model = config.init(Net::new(&home()), mixed(3)).unwrap();
    let (before, x) = (state(&model), batch(6, 0, &home()).0);
    let step = model.par_backward(x.clone(), |net, x| {
        let run = if x.device() == ndarray() {
            odd_one_out
        } else {
            Net::logits
        };
        Loss::sum(run(net, x).sum())
    });
    assert_error(step, words);
    assert_eq!(state(&model), before);
    let patient = DataParallel::new(model.into_inner(), mixed(3)).unwrap();
    assert_eq!(patient.par_run(x, Net::logits).unwrap().dims(), [6, 3]);
}

#[test]
fn a_replica_that_does_not_take_part_is_an_error_and_no_hang() {
    with_deadline(|| {
        fails(|_, _| panic!("the cause"), &["replica 1", "the cause"]);
        fails(
            |net, x| net.layers[0].forward(x),
            &["SyncBatchNorm", "without reaching"],
        );
        fails(
            |net, x| net.logits(x).detach(),
            &["SyncBatchNorm", "without reaching"],
        );
        fails(
            |net, x| net.norms[1].forward(net.layers[0].forward(x)),
            &["different layers"],
        );
    });
}

#[test]
fn a_replica_that_is_late_for_either_pass_is_said_to_be_late() {
    fn late(x: Tensor<2>) -> Tensor<2> {
        std::thread::sleep(Duration::from_secs(3));
        x
    }
    with_deadline(|| {
        let hasty = || DataParallelConfig::new().with_timeout(Duration::from_secs(1));
        let words = &["did not arrive within 1s", "`with_timeout`"];
        fails_with(hasty(), |net, x| net.logits(late(x)), words);
        fails_with(hasty(), |net, x| late(net.logits(x)), words);
    });
}

#[test]
fn concurrent_calls_do_not_meet_each_others_replicas() {
    with_deadline(|| {
        let model = wrap(Net::new(&home()), 3);
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let (model, data) = (&model, batch(5, seed, &home()));
                let oracle = Normed::<BatchNorm>::new(&home()).loss(data.clone());
                scope.spawn(move || {
                    for _ in 0..15 {
                        let step = model.par_backward(data.clone(), |n, b| Loss::mean(n.loss(b)));
                        assert_close(&step.unwrap().loss, &oracle);
                    }
                });
            }
        });
    });
}

#[test]
fn micro_batches_are_refused() {
    let config = DataParallelConfig::new().with_micro_batch(2);
    let words = ["with_micro_batch", "SyncBatchNorm"];
    assert_error(config.init(Net::new(&home()), mixed(2)), &words);
    let model = config.init(Scale::new(1.0, &home()), mixed(2)).unwrap();
    let input = (column(&[1.; 8]), Shared(norm(1)));
    assert_error(model.par_run(input, |_, (x, norm)| norm.forward(x)), &words);
}
