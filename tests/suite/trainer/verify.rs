//! `Trainer::verify`, on models of the shapes that are trained in bf16.

use burn::nn::conv::Conv2dConfig;
use burn::nn::{
    BatchNormConfig, Embedding, LayerNorm, LayerNormConfig, Linear, RotaryEncoding,
    RotaryEncodingConfig,
};
use burn::tensor::activation::{gelu, silu, softmax};
use burn::tensor::{DType, FloatDType};
use burn_data_parallel::{DataParallel, Forward, autocast};

use super::*;

fn bf16<M: NotWrapped>(net: M) -> Trainer<M> {
    let model = DataParallelConfig::new()
        .init(net, vec![flex(); 2])
        .unwrap();
    TrainerConfig::new()
        .with_compute_dtype(FloatDType::BF16)
        .init(model, adam())
        .unwrap()
}

fn layer(inputs: usize, outputs: usize, seed: usize) -> Linear {
    let mut layer = linear(inputs, outputs, seed, &home());
    layer.weight = layer.weight.map(|all| {
        (all * (2.0 / (inputs as f64).sqrt()))
            .detach()
            .require_grad()
    });
    layer
}

const WIDTH: usize = 16;

#[derive(Module, Debug)]
struct Gpt {
    words: Embedding,
    rotary: RotaryEncoding,
    blocks: Vec<(LayerNorm, Vec<Linear>)>,
}

impl Gpt {
    fn loss(&self, tokens: Tensor<2, Int>) -> Loss {
        let ([rows, len], device) = (tokens.dims(), tokens.device());
        let turn = |x: Tensor<3>| autocast(self.rotary.forward(x.cast(DType::F32)));
        let future = Tensor::<3, Bool>::tril_mask([rows, len, len], 0, &device);
        let x = self
            .blocks
            .iter()
            .fold(self.words.forward(tokens.clone()), |x, (norm, layers)| {
                let [q, k, v] = [0, 1, 2].map(|at| layers[at].forward(norm.forward(x.clone())));
                let scores =
                    (turn(q).matmul(turn(k).transpose()) / 4.0).mask_fill(future.clone(), -1e4);
                let x = x + softmax(scores, 2).matmul(v);
                layers[4].forward(gelu(layers[3].forward(x.clone()))) + x
            });
        let logits = x
            .matmul(self.words.weight.val().transpose().unsqueeze())
            .flatten(0, 1);
        let criterion = nn::loss::CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![0]));
        Loss::cross_entropy(
            &criterion.init(&device),
            logits,
            tokens.roll_dim(1, 1).flatten(0, 1),
        )
    }
}

#[test]
fn a_gpt_with_rotary_positions_passes_and_nothing_changes() {
    let block = |at: usize| {
        (
            LayerNormConfig::new(WIDTH).init(&home()),
            (0..5)
                .map(|seed| layer(WIDTH, WIDTH, 5 * at + seed))
                .collect(),
        )
    };
    let mut trainer = bf16(Gpt {
        words: Embedding {
            weight: layer(23, WIDTH, 40).weight,
        },
        rotary: RotaryEncodingConfig::new(12, WIDTH).init(&home()),
        blocks: (0..2).map(block).collect(),
    });
    let tokens = (pattern([5, 12], 0, &home()).abs() * 22.0).int();
    assert!(
        trainer
            .step(RATE, tokens.clone(), Gpt::loss)
            .unwrap()
            .applied
    );
    let before = state(trainer.model());
    trainer.verify(tokens, Gpt::loss).unwrap();
    assert_eq!((trainer.steps(), state(trainer.model())), (1, before));
}

