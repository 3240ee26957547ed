//! A hand-written loop with gradient accumulation and a validation pass.

use burn::nn::loss::{MseLoss, Reduction};
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsAccumulator};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_data_parallel::{DataParallel, Error, Loss, Mean, available_devices};

#[derive(Module, Debug)]
struct Regressor {
    layer: Linear,
}

impl Regressor {
    fn error(&self, (x, y): (Tensor<2>, Tensor<2>)) -> Tensor<1> {
        MseLoss::new().forward(self.layer.forward(x), y, Reduction::Mean)
    }
}

fn batch(device: &Device) -> (Tensor<2>, Tensor<2>) {
    let x = Tensor::random([15, 3], Distribution::Normal(0.0, 1.0), device);
    (x.clone(), x.sum_dim(1))
}

pub(crate) fn main() -> Result<(), Error> {
    let devices = available_devices();
    devices[0].seed(0);
    let device = devices[0].clone();
    let training = device.clone().autodiff();
    let layer = LinearConfig::new(3, 1).init(&training);
    let mut model = DataParallel::new(Regressor { layer }, devices)?;
    let (mut optim, mut sum) = (AdamConfig::new().init(), GradientsAccumulator::new());

    for iteration in 1..=160 {
        let step = model.par_backward(batch(&training), |net, b| Loss::mean(net.error(b)))?;
        sum.accumulate(&model, step.grads);
        if iteration % 2 == 0 {
            model = optim.step(0.1, model, sum.grads());
        }
    }

    let validation = model.valid();
    let Mean(error) = validation.par_run(batch(&device), |net, b| Mean(net.error(b)))?;
    let error = error.into_scalar::<f32>();
    println!("validation error {error:.4}");
    assert!(error < 0.1);
    Ok(())
}
