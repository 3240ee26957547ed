//! Losses and gradients with known right answers.

use burn::module::Param;
use burn::optim::{SgdConfig, decay::WeightDecayConfig};
use burn::prelude::*;
use burn_data_parallel::{DataParallel, Error, Forward, Loss, Mean, Rows, Step};

use crate::common::*;

fn unit(replicas: usize) -> DataParallel<Scale> {
    wrap(Scale::new(1.0, &home()), replicas)
}

#[track_caller]
fn assert_step<O>(model: &Scale, step: &Step<O>, loss: f64, gradient: f64) {
    assert_values(&step.loss, &[loss]);
    assert_values(&step.grads.get::<1>(model.w.id).unwrap(), &[gradient]);
}

#[test]
fn a_mean_over_uneven_shards_is_not_a_mean_of_means() {
    let (model, x) = (unit(2), column(&[1., 2., 3., 4., 5.]));
    let loss = |net: &Scale, x| Loss::mean(net.forward(x).square().mean());
    assert_step(
        &model,
        &model.par_backward(x.clone(), loss).unwrap(),
        11.,
        22.,
    );

    let loss = model.forward(x).square().mean();
    assert_values(&loss, &[11.]);
    assert_values(&model.w.grad(&loss.backward()).unwrap(), &[22.]);
}

#[test]
fn a_summed_loss_is_not_divided_by_the_devices() {
    for replicas in 1..=4 {
        let model = unit(replicas);
        let step = model.par_backward(column(&[1., 2., 3., 4.]), |net, x| {
            Loss::sum(net.forward(x).sum())
        });
        assert_step(&model, &step.unwrap(), 10., 10.);
    }
}

/// Each number is a token's loss, and 0 is padding. The count is given in both ways.
fn token_steps<const N: usize>(model: &DataParallel<Scale>, rows: [[f32; N]; 2]) -> [Step; 2] {
    [true, false].map(|as_number| {
        let step = model.par_backward(Tensor::<2>::from_data(rows, &home()), |net, x| {
            let count = x.clone().greater_elem(0.0).float().sum();
            let loss = net.forward(x).sum() / count.clone();
            match as_number {
                true => Loss::mean_over(loss, count.into_scalar::<f32>() as usize),
                false => Loss::weighted(loss, count),
            }
        });
        step.unwrap()
    })
}

#[test]
fn token_losses_are_weighted_by_real_tokens() {
    let model = unit(2);
    for step in token_steps(&model, [[1., 1., 1.], [5., 0., 0.]]) {
        assert_step(&model, &step, 2., 2.);
    }
}

#[test]
fn a_shard_of_padding_is_left_out_although_its_mean_is_nan() {
    let model = unit(2);
    for step in token_steps(&model, [[1., 3.], [0., 0.]]) {
        assert_step(&model, &step, 2., 2.);
    }
}

#[test]
fn a_batch_of_padding_has_no_loss_and_no_gradients() {
    for step in token_steps(&unit(2), [[0.; 2]; 2]) {
        assert_values(&step.loss, &[0.]);
        assert!(step.grads.is_empty());
    }
}

#[test]
fn class_weights_weight_the_shards() {
    let model = unit(2);
    let batch = (column(&[2., 2., 4., 4.]), column(&[1., 1., 3., 3.]));
    let step = model.par_backward(batch, |net, (x, weights)| {
        let total = weights.clone().sum();
        Loss::weighted((net.forward(x) * weights).sum() / total.clone(), total)
    });
    assert_step(&model, &step.unwrap(), 3.5, 3.5);
}

#[test]
fn a_parameter_that_no_shard_uses_is_not_decayed() {
    let model = wrap([1.0, 1.0].map(|w| Scale::new(w, &home())), 2);
    let x = column(&[1., 2.]);
    let separate = model.par_backward(x.clone(), |net, x| Loss::sum(net[0].forward(x).sum()));
    let joined = model.par_run(x, |net, x| net[0].forward(x)).unwrap().sum();
    for grads in [separate.unwrap().grads, gradients(&model, joined)] {
        assert_eq!(grads.len(), 1);
        let decay = SgdConfig::new().with_weight_decay(Some(WeightDecayConfig::new(0.1)));
        let updated = decay.init().step(0.1, model.clone(), grads);
        assert_eq!(values(&updated[1].w.val()), [1.0]);
    }
}

#[test]
fn a_parameter_that_one_shard_uses_gets_that_shards_part() {
    let experts = || [2.0, 3.0].map(|w| Scale::new(w, &home()));
    for replicas in [2, 4] {
        let model = wrap(experts(), replicas);
        let batch = (column(&[1., 2., 3., 4.]), Rows(vec![0, 0, 1, 1]));
        let step = model.par_backward(batch, |net, (x, expert)| {
            Loss::mean(net[expert[0]].forward(x).mean())
        });
        let grads = step.unwrap().grads;
        assert_values(&grads.get::<1>(model[0].w.id).unwrap(), &[0.75]);
        assert_values(&grads.get::<1>(model[1].w.id).unwrap(), &[1.75]);
    }
}

#[test]
fn a_frozen_parameter_gets_no_gradient() {
    let layers = (Scale::new(2.0, &home()).freeze(), Scale::new(3.0, &home()));
    let model = wrap(layers, 2);
    let step = model.par_backward(column(&[1., 2.]), |(a, b), x| {
        Loss::sum(b.forward(a.forward(x)).sum())
    });
    let step = step.unwrap();
    assert_step(&model.1, &step, 18., 6.);
    assert_eq!(step.grads.len(), 1);
}

