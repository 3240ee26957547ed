//! Every way to train gives the answer of one device on all rows.

use std::collections::HashMap;

use burn::module::RunningState;
use burn::nn::BatchNorm;
use burn::optim::MuonConfig;
use burn::tensor::FloatDType;
use burn_data_parallel::{Forward, Mean, Reduce, Rows, ShardedOptimizer, Sum, all_reduce};

use super::*;

programs![
    late_weights_are_cast_as_any_others,
    overlap_changes_no_bit,
    a_trainer_is_exact_with_overlap_and_with_clipping,
    half_types_travel_as_such_and_frozen_weights_stay,
    half_types_come_close_and_an_overflow_in_one_process_skips_the_update_in_all,
    par_backward_is_exact_with_a_plain_or_a_sharded_optimizer,
    an_optimizer_that_needs_whole_tensors_gets_them,
    a_gathered_loss_sees_the_rows_of_all_processes,
    all_reduce_in_a_replica_spans_the_group,
    plain_batch_norm_keeps_one_running_mean_and_never_gets_one_row,
    verify_compares_with_one_device_on_all_rows
];

fn a_trainer_is_exact_with_overlap_and_with_clipping(group: &ProcessGroup) {
    for (net, clip) in [
        (Net::new as fn() -> _, f64::INFINITY),
        (Net::new, 0.05),
        (Net::new, 1e3),
        (Net::normed, 0.05),
    ] {
        let mut trainer = TrainerConfig::new()
            .with_clip_norm(clip)
            .init(join(group, net()), adamw())
            .unwrap();
        let mut bare = Bare {
            clip,
            ..Bare::new(net(), adamw())
        };
        (0..3).for_each(|_| step(group, &mut trainer, &mut bare));
        // Nothing reads the model between these, so clipped weights arrive during the next step.
        for seed in 3..6 {
            let (all, own) = rows(group, seed);
            let update = trainer.step(RATE, own, Net::mean_loss).unwrap();
            assert_within(
                &[update.loss, update.grad_norm],
                &bare.step(|net| net.loss(all)),
                TOLERANCE,
            );
        }
        assert_same_state(trainer.model(), &bare.net);
    }
}

fn half_types_travel_as_such_and_frozen_weights_stay(group: &ProcessGroup) {
    for (clip, dtype, bytes) in [(1e-3, FloatDType::F32, 4), (1e3, FloatDType::BF16, 2)] {
        let net = Mlp {
            head: linear(6144, 3, 2, &home()).freeze(),
            ..Mlp::wide(6144, &home())
        };
        // Two replicas add up in f32, so their sum has to be narrowed again.
        let model = config(group).init(net, vec![flex(); 2]).unwrap();
        let config = TrainerConfig::new()
            .with_clip_norm(clip)
            .with_compute_dtype(dtype);
        let mut trainer = config.init(model, adamw()).unwrap();
        let mut report = || {
            trainer
                .step(RATE, rows(group, 0).1, Mlp::mean_loss)
                .unwrap();
            trainer.model().take_report().unwrap()
        };
        let (_, second) = (report(), report());
        // Of the trainable elements, it sends two thirds and gets a third from each of two.
        let (elements, traffic) = (5 * 6144 * 4 / 3, &second.traffic[0]);
        assert_eq!(
            (traffic.gradient_bytes, traffic.weight_bytes),
            (elements * bytes, elements * 4)
        );
    }
}

fn late_weights_are_cast_as_any_others(group: &ProcessGroup) {
    let [late, prompt] = [true, false].map(|overlap| {
        let model = config(group)
            .with_overlap(overlap)
            .init(Net::new(), [flex()])
            .unwrap();
        let config = TrainerConfig::new()
            .with_clip_norm(0.01)
            .with_compute_dtype(FloatDType::BF16);
        let mut trainer = config.init(model, adamw()).unwrap();
        let losses = (0..5).map(|seed| {
            trainer
                .step(0.3, rows(group, seed).1, Net::mean_loss)
                .unwrap()
                .loss
        });
        (Vec::from_iter(losses), state(trainer.model()))
    });
    assert_within(&late.0, &prompt.0, 1e-3);
    assert_named_within(&late.1, &prompt.1, 1e-3);
}

