//! As a module, the wrapper is the module inside.

use burn::module::{Lora, ParamGroup};
use burn::nn::{BatchNorm, LinearConfig, LinearLayout, PositionalEncodingConfig};
use burn::optim::*;
use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn_data_parallel::{DataParallel, Exchange, Loss, NamedTensors};

use crate::common::*;

/// Checks the gradients of both training paths against those of `net` itself.
#[track_caller]
fn assert_trains_as_bare(net: Mlp, device: &Device) {
    let (model, data) = (wrap(net.clone(), 3), batch(7, 0, device));
    let step = model.par_backward(data.clone(), Mlp::mean_loss).unwrap();
    assert_gradients(&model, &step.grads, &net, net.loss(data.clone()));
    let logits = model.par_run(data.0.clone(), Mlp::logits).unwrap();
    let grads = gradients(&model, cross_entropy(logits, data.1.clone()));
    assert_gradients(&model, &grads, &net, net.loss(data));
}

#[test]
fn records_pass_between_wrapped_and_bare_models() {
    let trained = Normed::<BatchNorm>::new(&home());
    let _ = trained.loss(batch(6, 1, &home()));
    let trained = trained.valid();
    let blank = || Normed::<BatchNorm>::new(&flex()).valid();
    let x = batch(5, 0, &flex()).0;

    let wrapped = wrap(blank(), 2).load_record(trained.clone().into_record());
    let output = wrapped.par_run(x.clone(), |net, x| net.logits(x)).unwrap();
    assert_close(&output, &trained.logits(x.clone()));
    assert_close(
        &blank().load_record(wrapped.into_record()).logits(x),
        &output,
    );
}

#[test]
fn burn_store_writes_the_same_keys_and_loads_into_the_replicas() {
    fn saved(module: &impl Module) -> Vec<u8> {
        let mut store = SafetensorsStore::from_bytes(None);
        module.save_into(&mut store).unwrap();
        store.get_bytes().unwrap()
    }
    let net = Normed::<BatchNorm>::new(&flex());
    let [wrapped, bare] = [saved(&wrap(net.clone(), 2)), saved(&net)];
    let wrapped = NamedTensors::from_bytes(&wrapped).unwrap();
    assert_eq!(wrapped, NamedTensors::from_bytes(&bare).unwrap());
    assert!(wrapped.contains("norms.1.running_var"));

    let mut model = wrap(Scale::new(1.0, &flex()), 2);
    assert_values(&model.forward(column(&[1., 1.])), &[1., 1.]);
    let bytes = saved(&Scale::new(4.0, &flex()));
    model
        .load_from(&mut SafetensorsStore::from_bytes(Some(bytes)))
        .unwrap();
    assert_values(&model.forward(column(&[1., 1.])), &[4., 4.]);
}

#[test]
fn it_prints_and_counts_as_the_module_does_even_inside_another() {
    let (net, model) = (Mlp::new(&home()), wrap(Mlp::new(&home()), 2));
    assert_eq!(model.to_string(), net.to_string());
    assert_eq!(model.num_params(), net.num_params());
    let format = |module: &dyn burn::module::ModuleDisplay| module.format(Default::default());
    assert_eq!(format(&vec![model]), format(&vec![net]));
}

#[test]
fn groups_freeze_by_the_same_paths() {
    let group = || ParamGroup::from_predicate("hidden");
    let model = wrap(Mlp::new(&home()), 2).freeze_group(group());
    let step = model
        .par_backward(batch(4, 0, &home()), Mlp::mean_loss)
        .unwrap();
    let grads = model.named_gradients(&step.grads).unwrap();
    assert!(grads.names().eq(["head.bias", "head.weight"]));
    assert_trains_as_bare(Mlp::new(&home()).freeze_group(group()), &home());
}

#[test]
fn valid_and_train_switch_the_replicas_too() {
    let modes = |model: &DataParallel<Normed<BatchNorm>>| {
        let mode = |net: &Normed<BatchNorm>, _: usize, _: &Device| {
            (
                net.norms[0].training.is_enabled(),
                net.layers[0].weight.is_require_grad(),
            )
        };
        model.par_each(mode).unwrap()
    };
    let model = wrap(Normed::<BatchNorm>::new(&home()), 2);
    assert_eq!(modes(&model), [(true, true); 2]);
    assert_eq!(modes(&model.valid()), [(false, false); 2]);
    assert_eq!(modes(&model.valid().train()), [(true, true); 2]);
}

