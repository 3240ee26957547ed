//! Computing in half precision over f32 weights.

use burn::tensor::{DType, FloatDType};
use burn_data_parallel::{DataParallel, Forward, Shared, autocast};

use super::*;

pub(super) fn in_type<M: NotWrapped>(
    dtype: FloatDType,
    net: M,
    optimizer: ModuleOptimizer,
) -> Trainer<M> {
    let model = DataParallel::new(net, vec![flex(); 2]).unwrap();
    let config = TrainerConfig::new().with_compute_dtype(dtype);
    config.init(model, optimizer).unwrap()
}

/// A loss whose gradient is the mean of `x`, times `factor`.
pub(super) fn linear_loss(factor: f64) -> impl Fn(&Scale, Tensor<2>) -> Loss + Sync {
    move |net, x| Loss::mean(net.forward(x).cast(DType::F32).mean() * factor)
}

/// How far the weights have moved from those of `wide`, relative to the oracle's.
fn error_of_change(actual: &impl Module, oracle: &impl Module) -> f64 {
    let [actual, oracle, start] = [state(actual), state(oracle), state(&wide())];
    let gap = |a: &burn_data_parallel::NamedTensors| {
        let pairs = a
            .iter()
            .flat_map(|(name, a)| a.iter::<f64>().zip(oracle[name].iter::<f64>()));
        pairs.map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
    };
    gap(&actual) / gap(&start)
}

#[test]
fn half_precision_follows_f32_with_clipping_and_accumulation() {
    for (dtype, tolerance) in [(FloatDType::BF16, 0.03), (FloatDType::F16, 0.004)] {
        let model = DataParallel::new(wide(), vec![flex(); 3]).unwrap();
        let config = TrainerConfig::new()
            .with_compute_dtype(dtype)
            .with_clip_norm(0.5);
        let mut trainer = config.init(model, sgd_with_momentum()).unwrap();
        let mut bare = Bare::new(wide(), sgd_with_momentum());
        bare.clip = 0.5;
        for seed in 0..4 {
            let (a, b) = (batch(6, seed, &home()), batch(4, seed + 9, &home()));
            if seed == 2 {
                trainer.model_mut().hidden = trainer.model().hidden.clone().freeze();
                bare.net.hidden = bare.net.hidden.freeze();
            }
            let update = trainer.step_over(RATE, [a.clone(), b.clone()], |net, (x, y)| {
                assert_eq!(
                    [net.hidden.weight.dtype(), x.dtype()],
                    [dtype.into(), DType::F32]
                );
                Loss::mean(cross_entropy(net.logits(x).cast(DType::F32), y))
            });
            let update = update.unwrap();
            let expected = bare.step(|net| net.loss(a) * 0.6 + net.loss(b) * 0.4);
            assert_within(&[update.loss, update.grad_norm], &expected, tolerance);
        }
        assert_eq!(trainer.model().head.weight.dtype(), DType::F32);
        let error = error_of_change(&trainer.into_model().unfreeze(), &bare.net.unfreeze());
        assert!(error > 0.0 && error < tolerance, "{dtype:?}: {error}");
    }
}

#[test]
fn steps_too_small_for_bf16_add_up_in_the_weights() {
    let mut trainer = in_type(
        FloatDType::BF16,
        Scale::new(1.0, &home()),
        SgdConfig::new().init(),
    );
    let mut seen = 0.0;
    for _ in 0..40 {
        seen = trainer
            .step(1e-4, column(&[1., 1.]), linear_loss(1.0))
            .unwrap()
            .loss;
    }
    assert_within(&values(&trainer.model().w.val()), &[0.996], 1e-5);
    assert_eq!(seen, 1.0 - 1.0 / 256.0);
    // A write reaches the replicas' copy.
    trainer.model_mut().w = Param::from_data([3.0], &home());
    assert_eq!(
        trainer
            .step(0.0, column(&[1., 1.]), linear_loss(1.0))
            .unwrap()
            .loss,
        3.0
    );
}