fn half_types_come_close_and_an_overflow_in_one_process_skips_the_update_in_all(
    group: &ProcessGroup,
) {
    for (dtype, tolerance) in [(FloatDType::BF16, 3e-2), (FloatDType::F16, 4e-3)] {
        let model = config(group)
            .init(Net::new(), vec![flex(); 1 + group.rank()])
            .unwrap();
        let mut trainer = TrainerConfig::new()
            .with_compute_dtype(dtype)
            .init(model, adamw())
            .unwrap();
        let mut bare = Bare::new(Net::new(), adamw());
        for (seed, factor) in [(0, 1.0), (1, 1.0), (2, 1e38), (3, 1.0)] {
            let ((all, own), before) = (rows(group, seed), state(trainer.model()));
            let factor = if group.rank() == 1 { factor } else { 1.0 };
            let loss = |net: &Net, batch| {
                let loss = net.loss(batch);
                // The value stays, and the gradient grows.
                Loss::mean(
                    loss.clone() + (loss.clone() - loss.detach()) * (factor - 1.0) * (factor - 1.0),
                )
            };
            let update = trainer.step(RATE, own, loss).unwrap();
            assert_eq!(update.applied, seed != 2);
            match update.applied {
                true => assert_within(
                    &[update.loss, update.grad_norm],
                    &bare.step(|net| net.loss(all)),
                    tolerance,
                ),
                false => assert_eq!(state(trainer.model()), before),
            }
            assert_named_within(&state(trainer.model()), &state(&bare.net), tolerance / 5.0);
            assert_same_bits(group, trainer.model(), &[update.loss]);
        }
    }
}

fn par_backward_is_exact_with_a_plain_or_a_sharded_optimizer(group: &ProcessGroup) {
    for is_sharded in [false, true] {
        let (mut model, mut bare) = (join(group, Net::new()), Bare::new(Net::new(), adamw()));
        let (mut plain, mut sharded) = (adamw(), ShardedOptimizer::new(adamw()));
        for seed in 0..4 {
            let (all, own) = rows(group, seed);
            let logits = bare.net.logits(own.0.clone());
            let with_logits = |net: &Net, batch: Batch| {
                net.two_terms(batch.clone())
                    .with_output(net.logits(batch.0))
            };
            let step = model.par_backward(own, with_logits).unwrap();
            assert_close(&step.output, &logits);
            let loss = |net: &Net| {
                let (first, second, _) = net.terms(all.clone());
                first + second
            };
            assert_gradients(&model, &step.grads, &bare.net, loss(&bare.net));
            assert_values(&step.loss, &bare.step(loss)[..1]);
            match is_sharded {
                true => sharded.step(RATE, &mut model, step.grads).unwrap(),
                false => model = plain.step(RATE, model, step.grads),
            }
            if is_sharded && seed == 1 {
                sharded = sharded.clone().load_record(sharded.to_record().unwrap());
            }
            assert_same_state(&model, &bare.net);
            assert_same_bits(group, &model, &values(&step.loss));
        }
    }
}

fn an_optimizer_that_needs_whole_tensors_gets_them(group: &ProcessGroup) {
    let matrices = || {
        let mut net = Net::new();
        for layer in [
            &mut net.first,
            &mut net.expert,
            &mut net.middle,
            &mut net.unused,
        ] {
            layer.bias = None;
        }
        net
    };
    let mut trainer = TrainerConfig::new()
        .init(join(group, matrices()), MuonConfig::new().init())
        .unwrap();
    let mut bare = Bare::new(matrices(), MuonConfig::new().init());
    (0..3).for_each(|_| step(group, &mut trainer, &mut bare));
}

