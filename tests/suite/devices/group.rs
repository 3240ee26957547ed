//! A group of threads, each of which has all the devices.

use burn::nn::Linear;
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn_data_parallel::{DataParallelConfig, Loss, ProcessGroup, TrainerConfig};

use super::{listed, setups};
use crate::common::*;

const WIDE: usize = 72;

fn layers(device: &Device) -> Vec<Linear> {
    (0..3)
        .map(|seed| linear(WIDE, WIDE, seed, device))
        .collect()
}

fn loss(layers: &[Linear], x: Tensor<2>) -> Tensor<1> {
    let y = layers
        .iter()
        .fold(x, |x, layer| (layer.forward(x) * 0.5).tanh());
    (y - 0.5).square().mean()
}

#[test]
fn a_group_trains_with_overlap_as_the_bare_module_does() {
    // A group takes no workers.
    if listed()
        .iter()
        .any(|device| format!("{device:?}").contains("Remote"))
    {
        return;
    }
    let setup = setups().swap_remove(0);
    let all = |device: &Device| pattern([2 * setup.rows(), WIDE], 9, device);
    let mut bare = layers(&home());
    for _ in 0..3 {
        let grads = gradients(&bare, loss(&bare, all(&home())));
        bare = SgdConfig::new().init().step(0.5, bare, grads);
    }
    let states = ProcessGroup::threads(2, |group| {
        let config = DataParallelConfig::new()
            .with_group(&group)
            .with_bucket_bytes(4 * WIDE * WIDE);
        let model = setup.wrap_with(config, layers);
        let mut trainer = TrainerConfig::new()
            .init(model, SgdConfig::new().init())
            .unwrap();
        for _ in 0..3 {
            let own = all(&setup.home).narrow(0, group.rank() * setup.rows(), setup.rows());
            trainer
                .step(0.5, own, |net, x| Loss::mean(loss(net, x)))
                .unwrap();
        }
        state(trainer.model())
    });
    assert_eq!(states[0], states[1]);
    assert_named_within(&states[0], &state(&bare), 1e-4);
}
