//! The oracle of a `Trainer`: its loop, written out on one device.

use burn::module::{ModuleVisitor, Param};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn_data_parallel::Exchange;

use super::{gradients, values};

pub(crate) const RATE: f64 = 0.01;

pub(crate) struct Bare<M> {
    pub(crate) net: M,
    pub(crate) optimizer: ModuleOptimizer,
    pub(crate) clip: f64,
}

impl<M: Module> Bare<M> {
    pub(crate) fn new(net: M, optimizer: ModuleOptimizer) -> Self {
        let clip = f64::INFINITY;
        Self {
            net,
            optimizer,
            clip,
        }
    }

    /// Gives the loss and the norm of its gradients.
    pub(crate) fn step(&mut self, loss: impl FnOnce(&M) -> Tensor<1>) -> [f64; 2] {
        struct Times(GradientsParams, f64);
        impl ModuleVisitor for Times {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                if let Some(grad) = self.0.remove::<D>(param.id) {
                    self.0.register(param.id, grad * self.1);
                }
            }
        }
        let loss = loss(&self.net);
        let grads = gradients(&self.net, loss.clone());
        let named = self.net.named_gradients(&grads).unwrap();
        let all = named.iter().flat_map(|(_, data)| data.iter::<f64>());
        let norm = all.map(|grad| grad * grad).sum::<f64>().sqrt();
        let mut clipped = Times(grads, (self.clip / norm).min(1.0));
        self.net.visit(&mut clipped);
        self.net = self.optimizer.step(RATE, self.net.clone(), clipped.0);
        [values(&loss)[0], norm]
    }
}
