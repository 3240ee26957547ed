//! A tracked tensor from outside the closure's model gets its gradient, or the call fails.

use burn::prelude::*;
use burn_data_parallel::{DataParallel, Forward, Loss, Rows, Samples, Shared};

use crate::common::process::with_deadline;
use crate::common::*;

const CURE: &[&str] = &["outside the closure", "the closure's own model"];

fn leaf() -> Tensor<1> {
    Tensor::from_floats([3.0], &home()).require_grad()
}

fn near(tensor: Tensor<1>, x: &Tensor<2>) -> Tensor<1> {
    tensor.to_device(&x.device())
}

#[test]
fn the_captured_wrappers_weights_are_refused_and_never_deadlock() {
    with_deadline(|| {
        for devices in [mixed(2), vec![ndarray(); 2], vec![flex(); 4]] {
            let model = DataParallel::new(Mlp::wide(64, &home()), devices).unwrap();
            for _ in 0..10 {
                let step = model.par_backward(batch(64, 0, &home()), |net, (x, y)| {
                    let l2 = near(model.head.weight.val().square().sum(), &x);
                    Loss::mean(net.loss((x, y)) + l2)
                });
                assert_error(step, CURE);
            }
            let step = model
                .par_backward(batch(8, 0, &home()), Mlp::mean_loss)
                .unwrap();
            assert_gradients(
                &model,
                &step.grads,
                &*model,
                model.loss(batch(8, 0, &home())),
            );
        }
    });
}

#[test]
fn a_gathered_loss_that_reads_the_captured_wrapper_is_refused() {
    let (model, x) = (wrap(Scale::new(2.0, &home()), 2), column(&[1., 2.]));
    let step =
        model.par_backward_gathered(x.clone(), Scale::forward, |_, y| y.sum() * model.w.val());
    assert_error(step, CURE);
    let forward =
        |net: &Scale, x: Tensor<2>| net.forward(x.clone()) * near(model.w.val(), &x).unsqueeze();
    assert_error(
        model.par_backward_gathered(x, forward, |_, y| y.sum()),
        CURE,
    );
}

#[test]
fn a_tracked_tensor_in_any_input_or_field_is_refused() {
    let (model, x) = (wrap(Scale::new(2.0, &home()), 2), column(&[1., 2.]));
    let loss =
        |net: &Scale, x: Tensor<2>, other| Loss::mean(near(other, &x) * net.forward(x).mean());

    let input = (x.clone(), Rows(vec![leaf(), leaf()]));
    assert_error(
        model.par_backward(input, |net, (x, rows)| loss(net, x, rows[0].clone())),
        CURE,
    );
    let input = (x.clone(), Shared((Scale::new(1.0, &home()), leaf())));
    assert_error(
        model.par_backward(input, |net, (x, both)| loss(net, x, both.1.clone())),
        CURE,
    );
    let computed = leaf() * 2.0;
    assert_error(
        model.par_backward(x.clone(), |net, x| loss(net, x, computed.clone())),
        CURE,
    );
    let input = (x.clone(), Samples(vec![leaf(), leaf()]));
    let step = model.par_backward(input, |net, (x, each)| loss(net, x, each[0].clone()));
    assert_error(step, &["input.1.0", "tracked"]);

    let with_field = wrap((Scale::new(2.0, &home()), leaf()), 2);
    assert_error(
        with_field.par_backward(x, |net, x| loss(&net.0, x, net.1.clone())),
        CURE,
    );
}

#[test]
fn leaves_that_the_closure_makes_are_its_own() {
    for replicas in [1, 2] {
        let model = wrap(Scale::new(2.0, &home()), replicas);
        let step = model.par_backward(column(&[1., 2.]), |net, x| {
            Loss::sum(near(leaf(), &x) * net.forward(x.require_grad()).sum())
        });
        assert_values(&step.unwrap().grads.get::<1>(model.w.id).unwrap(), &[9.]);
    }
}

#[test]
fn a_tracked_plain_field_gets_its_gradient_from_every_joined_pass() {
    let field = leaf();
    let model = wrap((field.clone(), 1.0_f32), 2);
    for _ in 0..3 {
        let y = model.par_run(column(&[1., 2.]), |net, x| x * net.0.clone().unsqueeze());
        assert_values(&field.grad(&y.unwrap().sum().backward()).unwrap(), &[3.]);
    }
}