#[test]
fn fork_moves_the_home_and_not_the_replicas() {
    let model = DataParallel::new(Mlp::new(&home()), [flex(), flex()]).unwrap();
    let model = model.fork(&ndarray());
    let step = model
        .par_backward(batch(4, 0, &home()), Mlp::mean_loss)
        .unwrap();
    assert_eq!(model.replica_devices(), [flex(), flex()]);
    assert_eq!(step.loss.device(), ndarray());
    assert_eq!(
        step.grads.get::<2>(model.head.weight.id).unwrap().device(),
        ndarray()
    );
}

#[test]
fn lora_trains_its_adapters_only() {
    let mut model = wrap(Mlp::new(&home()), 2).apply_lora(Lora::new(2, 4.0));
    // One step, since one factor starts at zero and so hides the other's gradient.
    let step = model
        .par_backward(batch(5, 1, &home()), Mlp::mean_loss)
        .unwrap();
    assert!(
        model
            .named_gradients(&step.grads)
            .unwrap()
            .names()
            .all(|n| n.contains("lora"))
    );
    model = SgdConfig::new().init().step(0.5, model, step.grads);
    assert_trains_as_bare(model.into_inner(), &home());
}

#[test]
fn gradient_checkpointing_stays_on_in_the_replicas() {
    let device = home().gradient_checkpointing();
    assert_trains_as_bare(Mlp::new(&device), &device);

    // Running statistics and a constant tensor make the replica harder to build.
    let positions = PositionalEncodingConfig::new(4)
        .with_max_sequence_size(2)
        .init(&device);
    let model = wrap((Normed::<BatchNorm>::new(&device), positions), 2);
    let step = model.par_backward(batch(6, 0, &device), |(net, positions), (x, y)| {
        let strategy = net.layers[0].weight.gradient_checkpointing_strategy();
        assert_eq!(strategy, device.gradient_checkpointing_strategy());
        let x = positions.forward(x.unsqueeze_dim(1)).squeeze_dim(1);
        Loss::mean(net.loss((x, y)))
    });
    assert_eq!(step.unwrap().grads.len(), 10);
}

#[test]
fn column_major_weights_train_as_bare() {
    let column_major = |i, o| {
        LinearConfig::new(i, o)
            .with_layout(LinearLayout::Col)
            .init(&home())
    };
    let (hidden, head) = (column_major(4, 6), column_major(6, 3));
    assert_trains_as_bare(Mlp { hidden, head }, &home());
}

pub(crate) fn optimizers() -> Vec<ModuleOptimizer> {
    let muon = ParamGroup::from_predicate("weight");
    let clipping = burn::grad_clipping::GradientClippingConfig::Norm(0.1);
    vec![
        SgdConfig::new()
            .with_momentum(Some(momentum::MomentumConfig::new()))
            .init(),
        AdamConfig::new().with_grad_clipping(Some(clipping)).init(),
        AdamWConfig::new().init(),
        AdaGradConfig::new().init(),
        AdafactorConfig::new().init(),
        AdanConfig::new().init(),
        LambConfig::new().init(),
        LionConfig::new().init(),
        RmsPropConfig::new().init(),
        SgdConfig::new()
            .init()
            .with_group(muon, MuonConfig::new().build(), None),
    ]
}

#[test]
fn every_optimizer_ends_at_the_bare_weights() {
    for mut optim in optimizers() {
        let mut bare_optim = optim.clone();
        let (mut model, mut bare) = (wrap(Mlp::new(&home()), 2), Mlp::new(&home()));
        for seed in 0..3 {
            let data = batch(7, seed, &home());
            let step = model.par_backward(data.clone(), Mlp::mean_loss).unwrap();
            model = optim.step(0.01, model, step.grads);
            let grads = gradients(&bare, bare.loss(data));
            bare = bare_optim.step(0.01, bare, grads);
        }
        assert_same_state(&model, &bare);
    }
}

#[test]
fn lbfgs_ends_at_the_bare_weights() {
    let lbfgs = || LBFGSConfig::new().with_max_iter(3).init();
    let data = batch(7, 0, &home());
    let (model, _) = lbfgs().step(0.1, wrap(Mlp::new(&home()), 2), |model| {
        let step = model.par_backward(data.clone(), Mlp::mean_loss).unwrap();
        (step.loss.into_scalar(), step.grads)
    });
    let (bare, _) = lbfgs().step(0.1, Mlp::new(&home()), |bare| {
        let loss = bare.loss(data.clone());
        (loss.clone().into_scalar(), gradients(&bare, loss))
    });
    assert_same_state(&model, &bare);
}
