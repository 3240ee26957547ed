//! What replicas see of the model, and what the model keeps of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig, DropoutConfig, Linear};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_data_parallel::{
    DataParallel, DataParallelConfig, Exchange, Forward, Loss, Rows, replicate,
};

use crate::common::*;

fn norm() -> BatchNorm {
    BatchNormConfig::new(1).init(&home())
}

#[test]
fn running_statistics_come_home_from_both_training_paths() {
    let x = column(&[0., 2., 10., 12.]);
    let [joined, separate] = [(); 2].map(|()| wrap_sharded(norm(), 2));
    joined.par_run(x.clone(), BatchNorm::forward).unwrap();
    separate
        .par_backward(x, |net, x| Loss::sum(net.forward(x).sum()))
        .unwrap();
    for model in [joined, separate] {
        assert_values(&model.running_mean.value(), &[0.6]);
        assert_values(&model.running_var.value(), &[1.0]);
        assert_eq!(model.devices(), [flex()]);
    }
}

#[test]
fn running_means_follow_one_device_over_uneven_shards_and_direct_calls() {
    let (model, bare) = (wrap(norm(), 2), norm());
    for seed in 0..4 {
        let x = pattern([5, 1], seed, &home()) * 10.0;
        let _ = bare.forward(x.clone());
        match seed {
            1 => drop(BatchNorm::forward(&model, x)),
            _ => drop(model.par_run(x, BatchNorm::forward).unwrap()),
        }
    }
    assert_close(&model.running_mean.value(), &bare.running_mean.value_sync());
}

#[test]
fn batch_norm_never_trains_on_one_row_alone() {
    let sizes = |model: &DataParallel<BatchNorm>, x: Tensor<2>| {
        let sizes = model.par_run(x, |_, x| Rows(vec![x.dims()[0]; x.dims()[0]]));
        sizes.unwrap().0
    };
    let (model, x) = (wrap_sharded(norm(), 4), column(&[1., 2., 3., 4., 5.]));
    assert_eq!(sizes(&model, x.clone()), [3, 3, 3, 2, 2]);
    assert_eq!(sizes(&model.valid(), x.without_autodiff()), [2, 2, 1, 1, 1]);
}

#[test]
fn a_frozen_batch_norm_keeps_its_statistics_to_the_bit() {
    let mut net = Normed::<BatchNorm>::new(&home());
    let _ = net.loss(batch(6, 3, &home()));
    net.norms = vec![net.norms[0].clone().freeze(), net.norms[1].valid()];
    let model = wrap(net.clone(), 3);
    let (before, data) = (model.named_buffers().unwrap(), batch(7, 0, &home()));
    let step = model.par_backward(data.clone(), |net, b| Loss::mean(net.loss(b)));
    assert_eq!(model.named_buffers().unwrap(), before);
    assert_gradients(&model, &step.unwrap().grads, &net, net.loss(data));
}

#[test]
fn replicating_leaves_the_originals_statistics_alone() {
    let original = norm();
    let replicas = replicate(&original, &[ndarray()]).unwrap();
    let _ = replicas[0].forward(column(&[4., 6.]).to_device(&ndarray()));
    assert_values(&replicas[0].running_mean.value_sync(), &[0.5]);
    assert_values(&original.running_mean.value_sync(), &[0.0]);
    assert_eq!(original.devices(), [flex()]);
}

#[test]
fn replicas_draw_their_own_dropout_masks() {
    let model = DataParallel::new(DropoutConfig::new(0.5).init(), [flex(), flex()]).unwrap();
    let y = model.par_run(Tensor::<2>::ones([2, 256], &home()), |net, x| {
        net.forward(x)
    });
    let y = values(&y.unwrap());
    assert_ne!(y[..256], y[256..]);
    assert!(y[256..].contains(&0.0) && y[256..].contains(&2.0));
}

#[test]
fn inference_copies_weights_once_and_again_after_a_write() {
    let config = DataParallelConfig::new().with_report(true);
    let mut model = config.init(Scale::new(1.0, &flex()), mixed(2)).unwrap();
    let x = Tensor::<2>::ones([2, 1], &flex());
    for _ in 0..10 {
        assert_values(&model.clone().forward(x.clone()), &[1., 1.]);
    }
    assert_eq!(model.take_report().unwrap().traffic[0].weight_bytes, 4);
    model.w = Param::from_data([2.0], &flex());
    assert_values(&model.forward(x), &[2., 2.]);
}