#[test]
fn in_f16_small_gradients_survive_and_large_ones_lower_the_scale() {
    let sgd = || SgdConfig::new().init();
    let mut trainer = in_type(FloatDType::F16, Scale::new(1.0, &home()), sgd());
    let update = trainer
        .step(1.0, column(&[1., 1.]), linear_loss(1e-8))
        .unwrap();
    assert_within(&[update.grad_norm * 1e8], &[1.0], 1e-3);

    // A loss that is not finite says nothing about the scale.
    assert!(
        !trainer
            .step(1.0, column(&[f32::NAN, 1.]), linear_loss(1.0))
            .unwrap()
            .applied
    );
    // 10 times 2¹⁵, 2¹⁴ and 2¹³ is more than f16 holds.
    let applied = [(); 4].map(|()| {
        trainer
            .step(0.01, column(&[1., 1.]), linear_loss(10.0))
            .unwrap()
            .applied
    });
    assert_eq!(applied, [false, false, false, true]);
    assert_values(&trainer.model().w.val(), &[0.9]);
}

#[test]
fn a_shared_models_weights_are_cast_and_the_model_keeps_f32() {
    fn net<N: Module + From<BatchNorm>>() -> (Normed<N>, BatchNorm) {
        let mut idle = burn::nn::BatchNormConfig::new(1).init(&home());
        idle.running_mean = burn::module::RunningState::new(Tensor::from_data([0.1234], &home()));
        (Normed::new(&home()), idle)
    }
    let mut trainer = in_type(
        FloatDType::BF16,
        net::<SyncBatchNorm>(),
        sgd_with_momentum(),
    );
    let mut bare = Bare::new(net::<BatchNorm>(), sgd_with_momentum());
    let (teacher, offset) = (linear(4, 3, 5, &flex()), pattern([1, 3], 0, &flex()));
    for seed in 0..2 {
        let x = batch(8, seed, &home()).0;
        let input = (x.clone(), Shared(teacher.clone()), Shared(offset.clone()));
        let update = trainer.step(RATE, input, |net, (x, teacher, offset)| {
            Loss::mean(squared_error(
                net.0.logits(x.clone()),
                teacher.forward(autocast(x)) + autocast(offset.0),
            ))
        });
        assert!(update.unwrap().applied);
        bare.step(|net| {
            squared_error(net.0.logits(x.clone()), teacher.forward(x) + offset.clone())
        });
    }
    assert_eq!(teacher.weight.dtype(), DType::F32);
    assert!(
        state(trainer.model())
            .iter()
            .all(|(_, data)| data.dtype() == DType::F32)
    );
    assert_named_within(&state(trainer.model()), &state(&bare.net), 0.01);
    assert_eq!(state(&trainer.model().1), state(&bare.net.1));
}

#[test]
fn what_cannot_be_computed_in_the_type_is_refused_with_its_cure() {
    let bf16 = TrainerConfig::new().with_compute_dtype(FloatDType::BF16);
    assert_error(
        bf16.init(wrap(wide(), 2), adam()),
        &["NdArray", "cannot compute in BF16"],
    );
    let w = Param::from_tensor(Tensor::ones([1], (&home(), DType::BF16)));
    assert_error(
        bf16.init(wrap(Scale { w }, 1), adam()),
        &["`w` is BF16", "f32 master"],
    );

    let mut trainer = in_type(FloatDType::BF16, Scale::new(1.0, &home()), adam());
    let forgetful = trainer.step(RATE, column(&[1., 1.]), |net, x| {
        Loss::mean((net.forward(x.clone()) + Tensor::ones([1, 1], &x.device())).mean())
    });
    assert_error(forgetful, &["in BF16", "`autocast(x)`"]);
    trainer.model_mut().set_devices(mixed(2)).unwrap();
    assert_error(
        trainer.step(RATE, column(&[1., 1.]), linear_loss(1.0)),
        &["NdArray"],
    );
}
