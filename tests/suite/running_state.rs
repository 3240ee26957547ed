//! Running state that follows a rule of the user's own.

use std::cell::Cell;

use burn::module::RunningState;
use burn::prelude::*;
use burn::tensor::DType;
use burn_data_parallel::{DataParallel, DataParallelConfig, Loss, Reduce, Rows, all_reduce};

use crate::common::process::with_deadline;
use crate::common::*;

type State = RunningState<Tensor<1>>;

fn start(values: &[f32], device: &Device) -> State {
    RunningState::new(Tensor::from_data(values, device))
}

fn observe(lowest: &State, seen: Tensor<1>) {
    lowest.update(lowest.value_sync().min_pair(seen));
}

#[test]
fn one_replica_ends_as_the_bare_module_does_with_or_without_autodiff() {
    for device in [home(), flex(), ndarray()] {
        for replica in mixed(2) {
            for (first, rows, last) in [
                (f32::INFINITY, [3., 4.], 3.),
                (1e9, [3., 4.], 3.),
                (0., [-3., 4.], -3.),
            ] {
                let model = DataParallel::new(start(&[first], &device), [replica.clone()]).unwrap();
                let x = Tensor::<1>::from_floats(rows, &device);
                model
                    .par_run(x, |lowest, x| observe(lowest, x.min()))
                    .unwrap();
                assert_eq!(values(&model.value()), [last]);
            }
        }
    }
}

#[test]
fn one_replica_may_change_the_shape_of_its_state_and_two_must_agree_on_it() {
    let keep =
        |queue: &State, x: Tensor<1>| queue.update(Tensor::cat(vec![queue.value_sync(), x], 0));
    let x = Tensor::<1>::from_floats([1., 2., 3.], &flex());
    let model = DataParallel::new(start(&[0.], &flex()), [ndarray()]).unwrap();
    (0..2).for_each(|_| model.par_run(x.clone(), keep).unwrap());
    assert_values(&model.value(), &[0., 1., 2., 3., 1., 2., 3.]);
    let model = wrap_sharded(start(&[0.], &flex()), 2);
    assert_error(model.par_run(x, keep), &["running state", "[3]", "[2]"]);
    assert_values(&model.value(), &[0.]);
}

#[test]
fn state_that_is_untouched_or_agreed_on_comes_back_bit_for_bit() {
    let odd = [f32::INFINITY, f32::NEG_INFINITY, -0.0, 0.1, 1e-45, f32::MAX];
    let bits = |state: &State| state.value().into_data().into_bytes().to_vec();
    for config in [shard_statistics(), shard_statistics().with_micro_batch(2)] {
        for device in [home(), flex()] {
            let net = [
                start(&odd, &device),
                start(&[7.; 6], &device),
                start(&[0.], &device),
            ];
            let model = config.init(net, mixed(3)).unwrap();
            let x = Tensor::<1, Int>::arange(0..11, &device).float();
            let touch = |net: &[State; 3], x: Tensor<1>| {
                net[1].update(Tensor::from_data(odd, &x.device()));
                net[2].update(x.mean());
            };
            model.par_run(x, touch).unwrap();
            let expected = bits(&start(&odd, &flex()));
            assert!(bits(&model[0]) == expected && bits(&model[1]) == expected);
            assert_values(&model[2].value(), &[5.]);
        }
    }
}

#[test]
fn inference_that_touches_no_state_sends_none_back() {
    let config = DataParallelConfig::new().with_report(true);
    let model = config.init(start(&[1., 2.], &flex()), mixed(2)).unwrap();
    model
        .par_run(column(&[1., 2.]).without_autodiff(), |_, _| ())
        .unwrap();
    assert_eq!(model.take_report().unwrap().traffic[0].statistic_bytes, 8);
}

#[test]
fn all_reduce_makes_a_minimum_and_a_codebook_exact_also_with_idle_replicas() {
    for replicas in [2, 3, 6] {
        let model = wrap(start(&[0.], &flex()), replicas);
        let x = Tensor::<1>::from_floats([-1., -2., -8., -3.], &flex());
        model
            .par_run(x, |lowest, x| {
                observe(lowest, all_reduce(x.min(), Reduce::Min))
            })
            .unwrap();
        assert_eq!(values(&model.value()), [-8.]);

        let model = wrap(
            (start(&[0., 0.], &home()), Scale::new(1.0, &home())),
            replicas,
        );
        let codes = Tensor::<2>::from_floats([[1., 0.], [1., 0.], [1., 0.], [0., 1.]], &home());
        let step = model.par_backward(codes, |(counts, scale), codes| {
            let seen = all_reduce(codes.sum_dim(0).squeeze_dim(0) * scale.w.val(), Reduce::Sum);
            assert!(seen.is_autodiff() && !seen.is_tracked());
            counts.update(counts.value_sync() * 0.5 + seen * 0.5);
            Loss::mean(scale.w.val() * 1.0)
        });
        step.unwrap();
        assert_eq!(values(&model.0.value()), [1.5, 0.5]);
    }
}