#[test]
fn steps_and_loads_reach_every_replica() {
    let seen = |model: &DataParallel<Scale>| model.par_each(|net, _, _| values(&net.w)).unwrap();
    let model = wrap(Scale::new(1.0, &home()), 2);
    let step = model.par_backward(column(&[1., 1.]), |n, x| Loss::sum(n.forward(x).sum()));
    let model = SgdConfig::new()
        .init()
        .step(0.25, model, step.unwrap().grads);
    assert_eq!(seen(&model), [[0.5]; 2]);
    let model = model.load_record(Scale::new(7.0, &flex()).into_record());
    assert_eq!(seen(&model), [[7.0]; 2]);
}

#[derive(Module, Debug)]
struct Everything {
    epochs: usize,
    table: Tensor<1>,
    layers: Vec<Linear>,
    ids: Param<Tensor<1, Int>>,
    #[module(skip)]
    calls: Arc<AtomicUsize>,
}

fn everything() -> DataParallel<Everything> {
    let net = Everything {
        epochs: 50,
        table: Tensor::ones([2], &home()),
        layers: vec![linear(2, 2, 0, &home()), linear(2, 2, 1, &home())],
        ids: Param::initialized(Default::default(), Tensor::arange(0..2, &home())),
        calls: Arc::default(),
    };
    wrap(net, 3)
}

#[test]
fn every_kind_of_tensor_is_on_the_replicas_device() {
    let model = everything();
    let seen = model.par_each(|net, index, device| (index, device.clone(), net.devices()));
    let expected = mixed(3).into_iter().enumerate();
    assert!(
        seen.unwrap()
            .into_iter()
            .eq(expected.map(|(i, d)| (i, d.clone(), vec![d])))
    );
    let placed = |net: &Everything, x: Tensor<2>| assert_eq!(net.devices(), [x.device()]);
    model.par_run(column(&[1., 2., 3.]), placed).unwrap();
}

#[test]
fn writes_to_plain_fields_and_constants_reach_every_replica() {
    let mut model = everything();
    let seen = |net: &Everything, _: usize, _: &Device| (net.epochs, values(&net.table)[0]);
    assert_eq!(model.par_each(seen).unwrap(), [(50, 1.0); 3]);
    model.epochs = 25;
    model.table = Tensor::zeros([2], &home());
    assert_eq!(model.par_each(seen).unwrap(), [(25, 0.0); 3]);
}

#[test]
fn clones_that_diverge_each_compute_with_their_own_values() {
    let (mut a, x) = (wrap(Scale::new(1.0, &flex()), 2), column(&[1., 1.]));
    assert_values(&a.forward(x.clone()), &[1., 1.]);
    let (original, mut b) = (a.clone(), a.clone());
    a.w = Param::from_data([2.0], &flex());
    b.w = Param::from_data([3.0], &flex());
    for (model, w) in [(&a, 2.), (&b, 3.), (&original, 1.), (&a, 2.)] {
        assert_values(&model.forward(x.clone()), &[w, w]);
    }
}

#[test]
fn state_behind_an_arc_is_seen_by_the_owner() {
    let model = everything();
    let count = |net: &Everything, x: Tensor<2>| {
        net.calls.fetch_add(x.dims()[0], Ordering::Relaxed);
    };
    model.par_run(column(&[0.; 7]), count).unwrap();
    model.valid().par_run(column(&[0.; 5]), count).unwrap();
    assert_eq!(model.calls.load(Ordering::Relaxed), 12);
}

#[test]
fn set_devices_moves_the_replicas_and_keeps_the_model() {
    let mut model = wrap(Scale::new(2.0, &flex()), 2);
    assert_values(&model.forward(column(&[1., 2.])), &[2., 4.]);
    model.set_devices([ndarray(), ndarray(), flex()]).unwrap();
    let seen = model.par_each(|net, _, _| net.w.device()).unwrap();
    assert_eq!(seen, [ndarray(), ndarray(), flex()]);
    assert_values(&model.into_inner().w.val(), &[2.]);
}
