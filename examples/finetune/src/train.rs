//! The training loop and the measure of its result.

use anyhow::Result;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn_data_parallel::{DataParallel, Loss, Mean, ShardedOptimizer};
use rand::seq::SliceRandom;
use rand::{SeedableRng, rngs::StdRng};

use crate::batch::Masker;
use crate::model::MaskedLm;

/// Enough rows for a steady figure, and few enough to be quick.
const MEASURED_ROWS: usize = 64;

pub(crate) struct Trainer {
    pub(crate) rows: Vec<Vec<u32>>,
    pub(crate) masker: Masker,
    pub(crate) batch_size: usize,
    pub(crate) rate: f64,
    /// The model's own device.
    pub(crate) home: Device,
}

impl Trainer {
    /// Makes `steps` optimizer steps, and tells `on_loss` the loss of each.
    pub(crate) fn train(
        &self,
        model: &mut DataParallel<MaskedLm>,
        steps: usize,
        mut on_loss: impl FnMut(f32),
    ) -> Result<()> {
        let mut optim = ShardedOptimizer::new(AdamWConfig::new().init());
        let mut rng = StdRng::seed_from_u64(0);
        let mut unseen = Vec::new();
        for done in 0..steps {
            if unseen.is_empty() {
                unseen = self.rows.clone();
                unseen.shuffle(&mut rng);
            }
            let rows = unseen.split_off(unseen.len().saturating_sub(self.batch_size));
            let batch = self.masker.batch(&rows, &mut rng, &self.home);
            let step = model.par_backward(batch, |net, batch| Loss::mean(batch.loss(net)))?;
            let rate = self.rate * (1.0 - done as f64 / steps as f64);
            optim.step(rate, model, step.grads)?;
            on_loss(step.loss.into_scalar());
        }
        Ok(())
    }

    /// The loss on the first rows of the text, under masks of its own that never change.
    pub(crate) fn measure(&self, model: &DataParallel<MaskedLm>) -> Result<f32> {
        let rows = &self.rows[..self.rows.len().min(MEASURED_ROWS)];
        let home = self.home.clone().without_autodiff();
        let batch = (self.masker).batch(rows, &mut StdRng::seed_from_u64(1), &home);
        let Mean(loss) = (model.valid()).par_run(batch, |net, batch| Mean(batch.loss(net)))?;
        Ok(loss.into_scalar())
    }
}
