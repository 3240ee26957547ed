//! A second model, brought along with `Shared`.

use burn::nn::BatchNorm;
use burn::prelude::*;
use burn_data_parallel::{Loss, Rows, Shared};

use crate::common::*;

#[test]
fn distillation_equals_one_device() {
    let teacher = Normed::<BatchNorm>::new(&home()).valid();
    let (student, bare, (x, _)) = (
        wrap(Mlp::new(&home()), 3),
        Mlp::new(&home()),
        batch(7, 0, &home()),
    );
    let step = student.par_backward((x.clone(), Shared(teacher.clone())), |net, (x, teacher)| {
        assert_eq!(teacher.devices(), [x.device()]);
        Loss::mean(squared_error(net.logits(x.clone()), teacher.logits(x)))
    });
    let oracle = squared_error(bare.logits(x.clone()), teacher.logits(x));
    assert_gradients(&student, &step.unwrap().grads, &bare, oracle);
    assert_eq!(teacher.devices(), [flex()]);
}

#[test]
fn a_generators_gradient_flows_through_the_critic_but_not_into_it() {
    let critic = wrap(Mlp::new(&home()), 2);
    let (generator, bare) = (wrap(linear(4, 4, 9, &home()), 3), linear(4, 4, 9, &home()));
    let (noise, labels) = batch(7, 0, &home());
    let oracle = || critic.loss((bare.forward(noise.clone()), labels.clone()));

    let input = (noise.clone(), labels.clone(), Shared(critic.clone()));
    let step = generator.par_backward(input.clone(), |net, (noise, labels, critic)| {
        critic.mean_loss((net.forward(noise), labels))
    });
    assert_gradients(&generator, &step.unwrap().grads, &bare, oracle());

    let logits = generator.par_run(input, |net, (noise, _, critic)| {
        critic.logits(net.forward(noise))
    });
    let mut grads = cross_entropy(logits.unwrap(), labels.clone()).backward();
    assert!(critic.head.weight.grad(&grads).is_none());
    let grads = burn::optim::GradientsParams::from_module(&mut grads, &generator);
    assert_gradients(&generator, &grads, &bare, oracle());
}

#[test]
fn a_shared_model_in_training_mode_keeps_its_statistics_and_gets_two_rows() {
    let critic = Normed::<BatchNorm>::new(&home());
    let (before, generator) = (state(&critic), wrap_sharded(linear(4, 4, 9, &home()), 4));
    let input = (batch(5, 0, &home()), Shared(critic.clone()));
    let step = generator.par_backward(input, |net, ((noise, labels), critic)| {
        assert!(critic.norms[0].training.is_enabled());
        let [rows, _] = noise.dims();
        Loss::mean(critic.loss((net.forward(noise), labels))).with_output(Rows(vec![rows; rows]))
    });
    assert_eq!(*step.unwrap().output, [3, 3, 3, 2, 2]);
    assert_eq!(state(&critic), before);
    assert_eq!(critic.devices(), [flex()]);
}
