//! Each of burn's optimizers, and a model that all of them can train.

use burn::module::Param;
use burn::optim::momentum::MomentumConfig;
use burn::optim::*;
use burn::prelude::*;
use burn::tensor::DType;
use burn_data_parallel::{Loss, autocast};

use super::{home, pattern};

/// The optimizers that go element by element, which sharded weights need.
pub(crate) fn elementwise() -> Vec<(&'static str, ModuleOptimizer)> {
    let momentum = Some(MomentumConfig::new());
    vec![
        ("SGD", SgdConfig::new().init()),
        ("momentum", SgdConfig::new().with_momentum(momentum).init()),
        ("Adam", AdamConfig::new().init()),
        ("AdamW", AdamWConfig::new().init()),
        ("AdaGrad", AdaGradConfig::new().init()),
        ("RMSProp", RmsPropConfig::new().init()),
        ("Lion", LionConfig::new().init()),
        ("Adan", AdanConfig::new().init()),
    ]
}

pub(crate) fn all() -> Vec<(&'static str, ModuleOptimizer)> {
    let whole = vec![
        ("Muon", MuonConfig::new().init()),
        ("LAMB", LambConfig::new().init()),
        ("Adafactor", AdafactorConfig::new().init()),
    ];
    [elementwise(), whole].concat()
}

/// Plain gradient descent, which first shows each parameter's learning rate and device to a closure that may panic.
#[derive(Clone)]
struct Watched<F>(F);

pub(crate) fn watched_descent(
    watch: impl Fn(f64, Device) + Clone + Send + Sync + 'static,
) -> ModuleOptimizer {
    Watched(watch).into()
}

impl<F: Fn(f64, Device) + Clone + Send + Sync + 'static> Optimizer for Watched<F> {
    type State<const D: usize> = ();

    fn step<const D: usize>(
        &self,
        lr: f64,
        tensor: Tensor<D>,
        grad: Tensor<D>,
        _: Option<()>,
    ) -> (Tensor<D>, Option<()>) {
        (self.0)(lr, tensor.device());
        (tensor - grad * lr, None)
    }

    fn to_device<const D: usize>((): (), _: &Device) {}
}

/// One matrix, which is large enough to be sharded.
#[derive(Module, Debug)]
pub(crate) struct Matrix {
    pub(crate) weight: Param<Tensor<2>>,
}

impl Matrix {
    pub(crate) const SHAPE: [usize; 2] = [8, 512];

    pub(crate) fn new(dtype: DType) -> Self {
        let weight = (pattern(Self::SHAPE, 1, &home()) * 0.2 + 1.0).cast(dtype);
        Self {
            weight: Param::from_tensor(weight.detach()),
        }
    }

    /// Every element has a gradient that is far from zero, so rounding flips no sign.
    pub(crate) fn loss(&self, x: Tensor<1>) -> Tensor<1> {
        let weight = self.weight.val();
        (weight.clone().square().mean_dim(1).sum() * autocast(x).cast(weight.dtype())).mean() * 64.0
    }

    pub(crate) fn mean_loss(&self, x: Tensor<1>) -> Loss {
        Loss::mean(self.loss(x))
    }
}

pub(crate) fn two_rows() -> Tensor<1> {
    Tensor::ones([2], &home())
}