#[test]
fn a_convolutional_model_with_batch_norm_passes() {
    let conv = |channels: [usize; 2], seed| {
        let mut conv = Conv2dConfig::new(channels, [3, 3])
            .with_bias(false)
            .init(&home());
        conv.weight = Param::from_tensor(
            (pattern([channels[1], channels[0], 3, 3], seed, &home()) * 0.3).detach(),
        );
        conv
    };
    let norm = || BatchNormConfig::new(4).init(&home());
    let net = (
        (conv([2, 4], 1), norm()),
        (conv([4, 4], 2), SyncBatchNorm::from(norm())),
        layer(36, 3, 3),
    );
    let trainer = bf16(net);
    let verdict = trainer.verify(
        (pattern([6, 2, 7, 7], 0, &home()), batch(6, 0, &home()).1),
        |(first, second, head), (x, y)| {
            let x = silu(first.1.forward(first.0.forward(autocast(x))));
            let logits =
                head.forward(silu(second.1.forward(second.0.forward(x))).flatten::<2>(1, 3));
            Loss::mean(cross_entropy(logits.cast(DType::F32), y))
        },
    );
    verdict.unwrap();
    assert_eq!(state(&trainer.model().0.1), state(&norm()));
}

/// A denoiser's loss. Its `frequencies` turn each timestep into angles.
fn denoising(
    layers: &[Linear; 3],
    frequencies: Tensor<1>,
    (x, noise, steps): (Tensor<2>, Tensor<2>, Tensor<2>),
) -> Loss {
    let signal = (steps.clone() * (1.5 / 4096.0)).cos();
    let noisy = x * signal.clone() + noise.clone() * (1.0_f32 - signal.square()).sqrt();
    let angles = steps * frequencies.cast(DType::F32).unsqueeze();
    let time = layers[0].forward(autocast(Tensor::cat(
        vec![angles.clone().sin(), angles.cos()],
        1,
    )));
    let guess = layers[2].forward(silu(layers[1].forward(autocast(noisy)) + time));
    Loss::mean((guess.cast(DType::F32) - noise).square().mean())
}

#[test]
fn a_diffusion_model_passes_unless_its_frequencies_are_a_frozen_parameter() {
    let layers = || {
        [
            layer(8, WIDTH, 1),
            layer(4, WIDTH, 2).freeze(),
            layer(WIDTH, 4, 3),
        ]
    };
    let frequencies = Tensor::<1>::from_floats([0.987, 0.31, 0.1, 0.031], &home());
    let steps = column(&[4095., 999., 3., 2500., 4000.]);
    let data = (
        pattern([5, 4], 0, &home()),
        pattern([5, 4], 1, &home()),
        steps,
    );
    let trainer = bf16((layers(), frequencies.clone()));
    trainer
        .verify(data.clone(), |(layers, own), batch| {
            denoising(layers, own.clone(), batch)
        })
        .unwrap();

    let trainer = bf16((layers(), Param::from_tensor(frequencies).freeze()));
    let verdict = trainer.verify(data, |(layers, own), batch| {
        denoising(layers, own.val(), batch)
    });
    assert_error(verdict, &["frozen parameter `1`", "plain `Tensor` field"]);
}

#[test]
fn rounding_and_mistakes_that_show_in_f32_have_their_own_causes() {
    let (trainer, x) = (
        bf16(Scale::new(1.0, &home())),
        column(&[997., 999., 995., 993.]),
    );
    let rounded = |net: &Scale, x: Tensor<2>| {
        Loss::mean(net.forward(autocast(x).sin()).cast(DType::F32).mean())
    };
    assert_error(
        trainer.verify(x.clone(), rounded),
        &["`loss`", "rounding in BF16"],
    );
    let as_mean = |net: &Scale, x| Loss::mean(net.forward(x).cast(DType::F32).sum());
    assert_error(
        trainer.verify(x.clone(), as_mean),
        &["a sum declared as a mean"],
    );

    // The first loss scales overflow, which is no difference.
    let model = DataParallel::new(Scale::new(1.0, &home()), vec![flex(); 2]).unwrap();
    let trainer = TrainerConfig::new()
        .with_compute_dtype(FloatDType::F16)
        .init(model, adam())
        .unwrap();
    trainer
        .verify(x, |net, x| {
            Loss::mean(net.forward(x).cast(DType::F32).mean())
        })
        .unwrap();
}
