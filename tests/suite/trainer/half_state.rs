//! In a half type, what is not a weight stays in f32.

use burn::module::RunningState;
use burn::nn::{
    BatchNormConfig, Embedding, LstmConfig, PositionalEncodingConfig, RotaryEncodingConfig,
};
use burn::tensor::{DType, FloatDType};
use burn_data_parallel::{DataParallel, Forward, Shared, autocast};

use super::*;

fn start<M: NotWrapped>(dtype: FloatDType, model: DataParallel<M>) -> Trainer<M> {
    TrainerConfig::new()
        .with_compute_dtype(dtype)
        .init(model, SgdConfig::new().init())
        .unwrap()
}

fn bf16<M: NotWrapped>(net: M, replicas: usize) -> Trainer<M> {
    start(
        FloatDType::BF16,
        DataParallel::new(net, vec![flex(); replicas]).unwrap(),
    )
}

fn mean<const D: usize>(y: Tensor<D>) -> Loss {
    Loss::mean(y.cast(DType::F32).mean())
}

#[test]
fn data_and_state_arrive_unchanged_and_small_changes_to_state_add_up() {
    let state = |value: f32| RunningState::new(Tensor::<1>::from_floats([value], &home()));
    let mut trainer = bf16((Scale::new(1.0, &home()), state(0.9999), state(2.0)), 2);
    let steps = Tensor::<1, Int>::arange(0..1000, &home())
        .float()
        .unsqueeze_dim::<2>(1);
    let shared = Tensor::<1>::from_floats([0.9999], &home());
    for _ in 0..30 {
        let input = (steps.clone(), Shared(shared.clone()), Shared(state(0.9999)));
        let update = trainer.step(
            0.0,
            input,
            |(scale, decay, bias), (steps, shared, other)| {
                assert_eq!(
                    [shared.0, decay.value(), other.value()].map(Tensor::into_scalar::<f32>),
                    [0.9999; 3]
                );
                bias.update(bias.value_sync() + 0.001);
                mean(scale.forward(steps.clone())).with_output(steps)
            },
        );
        assert_eq!(update.unwrap().output.into_data(), steps.to_data());
    }
    assert_values(&trainer.model().2.value(), &[2.03]);
}

#[test]
fn an_embeddings_gradient_is_summed_in_f32_also_when_it_is_tied() {
    for (replicas, is_tied) in [(1, false), (2, false), (4, true)] {
        let weight = Param::from_tensor(Tensor::zeros([2, 1], &home()));
        let mut trainer = bf16(Embedding { weight }, replicas);
        let update = trainer.step(
            1.0,
            Tensor::<2, Int>::zeros([64, 64], &home()),
            |net, ids| {
                let rows = net.forward(ids);
                let loss = mean(rows.clone() * 0.5 + rows * 0.5);
                match is_tied {
                    true => {
                        loss + mean(
                            autocast(Tensor::ones([1, 2], &home())).matmul(net.weight.val()),
                        ) + mean(net.weight.val().transpose() * 2.0)
                    }
                    false => loss,
                }
            },
        );
        update.unwrap();
        assert_values(
            &trainer.model().weight.val(),
            if is_tied { &[-3.0, -2.0] } else { &[-1.0, 0.0] },
        );
    }
}

#[test]
fn batch_norms_statistics_follow_those_of_f32() {
    let rows = || column(&[8., 12., 8., 12.]);
    for (momentum, runs) in [(0.1, 1), (0.01, 2)] {
        let norm = || {
            BatchNormConfig::new(1)
                .with_momentum(momentum)
                .init(&home())
        };
        let net = || (norm(), SyncBatchNorm::from(norm()), norm().freeze());
        let run = |(plain, sync, frozen): &(BatchNorm, SyncBatchNorm, BatchNorm), x: Tensor<2>| {
            let x = autocast(x);
            let each = (0..runs).flat_map(|_| {
                [
                    plain.forward(x.clone()),
                    sync.forward(x.clone()),
                    frozen.forward(x.clone()),
                ]
            });
            mean(Tensor::cat(each.collect(), 0))
        };
        for config in [DataParallelConfig::new(), shard_statistics()] {
            let (mut trainer, bare) = (
                start(
                    FloatDType::BF16,
                    config.init(net(), vec![flex(); 2]).unwrap(),
                ),
                net(),
            );
            for _ in 0..60 {
                trainer.step(0.0, rows(), run).unwrap();
                drop(run(&bare, rows()));
            }
            assert_named_within(&state(trainer.model()), &state(&bare), 0.006);
            assert_eq!(state(&trainer.model().2), state(&bare.2));
        }
    }
}

#[test]
fn a_variance_beyond_f16_is_right_with_sync_batch_norm_and_never_committed_without() {
    let (rows, norm) = (
        || column(&[-400., 300., -200., 500.]),
        || BatchNormConfig::new(1).init(&home()),
    );
    for replicas in [1, 2] {
        let devices = || vec![flex(); replicas];
        let mut trainer = start(
            FloatDType::F16,
            DataParallel::new(SyncBatchNorm::from(norm()), devices()).unwrap(),
        );
        assert!(
            trainer
                .step(0.0, rows(), |net, x| mean(net.forward(autocast(x))))
                .unwrap()
                .applied
        );
        assert_values(&trainer.model().running_var.value(), &[13_250.9]);

        let mut trainer = start(
            FloatDType::F16,
            DataParallel::new(norm(), devices()).unwrap(),
        );
        assert!(
            !trainer
                .step(0.0, rows(), |net, x| mean(net.forward(autocast(x))))
                .unwrap()
                .applied
        );
        assert_eq!(state(trainer.model()), state(&norm()));
    }
}

#[test]
fn the_error_for_a_layer_with_f32_constants_gives_a_recipe_that_works() {
    let net = (
        linear(4, 4, 0, &home()),
        RotaryEncodingConfig::new(8, 4).init(&home()),
        PositionalEncodingConfig::new(4)
            .with_max_sequence_size(8)
            .init(&home()),
        LstmConfig::new(4, 4, true).init(&home()),
    );
    let (mut trainer, x) = (bf16(net, 2), pattern([4, 8, 4], 0, &home()));
    for (forgotten, word) in [
        "`autocast(x)`",
        "RotaryEncoding",
        "PositionalEncoding",
        "Lstm",
        "",
    ]
    .into_iter()
    .enumerate()
    {
        let result = trainer.step(RATE, x.clone(), |(layer, rotary, positional, lstm), x| {
            let unless = |at, x: Tensor<3>, dtype| if at == forgotten { x } else { x.cast(dtype) };
            let x = layer.forward(unless(0, x, DType::BF16));
            let x = autocast(rotary.forward(unless(1, x, DType::F32)));
            let x = autocast(positional.forward(unless(2, x, DType::F32)));
            mean(lstm.forward(unless(3, x, DType::F32), None).0)
        });
        match word {
            "" => assert!(result.unwrap().applied),
            _ => drop(assert_error(result, &[word])),
        }
    }
}