#[test]
fn all_reduce_is_the_tensor_itself_outside_and_keeps_types_and_nan_inside() {
    let x = Tensor::<1>::from_floats([1., 2.], &home()).require_grad();
    assert!(all_reduce(x, Reduce::Max).is_tracked());
    let model = DataParallel::new(1.0_f32, vec![flex(); 3]).unwrap();
    let seen = model.par_each(|_, index, device| {
        let own = [index as f32, if index == 1 { f32::NAN } else { 0.0 }];
        let all = all_reduce(
            Tensor::<1>::from_data(own, (device, DType::F16)),
            Reduce::Max,
        );
        (all.dtype(), format!("{:?}", values(&all)))
    });
    assert_eq!(
        seen.unwrap(),
        vec![(DType::F16, "[2.0, NaN]".to_owned()); 3]
    );
}

#[test]
fn replicas_that_call_all_reduce_unequally_get_an_error() {
    with_deadline(|| {
        let model = wrap_sharded((start(&[0.], &home()), Scale::new(1.0, &home())), 2);
        let calls = |list: &[(usize, Reduce)], device: &Device| {
            for &(len, op) in list {
                let _ = all_reduce(Tensor::<1>::ones([len], device), op);
            }
        };
        let sum = (1, Reduce::Sum);
        for other in [
            vec![],
            vec![sum; 2],
            vec![(2, Reduce::Sum)],
            vec![(1, Reduce::Min)],
        ] {
            let step = model.par_backward(
                Rows(vec![vec![sum], vec![], other, vec![]]),
                |(state, scale), lists| {
                    state.update(state.value() + 1.0);
                    calls(&lists[0], &scale.w.device());
                    Loss::mean(scale.w.val() * 1.0)
                },
            );
            assert_error(step, &["`all_reduce`", "the same calls"]);
            assert_eq!(values(&model.0.value()), [0.]);
        }
        let model = DataParallelConfig::new()
            .with_micro_batch(1)
            .init(1.0_f32, mixed(2))
            .unwrap();
        let output = model.par_run(column(&[1.; 4]), |_, x| all_reduce(x, Reduce::Sum));
        assert_error(output, &["`all_reduce`", "`with_micro_batch`"]);
    });
}

#[test]
fn a_gathered_loss_goes_on_from_the_state_that_the_replicas_left() {
    let model = wrap((start(&[1.], &home()), Scale::new(1.0, &home())), 2);
    let step = model.par_backward_gathered(
        column(&[1., 2.]),
        |(state, scale), x| {
            state.update(state.value_sync() + 1.0);
            x * scale.w.val().unsqueeze()
        },
        |(state, _), y| {
            state.update(state.value_sync() * 10.0);
            y.sum()
        },
    );
    step.unwrap();
    assert_eq!(values(&model.0.value()), [20.]);
}

#[derive(Module, Debug)]
struct Dial {
    scale: Scale,
    table: Option<Tensor<1>>,
    #[module(skip)]
    setting: Cell<u32>,
}

#[test]
fn a_cell_that_is_set_between_two_calls_reaches_every_replica() {
    for table in [None, Some(Tensor::ones([2], &flex()))] {
        let (scale, setting) = (Scale::new(1.0, &flex()), Cell::new(1));
        let model = wrap(
            Dial {
                scale,
                table,
                setting,
            },
            2,
        );
        for setting in [1, 5, 5, 2] {
            model.setting.set(setting);
            let seen = model.par_run(Rows(vec![(); 4]), |net, _| Rows(vec![net.setting.get(); 2]));
            assert_eq!(seen.unwrap().0, [setting; 4]);
        }
    }
}

#[test]
fn state_that_grows_does_so_beside_plain_tensors_and_under_a_gathered_loss() {
    let grow = |queue: &State| queue.update(queue.value_sync().repeat_dim(0, 2));
    let net = (
        start(&[1.], &home()),
        Scale::new(1.0, &home()),
        column(&[0.]),
    );
    let model = DataParallel::new(net, [ndarray()]).unwrap();
    for _ in 0..2 {
        let step = model.par_backward_gathered(
            column(&[1.]),
            |net, _| grow(&net.0),
            |net, ()| {
                grow(&net.0);
                net.1.w.val() * 1.0
            },
        );
        step.unwrap();
    }
    assert_eq!(model.0.value().dims(), [16]);
}
