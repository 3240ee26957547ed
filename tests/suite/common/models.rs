//! Small models whose weights are the same on every run.

use burn::module::Param;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear};
use burn::prelude::*;
use burn_data_parallel::{Forward, Loss, SyncBatchNorm, autocast};

use super::pattern;

pub(crate) fn linear(inputs: usize, outputs: usize, seed: usize, device: &Device) -> Linear {
    Linear {
        weight: Param::from_tensor(
            pattern([inputs, outputs], seed, device)
                .mul_scalar(0.5)
                .detach(),
        ),
        bias: Some(Param::from_tensor(pattern([outputs], seed + 50, device))),
    }
}

/// `rows` inputs of 4 features, and their classes out of 3.
pub(crate) fn batch(rows: usize, seed: usize, device: &Device) -> (Tensor<2>, Tensor<1, Int>) {
    let classes: Vec<_> = (0..rows)
        .map(|row| ((row * row + seed) % 3) as i32)
        .collect();
    let classes = Tensor::from_data(classes.as_slice(), device);
    (pattern([rows, 4], seed, device), classes)
}

pub(crate) fn cross_entropy(logits: Tensor<2>, classes: Tensor<1, Int>) -> Tensor<1> {
    let criterion = CrossEntropyLossConfig::new().init(&logits.device());
    criterion.forward(logits, classes)
}

pub(crate) fn squared_error<const D: usize>(a: Tensor<D>, b: Tensor<D>) -> Tensor<1> {
    (a - b).square().mean()
}

/// y = w * x.
#[derive(Module, Debug)]
pub(crate) struct Scale {
    pub(crate) w: Param<Tensor<1>>,
}

impl Scale {
    pub(crate) fn new(w: f32, device: &Device) -> Self {
        let w = Param::from_data([w], device);
        Self { w }
    }
}

impl Forward<Tensor<2>> for Scale {
    type Output = Tensor<2>;

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        autocast(x) * self.w.val().unsqueeze()
    }
}

/// A classifier for `batch`.
#[derive(Module, Debug)]
pub(crate) struct Mlp {
    pub(crate) hidden: Linear,
    pub(crate) head: Linear,
}

impl Mlp {
    pub(crate) fn new(device: &Device) -> Self {
        Self::wide(6, device)
    }

    pub(crate) fn wide(width: usize, device: &Device) -> Self {
        Self {
            hidden: linear(4, width, 1, device),
            head: linear(width, 3, 2, device),
        }
    }

    pub(crate) fn logits(&self, x: Tensor<2>) -> Tensor<2> {
        self.head.forward(self.hidden.forward(autocast(x)).tanh())
    }

    pub(crate) fn loss(&self, (x, y): (Tensor<2>, Tensor<1, Int>)) -> Tensor<1> {
        cross_entropy(self.logits(x), y)
    }

    pub(crate) fn mean_loss(&self, batch: (Tensor<2>, Tensor<1, Int>)) -> Loss {
        Loss::mean(self.loss(batch))
    }
}

/// A classifier for `batch` with two batch norms, which are plain or synchronised.
#[derive(Module, Debug)]
pub(crate) struct Normed<N: Module> {
    pub(crate) layers: Vec<Linear>,
    pub(crate) norms: Vec<N>,
}

impl<N: Module + From<BatchNorm>> Normed<N> {
    pub(crate) fn new(device: &Device) -> Self {
        let norm = || BatchNormConfig::new(5).init(device).into();
        let layers = [(4, 5), (5, 5), (5, 3)].into_iter().enumerate();
        Self {
            layers: (layers.map(|(seed, (i, o))| linear(i, o, seed, device))).collect(),
            norms: vec![norm(), norm()],
        }
    }
}

impl<N: Module> Normed<N> {
    fn run(&self, mut x: Tensor<2>, norm: fn(&N, Tensor<2>) -> Tensor<2>) -> Tensor<2> {
        for (layer, state) in self.layers.iter().zip(&self.norms) {
            x = norm(state, layer.forward(autocast(x))).tanh();
        }
        self.layers[2].forward(x)
    }
}

macro_rules! normed {
    ($($Norm:ty),*) => {$(
        impl Normed<$Norm> {
            pub(crate) fn logits(&self, x: Tensor<2>) -> Tensor<2> {
                self.run(x, <$Norm>::forward)
            }

            pub(crate) fn loss(&self, (x, y): (Tensor<2>, Tensor<1, Int>)) -> Tensor<1> {
                cross_entropy(self.logits(x), y)
            }
        }
    )*};
}

normed!(BatchNorm, SyncBatchNorm);
