//! The training loop and the measure of its result.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::Result;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::prelude::*;
use burn_data_parallel::{Loader, LoaderConfig, Loss, Trainer, Update};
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

/// The masks follow from the rows and their order. So each epoch has others, and a resumed run has the same.
impl Batcher<Vec<u32>, Batch> for Masker {
    fn batch(&self, rows: Vec<Vec<u32>>, device: &Device) -> Batch {
        let mut seed = DefaultHasher::new();
        rows.hash(&mut seed);
        Masker::batch(
            self,
            &rows,
            &mut StdRng::seed_from_u64(seed.finish()),
            device,
        )
    }
}

impl Course {
    pub(crate) fn loader(&self) -> Result<Loader<Batch>> {
        let config = LoaderConfig::new(self.batch_size.saturating_mul(self.accumulate))
            .with_piece(self.batch_size);
        Ok(config.with_shuffle(0).init(
            InMemDataset::new(self.rows.clone()),
            self.masker,
            &self.home,
        )?)
    }

    /// Makes the updates that `trainer` has yet to make, and calls `after_step` after each.
    pub(crate) fn train(
        &self,
        trainer: &mut Trainer<MaskedLm>,
        mut after_step: impl FnMut(&Trainer<MaskedLm>, Update<Vec<()>>) -> Result<()>,
    ) -> Result<()> {
        for batches in self
            .loader()?
            .updates(trainer.attempts()..self.steps as u64)
        {
            let rate = self.rate * (1.0 - trainer.attempts() as f64 / self.steps as f64);
            let update = trainer.step_over(rate, batches?, loss)?;
            after_step(trainer, update)?;
        }
        Ok(())
    }

    /// The loss on the first rows of the text, under masks of its own that never change.
    pub(crate) fn measure(&self, trainer: &Trainer<MaskedLm>) -> Result<f64> {
        let rows = &self.rows[..self.rows.len().min(MEASURED_ROWS)];
        let batch = Masker::batch(
            &self.masker,
            rows,
            &mut StdRng::seed_from_u64(1),
            &self.home,
        );
        Ok(trainer.evaluate([batch], loss)?.loss)
    }
}

fn loss(net: &MaskedLm, batch: Batch) -> Loss {
    Loss::mean(batch.loss(net))
}
