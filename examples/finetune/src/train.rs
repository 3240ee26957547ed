//! What a run trains on, and the measure of its result.

use std::path::Path;

use anyhow::{Error, Result};
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::prelude::*;
use burn_data_parallel::{Loader, LoaderConfig, Loss, Run, RunConfig, Trainer};

use crate::batch::{Batch, Masker};
use crate::model::MaskedLm;

/// The loss is measured on this many rows, which are enough for a steady figure and few enough to be quick.
const MEASURED_ROWS: usize = 64;

/// What a run trains on, and for how long.
pub(crate) struct Course {
    pub(crate) rows: Vec<Vec<u32>>,
    pub(crate) masker: Masker,
    pub(crate) batch_size: usize,
    /// The batches of one update.
    pub(crate) accumulate: usize,
    pub(crate) steps: usize,
    pub(crate) save_every: u64,
    pub(crate) rate: f64,
    /// The model's own device.
    pub(crate) home: Device,
}

impl Course {
    pub(crate) fn loader(&self) -> Result<Loader<Batch>> {
        let config = LoaderConfig::new(self.batch_size.saturating_mul(self.accumulate))
            .with_piece(self.batch_size);
        Ok(config.with_shuffle(0).init_seeded(
            InMemDataset::new(self.rows.clone()),
            self.masker,
            &self.home,
        )?)
    }

    /// A new run, or the one that has its checkpoints in `folder`.
    pub(crate) fn start(
        &self,
        trainer: Trainer<MaskedLm>,
        folder: &Path,
    ) -> Result<Run<MaskedLm, Batch>> {
        let schedule = LinearLrSchedulerConfig::new(self.rate, 0.0, self.steps.max(1));
        let schedule = schedule.init().map_err(Error::msg)?;
        let config = RunConfig::new(folder)
            .with_updates(self.steps as u64)
            .with_save_every(self.save_every);
        Ok(config.init(trainer, self.loader()?, schedule)?)
    }

    /// The loss on the first rows of the text, under masks that never change.
    pub(crate) fn measure(&self, run: &Run<MaskedLm, Batch>) -> Result<f64> {
        let rows = self.rows.iter().take(MEASURED_ROWS).cloned().collect();
        let loader = LoaderConfig::new(MEASURED_ROWS).init_seeded(
            InMemDataset::new(rows),
            self.masker,
            &self.home,
        )?;
        Ok(run.evaluate(&loader, loss)?.loss)
    }
}

pub(crate) fn loss(net: &MaskedLm, batch: Batch) -> Loss {
    Loss::mean(batch.loss(net))
}
