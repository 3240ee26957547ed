//! Snapshots of a model that something else owns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_data_parallel::{DataParallel, Expose, Forward, Loss};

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