#[derive(Module, Debug)]
struct Tied {
    encode: Param<Tensor<1>>,
    decode: Param<Tensor<1>>,
}

#[test]
fn a_parameter_in_two_fields_serves_inference_but_is_not_trained() {
    let w = Param::from_data([2.0], &home());
    let model = wrap(
        Tied {
            encode: w.clone(),
            decode: w,
        },
        2,
    );
    let run = |net: &Tied, x: Tensor<2>| x * (net.encode.val() * net.decode.val()).unsqueeze();
    let x = column(&[1., 2.]);
    assert_values(&model.valid().par_run(x.clone(), run).unwrap(), &[4., 8.]);

    let paths = ["`encode`", "`decode`"];
    assert_error(model.par_run(x.clone(), run), &paths);
    assert_error(
        model.par_backward(x, |n, x| Loss::sum(run(n, x).sum())),
        &paths,
    );
}

#[test]
fn a_contrastive_loss_sees_the_whole_batch() {
    let model = unit(2);
    let contrast = |z: Tensor<2>| {
        cross_entropy(
            z.clone().matmul(z.transpose()),
            Tensor::arange(0..4, &home()),
        )
    };
    let x = column(&[1.; 4]);
    assert_values(&contrast(model.forward(x.clone())), &[4f64.ln()]);
    let step = model.par_backward_gathered(x, Scale::forward, |_, z| contrast(z));
    assert_values(&step.unwrap().loss, &[4f64.ln()]);
}

#[test]
fn a_gathered_loss_trains_the_parameters_that_it_uses_itself() {
    let net = || (Mlp::new(&home()), Scale::new(0.7, &home()));
    let loss = |net: &(Mlp, Scale), z: Tensor<2>| {
        let z = net
            .0
            .hidden
            .forward(Tensor::cat(vec![z.clone(), z.narrow(1, 0, 1)], 1));
        let scores = net.1.forward(z.clone().matmul(z.transpose()));
        cross_entropy(scores, Tensor::arange(0..5, &home()))
    };
    let (model, bare, (x, _)) = (wrap(net(), 3), net(), batch(5, 0, &home()));
    let step = model.par_backward_gathered(x.clone(), |net, x| net.0.logits(x), loss);
    let oracle = loss(&bare, bare.0.logits(x));
    assert_gradients(&model, &step.unwrap().grads, &bare, oracle);
}

#[test]
fn an_input_gets_its_gradient_through_forward() {
    let model = wrap(Scale::new(3.0, &home()), 2);
    let x = column(&[1., 2., 3.]).detach().require_grad();
    for _ in 0..2 {
        let grads = model.forward(x.clone()).square().sum().backward();
        assert_values(&x.grad(&grads).unwrap(), &[18., 36., 54.]);
    }
}

#[test]
fn passes_can_repeat_and_overlap_without_an_update() {
    let (model, x) = (unit(2), column(&[1., 2., 3.]));
    for _ in 0..2 {
        let grads = model.forward(x.clone()).sum().backward();
        assert_values(&model.w.grad(&grads).unwrap(), &[6.]);
        let step = model.par_backward(x.clone(), |net, x| Loss::sum(net.forward(x).sum()));
        assert_step(&model, &step.unwrap(), 6., 6.);
    }
    let both = model.forward(model.forward(x.clone())).sum() + model.forward(x).sum();
    assert_values(&model.w.grad(&both.backward()).unwrap(), &[18.]);
}

#[test]
fn outputs_of_a_training_call_are_gathered_and_detached() {
    let step = unit(2).par_backward(column(&[1., 2., 6.]), |net, x| {
        let y = net.forward(x);
        Loss::mean(y.clone().mean()).with_output((y.clone(), Mean(y.mean())))
    });
    let (y, Mean(mean)) = step.unwrap().output;
    assert_values(&y, &[1., 2., 6.]);
    assert_values(&mean, &[3.]);
    assert!(!y.is_tracked() && !mean.is_tracked());
}

#[test]
fn losses_that_cannot_be_combined_are_errors() {
    let (model, x) = (unit(2), column(&[1., 2., 3.]));
    let fails = |loss: &(dyn Fn(Tensor<2>) -> Loss + Sync), words| {
        assert_error(
            model.par_backward(x.clone(), |net, x| loss(net.forward(x))),
            words,
        )
    };
    let mean_or_sum = |y: Tensor<2>| match y.dims()[0] {
        2 => Loss::mean(y.mean()),
        _ => Loss::sum(y.sum()),
    };
    fails(&mean_or_sum, &["`Loss::sum`", "mean"]);
    fails(
        &|y| Loss::mean(y.flatten(0, 1)),
        &["2 elements", "`mean()`"],
    );
    fails(
        &|y| Loss::mean(y.detach().mean()),
        &["no trainable parameter"],
    );
    fails(
        &|y| Loss::weighted(y.clone().mean(), -y.sum()),
        &["weight is -3"],
    );

    let detached = model.par_backward_gathered(x, Scale::forward, |_, y| y.detach().sum());
    assert_error(detached, &["no trainable parameter"]);
}

#[test]
fn training_without_autodiff_says_to_call_train() {
    let model = unit(2).valid();
    let step = model.par_backward(column(&[1., 2.]), |net, x| Loss::sum(net.forward(x).sum()));
    assert!(matches!(
        assert_error(step, &["`train()`"]),
        Error::NotTraining
    ));
}
