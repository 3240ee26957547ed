//! `with_ema`, beside an average that is kept by hand.

use burn::tensor::FloatDType;
use burn_data_parallel::{NamedTensors, ProcessGroup, autocast};

use super::checkpoint::scratch;
use super::*;

type Net = (Mlp, Normed<SyncBatchNorm>);

const DECAY: f64 = 0.75;

/// With `poison` the update is skipped.
fn step(trainer: &mut Trainer<Net>, poison: f32) -> bool {
    let batch = batch(6, trainer.attempts() as usize, &home());
    let loss = |net: &Net, (x, y): (_, Tensor<1, Int>)| {
        Loss::mean(
            (net.0.loss((autocast(Tensor::clone(&x)), y.clone())) + net.1.loss((autocast(x), y)))
                + poison,
        )
    };
    trainer.step(0.3, batch, loss).unwrap().applied
}

/// With the frozen layers too.
fn state(net: &Net) -> NamedTensors {
    crate::common::state(&net.clone().unfreeze())
}

fn fold(average: &NamedTensors, weights: &NamedTensors) -> NamedTensors {
    let fold = |(name, old): (&String, &TensorData)| {
        let new = old
            .iter::<f64>()
            .zip(weights[name].iter::<f64>())
            .map(|(old, new)| DECAY * old + (1.0 - DECAY) * new);
        (
            name.to_owned(),
            TensorData::new(new.collect(), old.shape().clone()),
        )
    };
    average.iter().map(fold).collect()
}

#[test]
fn it_follows_the_weights_through_skips_freezes_and_new_devices() {
    let model = wrap((wide(), Normed::new(&home())), 2);
    let mut trainer = TrainerConfig::new()
        .with_ema(DECAY)
        .init(model, sgd_with_momentum())
        .unwrap();
    let mut expected = state(trainer.model());
    for round in 0..7 {
        assert_named_within(&state(&trainer.ema().unwrap()), &expected, 1e-6);
        let model = trainer.model_mut();
        match round {
            3 => model.set_devices(mixed(3)).unwrap(),
            4 => model.0.hidden = model.0.hidden.clone().freeze(),
            _ => {}
        }
        if step(&mut trainer, if round == 2 { f32::NAN } else { 0.0 }) {
            expected = fold(&expected, &state(trainer.model()));
        }
    }
    assert_eq!([trainer.steps(), trainer.attempts()], [6, 7]);
    assert!(!trainer.ema().unwrap().0.head.weight.device().is_autodiff());
}

#[test]
fn it_is_of_the_f32_weights_resumes_and_is_there_for_one_process_alone() {
    let (_folder, path) = scratch();
    let config = TrainerConfig::new().with_compute_dtype(FloatDType::BF16);
    let start = |group: &ProcessGroup| {
        let model = DataParallelConfig::new()
            .with_group(group)
            .init((wide(), Normed::new(&home())), vec![flex(); 2]);
        config
            .clone()
            .with_ema(DECAY)
            .init(model.unwrap(), sgd_with_momentum())
            .unwrap()
    };
    for size in [1, 2] {
        ProcessGroup::threads(size, |group| {
            let (mut first, mut second) = (start(&group), start(&group));
            let mut expected = state(first.model());
            for _ in 0..3 {
                first.save(&path).unwrap();
                assert!(step(&mut first, 0.0));
                expected = fold(&expected, &state(first.model()));
            }
            second.load(&path).unwrap();
            step(&mut second, 0.0);
            if group.rank() + 1 == size {
                assert_named_within(&state(&first.ema().unwrap()), &expected, 1e-6);
                assert_eq!(state(&second.ema().unwrap()), state(&first.ema().unwrap()));
            }
        });
    }
}

#[test]
fn it_needs_its_option_and_a_decay_below_one() {
    assert!(trainer(wide(), 1, adam()).ema().is_none());
    for decay in [1.0, -0.1, f64::NAN] {
        assert_error(
            TrainerConfig::new()
                .with_ema(decay)
                .init(wrap(wide(), 1), adam()),
            &["with_ema"],
        );
    }
}
