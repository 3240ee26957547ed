//! Models that were written without this crate in mind: Swin, GPT and ResNet from `bunsen`.

use bunsen::kits::gpts::nanochat::{NanoChatGpt, NanoChatGptContractConfig};
use bunsen::kits::images::resnet::{ResNet, ResNetContractConfig};
use bunsen::kits::images::swin::v2::{
    LayerConfig, SwinTransformerV2, SwinTransformerV2ContractConfig,
};
use bunsen::prelude::ModuleInit;
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_data_parallel::{DataParallel, DataParallelConfig, Error, Loss};

fn loss<const D: usize>(logits: Tensor<D>) -> Loss<Tensor<D>> {
    Loss::mean((logits.clone() - 1.0).square().mean()).with_output(logits)
}

fn main() -> Result<(), Error> {
    let (device, devices) = (Device::flex().autodiff(), || vec![Device::flex(); 2]);
    let images = |side| Tensor::<4>::random([5, 3, side, side], Distribution::Default, &device);

    let layers = [2, 4].map(|num_heads| LayerConfig {
        depth: 2,
        num_heads,
    });
    let swin: SwinTransformerV2 =
        SwinTransformerV2ContractConfig::new([16, 16], 2, 3, 4, 8, layers.into())
            .with_window_size(2)
            .with_drop_path_rate(0.0)
            .init(&device);
    DataParallel::new(swin, devices())?
        .par_verify_backward(images(16), |net, x| loss(net.forward(x)))?;

    let gpt: NanoChatGpt = NanoChatGptContractConfig::new()
        .with_vocab_size(32)
        .with_n_embed(36)
        .with_n_layer(2)
        .init(&device);
    let tokens = Tensor::<1, Int>::arange(0..30, &device).reshape([5, 6]);
    DataParallel::new(gpt, devices())?
        .par_verify_backward(tokens, |net, x| loss(net.forward(x, &mut None)))?;

    let resnet: ResNet = ResNetContractConfig::new(vec![1; 4], 4).init(&device);
    let model = DataParallel::new(resnet.clone(), devices())?;
    (model.valid()).par_verify(images(32).without_autodiff(), |net, x| net.forward(x))?;
    model.par_verify_backward(images(32), |net, x| loss(net.forward(x)))?;

    let error = DataParallelConfig::new()
        .with_shard_statistics(true)
        .init(resnet, devices())?
        .par_verify_backward(images(32), |net, x| loss(net.forward(x)))
        .unwrap_err();
    assert!(error.to_string().contains("BatchNorm"), "{error}");
    println!("All give one device's answer. Of ResNet on shard statistics it says: {error}");
    Ok(())
}
