//! Weights and gradients by name.

use burn::nn::{BatchNorm, LinearConfig, LinearLayout};
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_data_parallel::{Error, Exchange, NamedTensors};

use crate::common::*;

fn filled(mut named: NamedTensors, value: f32) -> NamedTensors {
    for (_, data) in named.iter_mut() {
        *data = TensorData::full(data.shape().clone(), value);
    }
    named
}

#[test]
fn names_are_record_paths_without_the_frozen_in_either_mode() {
    let mut net = Normed::<BatchNorm>::new(&home());
    net.norms.truncate(1);
    net.layers = vec![net.layers[0].clone(), net.layers[1].clone().freeze()];
    let model = wrap(net.clone(), 2);
    let parameters = net.named_parameters().unwrap();
    let names = [
        "layers.0.bias",
        "layers.0.weight",
        "norms.0.beta",
        "norms.0.gamma",
    ];
    assert!(parameters.names().eq(names));
    assert_eq!(model.named_parameters().unwrap(), parameters);
    assert_eq!(model.valid().named_parameters().unwrap(), parameters);
    let buffers = model.valid().named_buffers().unwrap();
    assert!(
        buffers
            .names()
            .eq(["norms.0.running_mean", "norms.0.running_var"])
    );
}

#[test]
fn setting_reaches_the_replicas_and_keeps_the_optimizers_state_valid() {
    let (mut model, mut bare) = (wrap(Mlp::new(&home()), 2), Mlp::new(&home()));
    let [mut optim, mut bare_optim] = [(); 2].map(|()| AdamConfig::new().init());
    for seed in 0..3 {
        let data = batch(5, seed, &home());
        let grads = model
            .par_backward(data.clone(), Mlp::mean_loss)
            .unwrap()
            .grads;
        let grads = model
            .gradients_from(&model.named_gradients(&grads).unwrap())
            .unwrap();
        model = optim.step(0.1, model, grads);
        let grads = gradients(&bare, bare.loss(data));
        bare = bare_optim.step(0.1, bare, grads);
        assert_same_state(&model, &bare);

        model.set_parameters(&filled(state(&bare), 0.5)).unwrap();
        let seen = model.par_each(|net, _, _| values(&net.head.weight)[0]);
        assert_eq!(seen.unwrap(), [0.5; 2]);
        model.set_parameters(&state(&bare)).unwrap();
    }
}

#[test]
fn setting_keeps_devices_types_modes_and_checkpointing() {
    let device = ndarray().autodiff().gradient_checkpointing();
    let mut net = Normed::<BatchNorm>::new(&device);
    net.norms[1] = net.norms[1].valid();
    let mut given = filled(state(&net), 0.25);
    given
        .iter_mut()
        .for_each(|(_, data)| *data = data.clone().convert_dtype(DType::F16));
    net.set_parameters(&given).unwrap();

    assert_eq!(state(&net), filled(state(&net), 0.25));
    let weight = net.layers[0].weight.val();
    assert_eq!((weight.device(), weight.dtype()), (ndarray(), DType::F32));
    assert_eq!(
        weight.gradient_checkpointing_strategy(),
        device.gradient_checkpointing_strategy()
    );
    assert!(weight.is_require_grad() && net.norms[0].training.is_enabled());
    assert!(!net.norms[1].gamma.is_autodiff() && !net.norms[1].training.is_enabled());
    assert!(net.train().norms[1].gamma.is_require_grad());
}

#[test]
fn setting_buffers_on_a_clone_leaves_the_original_alone() {
    let original = wrap(Normed::<BatchNorm>::new(&home()), 2);
    let (before, mut clone) = (state(&original), original.clone());
    clone.set_parameters(&filled(before.clone(), 3.0)).unwrap();
    assert_eq!(state(&clone), filled(before.clone(), 3.0));
    assert_eq!(state(&original), before);
}

#[test]
fn one_error_lists_every_problem_and_nothing_changes() {
    let mut model = wrap(Normed::<BatchNorm>::new(&home()), 2);
    let mut given = filled(state(&model), 1.0);
    model.layers[2] = model.layers[2].clone().freeze();
    let before = state(&model);
    let bias = given.remove("layers.0.bias").unwrap();
    given.insert("layers.0.bais", bias);
    given.insert("layers.0.weight", TensorData::zeros::<f32, _>([5, 4]));
    given.insert("norms.0.beta", TensorData::full([5], f32::NAN));
    given.insert("norms.0.gamma", TensorData::full([5], 1e300_f64));
    given.insert("norms.1.gamma", TensorData::full([5], 1_i32));
    given.insert("norms.1.running_var", TensorData::full([5], f32::INFINITY));
    given.remove("layers.2.bias");

    let words = [
        "`layers.0.bais` is unknown; the nearest known name is `layers.0.bias`",
        "`layers.0.bias` is missing",
        "`layers.0.weight` has shape [5, 4], not [4, 5]",
        "`layers.2.weight` is frozen",
        "`norms.0.beta` holds NaN",
        "`norms.0.gamma` holds values too large for F32",
        "`norms.1.gamma` has type I32",
        "`norms.1.running_var` holds NaN or infinite",
    ];
    let error = assert_error(model.set_parameters(&given), &words);
    assert!(matches!(error, Error::Mismatch { problems, .. } if problems.len() == 8));
    assert_eq!(state(&model), before);
}

