//! Models that are not f32.

use burn::module::Param;
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn_data_parallel::{DataParallel, Forward, Loss};

use super::listed;
use crate::common::*;

/// Four replicas on those of the listed devices that have `dtype`, and on the CPU if none has.
fn model(dtype: DType) -> (DataParallel<Scale>, impl Fn(&[f64]) -> Tensor<2>) {
    let mut devices = listed();
    devices.retain(|device| device.supports_dtype(dtype));
    devices.push(flex());
    let device = devices[0].clone().autodiff();
    let tensor = move |values: &[f64]| Tensor::<1>::from_data(values, (&device, dtype));
    let net = Scale {
        w: Param::from_tensor(tensor(&[1.0])),
    };
    let model = DataParallel::new(net, devices.into_iter().cycle().take(4)).unwrap();
    (model, move |values| tensor(values).unsqueeze_dim(1))
}

#[test]
fn models_keep_their_types() {
    for dtype in [DType::F16, DType::BF16, DType::F64] {
        let (model, column) = model(dtype);
        let x = column(&[1., 2., 3., 4., 5.]);
        let step = model.par_backward(x.clone(), |net, x| {
            Loss::mean(net.forward(x).square().mean())
        });
        let step = step.unwrap();
        let grad = step.grads.get::<1>(model.w.id).unwrap();
        assert_within(
            &[values(&step.loss)[0], values(&grad)[0]],
            &[11., 22.],
            1e-2,
        );
        let model = SgdConfig::new().init().step(0.01, model, step.grads);
        let types = [
            step.loss.dtype(),
            grad.dtype(),
            model.w.dtype(),
            model.forward(x).dtype(),
        ];
        assert_eq!(types, [dtype; 4]);
    }
}

#[test]
fn f64_loses_no_digits() {
    let (model, column) = model(DType::F64);
    let step = model.par_backward(column(&[1.0 + 1e-12; 5]), |n, x| {
        Loss::mean(n.forward(x).mean())
    });
    let step = step.unwrap();
    let grad = step.grads.get::<1>(model.w.id).unwrap();
    assert_within(
        &[values(&step.loss)[0], values(&grad)[0]],
        &[1.0 + 1e-12; 2],
        1e-14,
    );
}

#[test]
fn half_precision_gradients_are_summed_without_overflow() {
    let (model, column) = model(DType::F16);
    let gradient = |x: &[f64], loss: fn(Tensor<1>) -> Loss| {
        let step = model
            .par_backward(column(x), |net, x| loss(net.forward(x).sum()))
            .unwrap();
        values(&step.grads.get::<1>(model.w.id).unwrap())
    };
    // The largest f16 is 65,504.
    assert_within(
        &gradient(&[6e4; 4], |loss| Loss::mean_over(loss, 1000)),
        &[6e4],
        1e-3,
    );
    for x in [
        [4e4, 4e4, -4e4, 8e3],
        [8e3, 4e4, -4e4, 4e4],
        [4e4, -4e4, 4e4, 8e3],
    ] {
        assert_within(&gradient(&x, Loss::sum), &[4.8e4], 2e-3);
    }
}
