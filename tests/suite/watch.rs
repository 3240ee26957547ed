//! Snapshots of a model that something else owns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_data_parallel::{DataParallel, Exchange, Expose, Forward, Loss};

use crate::common::process::with_deadline;
use crate::common::*;

#[derive(Module, Debug, Expose)]
struct Counting {
    layers: Vec<Scale>,
    norm: BatchNorm,
    pub gain: f32,
    #[module(skip)]
    token: Arc<()>,
}

fn counting() -> DataParallel<Counting> {
    let net = Counting {
        layers: (0..8).map(|_| Scale::new(0.0, &home())).collect(),
        norm: BatchNormConfig::new(1).with_momentum(1.0).init(&home()),
        gain: 1.0,
        token: Arc::default(),
    };
    wrap(net, 2)
}

/// After step `n`, every weight and the running mean are `n`.
fn train_step(model: DataParallel<Counting>, n: u16) -> DataParallel<Counting> {
    let step = model.par_backward(column(&[f32::from(n); 4]), |net, x| {
        let _ = net.norm.forward(x.clone());
        let terms = net.layers.iter().map(|layer| layer.forward(x.ones_like()));
        Loss::mean(-Tensor::cat(terms.collect(), 1).sum_dim(1).mean())
    });
    SgdConfig::new()
        .init()
        .step(1.0, model.clone(), step.unwrap().grads)
}

#[test]
fn a_snapshot_is_never_half_an_update() {
    with_deadline(|| {
        let (model, done) = (counting(), AtomicBool::new(false));
        let watch = model.watch();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                drop((1..=150).fold(model, train_step));
                done.store(true, Ordering::Relaxed);
            });
            let mut last = 0;
            while !done.load(Ordering::Relaxed) {
                let snapshot = watch.clone().snapshot();
                let step = [snapshot.step as f64];
                assert_values(&snapshot.model.norm.running_mean.value(), &step);
                for layer in &snapshot.model.layers {
                    assert_values(&layer.w.val(), &step);
                }
                assert!(snapshot.step >= last);
                last = snapshot.step;
            }
        });
        assert_eq!(watch.snapshot().step, 150);
    });
}

#[test]
fn snapshots_are_independent_of_the_model_and_of_each_other() {
    let model = counting();
    let watch = model.watch();
    let early = watch.snapshot().model;
    drop(watch.snapshot().model.fork(&ndarray()));
    assert_eq!(watch.snapshot().model.devices(), [flex()]);
    assert_eq!(train_step(model, 1).devices(), [flex()]);
    assert_values(&early.norm.running_mean.value(), &[0.]);
}

#[test]
fn fields_show_and_only_optimizer_steps_count() {
    let mut model = counting().unfreeze();
    let (sibling, watch) = (model.clone(), model.watch());
    model.set_field("gain", 2.0_f32).unwrap();
    assert_eq!(watch.snapshot().model.gain, 2.0);
    model.gain = 3.0;
    let model = train_step(model, 1).unfreeze();
    drop(train_step(sibling, 1));
    drop(model.valid().load_record(counting().into_record()));

    let snapshot = watch.snapshot();
    assert_eq!((snapshot.step, snapshot.model.gain), (1, 3.0));
    assert_values(&snapshot.model.layers[0].w.val(), &[1.]);
}

#[test]
fn no_copy_is_kept_once_the_handles_are_gone() {
    let model = counting();
    let watch = model.watch();
    assert_eq!(Arc::strong_count(&model.token), 2);
    drop(watch);
    let model = train_step(model, 1);
    assert_eq!(Arc::strong_count(&model.token), 1);
}

#[test]
fn a_moving_average_made_by_a_clone_never_takes_the_watch_over() {
    let mut model = counting();
    let watch = model.watch();
    let mut average = model.clone();
    for n in 1..=5 {
        model = train_step(model, n);
        average = average.load_record(counting().into_record());
        drop(train_step(model.clone(), n));
    }
    drop(model);
    average
        .set_parameters(&counting().named_parameters().unwrap())
        .unwrap();
    let snapshot = watch.snapshot();
    assert_eq!(snapshot.step, 5);
    assert_values(&snapshot.model.layers[0].w.val(), &[5.]);
}

#[test]
fn every_way_of_setting_weights_or_buffers_shows() {
    use burn::store::{BurnpackStore, ModuleSnapshot};
    let mut model = counting();
    let watch = model.watch();
    let trained = |steps| (1..=steps).fold(counting(), train_step);
    let shows = |steps| assert_eq!(state(&watch.snapshot().model), state(&trained(steps)));

    model.set_parameters(&state(&trained(1))).unwrap();
    shows(1);
    model = model.clone().load_record(trained(2).into_record());
    shows(2);
    model = model.valid().train().load_record(trained(3).into_record());
    shows(3);
    let bytes = trained(4).into_record().into_bytes().unwrap();
    model
        .load_from(&mut BurnpackStore::from_bytes(Some(bytes)))
        .unwrap();
    shows(4);
    drop(train_step(model, 5));
    shows(5);
}

#[test]
fn calibration_shows_without_a_step() {
    let model = wrap(
        burn::module::RunningState::new(Tensor::<1>::zeros([1], &flex())),
        2,
    );
    let watch = model.watch();
    model
        .par_run(column(&[3., 3.]).without_autodiff(), |state, x| {
            state.update(x.max())
        })
        .unwrap();
    assert_values(&watch.snapshot().model.value(), &[3.]);
}