#[test]
fn some_parameters_can_be_set_when_asked_for() {
    let mut net = Mlp::new(&flex());
    let mut expected = state(&net);
    let some = NamedTensors::from([("head.bias", TensorData::from([1_f32, 2., 3.]))]);
    assert_error(net.set_parameters(&some), &["`hidden.weight` is missing"]);
    net.set_some_parameters(&some).unwrap();
    expected.extend(some);
    assert_eq!(state(&net), expected);
}

#[test]
fn only_parameters_with_a_gradient_have_an_entry() {
    let net = Normed::<BatchNorm>::new(&home());
    let grads = gradients(&net, net.layers[0].forward(batch(2, 0, &home()).0).sum());
    let named = net.named_gradients(&grads).unwrap();
    assert!(named.names().eq(["layers.0.bias", "layers.0.weight"]));
    assert_eq!(named["layers.0.bias"], TensorData::from([2_f32; 5]));
    assert_eq!(net.gradients_from(&named).unwrap().len(), 2);
    assert_error(
        net.gradients_from(&net.named_buffers().unwrap()),
        &["running statistic"],
    );
}

#[test]
fn a_column_major_weight_has_the_shape_of_its_record() {
    let mut layer = LinearConfig::new(2, 3)
        .with_layout(LinearLayout::Col)
        .init(&home());
    let saved = TensorData::from([[1_f32, 2.], [3., 4.], [5., 6.]]);
    layer
        .set_some_parameters(&[("weight", saved.clone())].into())
        .unwrap();
    assert_values(&layer.weight.val(), &[1., 3., 5., 2., 4., 6.]);
    assert_eq!(layer.named_parameters().unwrap()["weight"], saved);
    assert_eq!(state(&layer).to_pytorch(&layer).unwrap()["weight"], saved);
}

#[test]
fn a_mean_is_weighted_and_lists_what_does_not_fit() {
    let part = |name: &str, values: &[f32]| NamedTensors::from([(name, TensorData::from(values))]);
    let (a, b, broken) = (part("w", &[1.]), part("w", &[5.]), part("w", &[f32::NAN]));
    let mean = NamedTensors::weighted_mean([(&broken, 0.0), (&a, 1.0), (&b, 3.0)]);
    assert_eq!(mean.unwrap(), part("w", &[4.]));

    let (renamed, longer) = (part("v", &[1.]), part("w", &[1., 2.]));
    let parts = [
        (&a, 1.0),
        (&renamed, 1.0),
        (&longer, 1.0),
        (&broken, 1.0),
        (&b, -1.0),
    ];
    let words = [
        "1 lacks `w`",
        "1 has `v`",
        "2 has `w` with shape [2]",
        "3 has `w` with NaN",
        "-1",
    ];
    assert_error(NamedTensors::weighted_mean(parts), &words);
    assert_error(NamedTensors::weighted_mean([]), &["at least one"]);
}

#[test]
fn clones_of_a_parameter_are_set_together_or_not_at_all() {
    let tied = Scale::new(1.0, &flex());
    let mut model = wrap((tied.clone(), tied).valid(), 2);
    let named = |names: &[&str]| {
        names
            .iter()
            .map(|name| (*name, TensorData::from([2.0_f32])))
            .collect()
    };
    assert_error(
        model.set_some_parameters(&named(&["0.w"])),
        &["`0.w` and `1.w`", "give both"],
    );
    assert_values(&model.0.w.val(), &[1.]);
    model.set_some_parameters(&named(&["0.w", "1.w"])).unwrap();
    assert_values(&(model.0.w.val() + model.1.w.val()), &[4.]);

    let frozen = Scale::new(1.0, &home()).freeze();
    assert_error(
        (frozen.clone(), frozen).set_some_parameters(&named(&["0.w"])),
        &["`0.w`"],
    );
}

#[test]
fn thousands_of_names_with_a_wrong_prefix_get_a_short_message_that_names_it() {
    let mut layers: Vec<_> = (0..3000).map(|_| Scale::new(1.0, &flex())).collect();
    let named = layers.named_parameters().unwrap();
    let prefixed = named
        .iter()
        .map(|(name, data)| (format!("net.{name}"), data.clone()));
    let error = assert_error(
        layers.set_parameters(&prefixed.collect()),
        &["prefix `net.`", "5988 more"],
    );
    assert!(error.to_string().len() < 2000);
}
