//! One update from several batches.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;

type Batch = (Tensor<2>, Tensor<1, Int>);

/// Batches of uneven sizes, one of which leaves replicas idle, and all their rows as one batch.
fn batches(seed: usize) -> (Vec<Batch>, Batch) {
    let (x, y) = batch(14, seed, &home());
    let part = |(start, rows)| {
        (
            x.clone().narrow(0, start, rows),
            y.clone().narrow(0, start, rows),
        )
    };
    ([(0, 8), (8, 1), (9, 5)].map(part).into(), (x, y))
}

/// The mean square of the logits of the rows of class 1, and the number of those.
fn of_one_class(net: &Mlp, (x, y): Batch) -> (Tensor<1>, usize) {
    let mask = y.equal_elem(1).float();
    let count = values(&mask.clone().sum())[0];
    let squares = net.logits(x).square().sum_dim(1).squeeze_dim::<1>(1);
    ((squares * mask).sum() / count, count as usize)
}

#[test]
fn every_kind_of_loss_is_that_of_one_large_batch() {
    type Pair = (fn(&Mlp, Batch) -> Loss, fn(&Mlp, Batch) -> Tensor<1>);
    let losses: [Pair; 4] = [
        (Mlp::mean_loss, Mlp::loss),
        (
            |net, (x, _)| Loss::sum(net.logits(x).square().sum()),
            |net, (x, _)| net.logits(x).square().sum(),
        ),
        (
            |net, data| {
                let (loss, count) = of_one_class(net, data);
                Loss::mean_over(loss, count)
            },
            |net, data| of_one_class(net, data).0,
        ),
        (
            |net, data| {
                let (loss, count) = of_one_class(net, data.clone());
                Loss::mean_over(loss, count) + net.mean_loss(data)
            },
            |net, data| of_one_class(net, data.clone()).0 + net.loss(data),
        ),
    ];
    for config in [
        DataParallelConfig::new(),
        DataParallelConfig::new().with_micro_batch(2),
    ] {
        for (loss, oracle) in losses {
            let model = config.init(wide(), mixed(3)).unwrap();
            let clipped = TrainerConfig::new().with_clip_norm(0.5);
            let mut trainer = clipped.init(model, sgd_with_momentum()).unwrap();
            let mut bare = Bare::new(wide(), sgd_with_momentum());
            bare.clip = 0.5;
            for seed in 0..2 {
                let (parts, whole) = batches(seed);
                let update = trainer.step_over(RATE, parts, loss).unwrap();
                let expected = bare.step(|net| oracle(net, whole));
                assert_within(&[update.loss, update.grad_norm], &expected, TOLERANCE);
            }
            assert_same_state(trainer.model(), &bare.net);
        }
    }
}

#[test]
fn gradients_travel_once_and_each_batch_has_its_output() {
    let config = DataParallelConfig::new().with_report(true);
    let model = config.init(wide(), mixed(2)).unwrap();
    let mut trainer = TrainerConfig::new().init(model, adam()).unwrap();
    let (parts, (x, _)) = batches(0);
    let update = trainer.step_over(RATE, parts, |net, (x, y)| {
        net.mean_loss((x.clone(), y)).with_output(net.logits(x))
    });
    let outputs = update.unwrap().output;
    assert!(outputs.iter().map(|logits| logits.dims()[0]).eq([8, 1, 5]));
    assert_close(&Tensor::cat(outputs, 0), &wide().logits(x));
    let traffic = trainer.model().take_report().unwrap().traffic;
    assert_eq!(traffic[0].gradient_bytes, 4 * wide().num_params() as u64);
}

#[test]
fn running_statistics_move_once_with_each_batch() {
    for terms in [1, 2] {
        let mut trainer = trainer(
            Normed::<SyncBatchNorm>::new(&home()),
            2,
            sgd_with_momentum(),
        );
        let mut bare = Bare::new(Normed::<BatchNorm>::new(&home()), sgd_with_momentum());
        let (a, b) = (batch(6, 0, &home()), batch(4, 1, &home()));
        let update = trainer.step_over(RATE, [a.clone(), b.clone()], |net, data| {
            let part = Loss::mean(net.loss(data) / terms);
            (1..terms).fold(part.clone(), |sum, _| sum + part.clone())
        });
        let expected = bare.step(|net| net.loss(a) * 0.6 + net.loss(b) * 0.4);
        assert_within(&[update.unwrap().grad_norm], &expected[1..], TOLERANCE);
        assert_same_state(trainer.model(), &bare.net);
    }
}

#[test]
fn counts_that_change_from_run_to_run_are_refused() {
    let (mut trainer, runs) = (trainer(wide(), 2, adam()), AtomicUsize::new(1));
    let update = trainer.step_over(RATE, batches(0).0, |net, data| {
        Loss::mean_over(net.loss(data.clone()), runs.fetch_add(1, Relaxed)) + net.mean_loss(data)
    });
    assert_error(update, &["counts changed", "pass them in the batch"]);
    assert_eq!(state(trainer.model()), state(&wide()));
}
