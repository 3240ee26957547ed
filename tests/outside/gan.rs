//! A Wasserstein GAN whose two models are both wrapped. It learns to draw numbers near 2.

use burn::module::{ModuleMapper, Param};
use burn::nn::{Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_data_parallel::{DataParallel, Error, Loss, Shared, available_devices};

/// Keeps the critic's slope bounded.
struct Clip;

impl ModuleMapper for Clip {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|weight| weight.clamp(-0.1, 0.1).detach().require_grad())
    }
}

pub(crate) fn main() -> Result<(), Error> {
    let devices = available_devices();
    devices[0].seed(0);
    let device = devices[0].clone().autodiff();
    let wrap = || DataParallel::new(LinearConfig::new(1, 1).init(&device), devices.clone());
    let (mut generator, mut critic) = (wrap()?, wrap()?);
    let mut optim = SgdConfig::new().init();
    let around = |mean| Tensor::<2>::random([31, 1], Distribution::Normal(mean, 0.1), &device);

    for _ in 0..100 {
        let fake = generator.par_run(around(0.0), Linear::forward)?.detach();
        let step = critic.par_backward((around(2.0), fake), |critic, (real, fake)| {
            Loss::mean((critic.forward(fake) - critic.forward(real)).mean())
        })?;
        critic = optim.step(1.0, critic, step.grads).map(&mut Clip);

        let input = (around(0.0), Shared((*critic).clone()));
        let step = generator.par_backward(input, |generator, (noise, critic)| {
            Loss::mean(-critic.forward(generator.forward(noise)).mean())
        })?;
        generator = optim.step(0.5, generator, step.grads);
    }

    let drawn = generator.par_run(around(0.0), Linear::forward)?;
    let mean = drawn.mean().into_scalar::<f32>();
    println!("mean of the generated numbers {mean:.2}");
    assert!((mean - 2.0).abs() < 0.5);
    Ok(())
}