fn a_gathered_loss_sees_the_rows_of_all_processes(group: &ProcessGroup) {
    type Output = (HashMap<u8, Tensor<2>>, Mean<Tensor<1>>, Sum<usize>);
    let forward = |net: &Net, x: Tensor<2>| -> Output {
        let (count, y) = (x.dims()[0], net.logits(x));
        (
            (0..6).map(|key| (key, y.clone() + key)).collect(),
            Mean(y.square().mean()),
            Sum(count),
        )
    };
    let loss = |net: &Net, (y, Mean(mean), Sum(count)): Output| {
        let pairs = y[&0].clone().matmul(y[&1].clone().transpose())
            * net.unused.weight.val().mean().unsqueeze();
        cross_entropy(pairs, Tensor::arange(0..count as i64, &home())) + mean
    };
    let (model, bare, (all, own)) = (join(group, Net::normed()), Net::normed(), rows(group, 0));
    let step = model
        .par_backward_gathered(own.0.clone(), forward, loss)
        .unwrap();
    let oracle = loss(&bare, forward(&bare, all.0));
    assert_close(&step.loss, &oracle);
    assert_gradients(&model, &step.grads, &bare, oracle);
    assert_same_state(&model, &bare);

    // The rows of the last process reach no parameter.
    let (model, bare) = (join(group, Net::new()), Net::new());
    let some = |net: &Net, x: Tensor<2>| {
        if group.rank() == 2 {
            x.narrow(1, 0, 3)
        } else {
            net.logits(x)
        }
    };
    let step = model
        .par_backward_gathered(own.0.clone(), some, |_, y| y.sum())
        .unwrap();
    assert_gradients(
        &model,
        &step.grads,
        &bare,
        bare.logits(rows(group, 0).0.0.narrow(0, 0, 5)).sum(),
    );

    let opaque = |net: &Net, x: Tensor<2>| (Rows(vec![(); x.dims()[0]]), net.logits(x));
    let refused = model.par_backward_gathered(own.0, opaque, |_, (_, y)| y.mean());
    assert_error(refused, &["output.0", "only tensors"]);
}

fn all_reduce_in_a_replica_spans_the_group(group: &ProcessGroup) {
    let net = || {
        (
            Scale::new(2.0, &home()),
            RunningState::new(Tensor::<1>::zeros([1], &home())),
        )
    };
    let loss = |(scale, top): &(Scale, RunningState<Tensor<1>>), x: Tensor<2>| {
        let most = all_reduce(x.clone().max(), Reduce::Max);
        top.update(most.clone());
        scale.forward(x).square().mean() / most
    };
    // The processes have one replica each, which must not pass for the whole batch.
    let (model, bare, (all, own)) = (
        config(group).init(net(), [flex()]).unwrap(),
        net(),
        rows(group, 0),
    );
    let step = model
        .par_backward(own.0, |net, x| Loss::mean(loss(net, x)))
        .unwrap();
    assert_gradients(&model, &step.grads, &bare, loss(&bare, all.0));
    let by_own_rows = model.par_backward(rows(group, 0).1.0, |(scale, top), x| {
        top.update(x.clone().max());
        Loss::mean(scale.forward(x).mean())
    });
    assert_error(by_own_rows, &["running state `1`", "`all_reduce`", "group"]);
    assert_same_state(&model, &bare);
}

