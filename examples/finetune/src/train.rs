//! The training loop and the measure of its result.

use anyhow::Result;
use burn::prelude::*;
use burn_data_parallel::{DataParallel, Loss, Mean, Trainer, Update};
use rand::seq::SliceRandom;
use rand::{SeedableRng, rngs::StdRng};

use crate::batch::{Batch, Masker};
use crate::model::MaskedLm;

/// Enough rows for a steady figure, and few enough to be quick.
const MEASURED_ROWS: usize = 64;

/// What a run trains on, and for how long.
pub(crate) struct Course {
    pub(crate) rows: Vec<Vec<u32>>,
    pub(crate) masker: Masker,
    pub(crate) batch_size: usize,
    /// The batches of one update.
    pub(crate) accumulate: usize,
    pub(crate) steps: usize,
    pub(crate) rate: f64,
    /// The model's own device.
    pub(crate) home: Device,
}

impl Course {
    /// The same endless series in every run, so that a resumed one can find its place.
    pub(crate) fn batches(&self) -> impl Iterator<Item = Batch> {
        let (mut rng, mut unseen) = (StdRng::seed_from_u64(0), Vec::new());
        std::iter::repeat_with(move || {
            if unseen.is_empty() {
                unseen = self.rows.clone();
                unseen.shuffle(&mut rng);
            }
            let rows = unseen.split_off(unseen.len().saturating_sub(self.batch_size));
            self.masker.batch(&rows, &mut rng, &self.home)
        })
    }

    /// Makes the steps that `trainer` has yet to make, and calls `after_step` after each.
    pub(crate) fn train(
        &self,
        trainer: &mut Trainer<MaskedLm>,
        mut after_step: impl FnMut(&Trainer<MaskedLm>, Update<Vec<()>>) -> Result<()>,
    ) -> Result<()> {
        let first = trainer.steps() as usize;
        let mut batches = self.batches().skip(first * self.accumulate);
        for done in first..self.steps {
            let rate = self.rate * (1.0 - done as f64 / self.steps as f64);
            let batches = batches.by_ref().take(self.accumulate);
            let update =
                trainer.step_over(rate, batches, |net, batch| Loss::mean(batch.loss(net)))?;
            after_step(trainer, update)?;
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