fn plain_batch_norm_keeps_one_running_mean_and_never_gets_one_row(group: &ProcessGroup) {
    let net = || Normed::<BatchNorm>::new(&home());
    let refused =
        join(group, net()).par_backward(rows(group, 0).1, |net, batch| Loss::mean(net.loss(batch)));
    assert_error(
        refused,
        &[
            "`norms.0`",
            "group",
            "SyncBatchNorm",
            "with_shard_statistics(true)",
        ],
    );
    let (model, bare) = (
        config(group)
            .with_shard_statistics(true)
            .init(net(), mixed(2))
            .unwrap(),
        net(),
    );
    let train = |own| model.par_backward(own, |net, batch| Loss::mean(net.loss(batch)));
    assert_blames(
        train(rows(group, 0).1),
        Some(1),
        &["one row", "SyncBatchNorm"],
    );
    let (all, own) = deal(&[4, 2, 7], group.rank(), 0);
    train(own.unwrap()).unwrap();
    drop(bare.loss(all));
    let mean = |net: &Normed<BatchNorm>| net.valid().norms[0].running_mean.value();
    assert_close(&mean(&model), &mean(&bare));
    assert_same_bits(group, &model, &[]);
}

fn verify_compares_with_one_device_on_all_rows(group: &ProcessGroup) {
    let (model, own) = (
        config(group).init(Net::normed(), [flex()]).unwrap(),
        rows(group, 0).1,
    );
    let with_logits = |net: &Net, batch: Batch| {
        net.two_terms(batch.clone())
            .with_output(net.logits(batch.0))
    };
    model.par_verify_backward(own.clone(), with_logits).unwrap();
    let as_sum = model.par_verify_backward(own.clone(), |net, batch| Loss::sum(net.loss(batch)));
    assert_error(as_sum, &["`loss` differs", "declared as a sum"]);
    let centred = |net: &Net, (x, y): Batch| net.mean_loss((x.clone() - x.mean_dim(0), y));
    assert_error(
        model.par_verify_backward(own.clone(), centred),
        &["rows depend on each other"],
    );
    let opaque = (own.clone(), Rows(vec![(); own.0.dims()[0]]));
    assert_error(
        model.par_verify_backward(opaque, |net, (batch, _)| net.mean_loss(batch)),
        &["only tensors"],
    );
    assert_same_state(&model, &Net::normed());

    let model = config(group)
        .init(Net::new(), vec![flex(); 1 + group.rank()])
        .unwrap();
    let trainer = TrainerConfig::new()
        .with_compute_dtype(FloatDType::F16)
        .init(model, adamw())
        .unwrap();
    trainer.verify(own.clone(), Net::mean_loss).unwrap();
    assert_error(trainer.verify(own, centred), &["rows depend on each other"]);
}

#[cfg(feature = "train")]
#[test]
fn a_step_of_learner_is_exact() {
    use burn::train::TrainStep;

    on_threads(SIZE, |group| {
        let net = || Normed::<SyncBatchNorm>::new(&home());
        let (model, bare, (all, own)) = (join(group, net()), net(), rows(group, 0));
        let grads = TrainStep::step(&model, own).grads;
        assert_gradients(&model, &grads, &bare, bare.loss(all));
        assert_same_state(&model, &bare);
    });
}

/// The first step after a resume has no overlap, so the resumed run has the bits of one that never stopped only if this holds.
fn overlap_changes_no_bit(group: &ProcessGroup) {
    // The layers are large enough for the replicas' threads to add their gradients up.
    let net = || Vec::from_iter((0..4).map(|seed| linear(200, 200, seed, &home())));
    let train = |overlap: bool| {
        let config = config(group).with_overlap(overlap);
        let model = config.init(net(), vec![flex(); 3]).unwrap();
        let clipped = TrainerConfig::new().with_clip_norm(0.01);
        let mut trainer = clipped.init(model, adamw()).unwrap();
        let norms = [0, 1, 2].map(|step| {
            let x = pattern([4 + group.rank(), 200], step + group.rank(), &home());
            let update = trainer.step(RATE, x, |net, x| {
                let y = net.iter().fold(x, |x, layer| layer.forward(x).tanh());
                Loss::mean(y.square().mean())
            });
            update.unwrap().grad_norm
        });
        (norms, state(trainer.model()))
    };
    assert!(train(true) == train(false));
}
