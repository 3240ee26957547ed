//! A text, as rows of bytes.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError};
use burn::prelude::*;
use burn_data_parallel::{Loader, LoaderConfig, ProcessGroup};

use crate::args::Args;
use crate::text_file;

const MOST_HELD_OUT: usize = 256;

type Rows = Loader<Tensor<2, Int>>;

/// The rows to train on, and those that are held out.
pub(crate) fn loaders(args: &Args, group: &ProcessGroup, device: &Device) -> Result<(Rows, Rows)> {
    let [training, held_out] = Windows::split(&read(&args.text)?, args.context.get())?;
    let config = LoaderConfig::new(args.batch_size.get())
        .with_piece(args.piece.get())
        .with_group(group);
    let held_out = config.init(held_out, Stack, device)?;
    let training = config
        .with_shuffle(args.seed)
        .init(training, Stack, device)?;
    Ok((training, held_out))
}

/// The lines that are not blank, each ended in the same way.
pub(crate) fn read(path: &Path) -> Result<Arc<[u8]>> {
    let text = text_file::read(path)?;
    Ok(text_file::lines(&text)
        .flat_map(|line| line.bytes().chain([b'\n']))
        .collect())
}

/// Each row has `context` bytes, and the one after them.
struct Windows {
    text: Arc<[u8]>,
    context: usize,
    rows: Range<usize>,
}

impl Windows {
    /// Splits the text into the windows to train on, and the last twentieth to evaluate on.
    fn split(text: &Arc<[u8]>, context: usize) -> Result<[Self; 2]> {
        let all = text.len().saturating_sub(1) / context;
        ensure!(
            all >= 2,
            "the text has {} bytes, which is not two rows; give a longer one, or lower --context",
            text.len()
        );
        let first_held_out = all - (all / 20).clamp(1, MOST_HELD_OUT);
        Ok([0..first_held_out, first_held_out..all].map(|rows| Self {
            text: text.clone(),
            context,
            rows,
        }))
    }
}

impl Dataset<Vec<u8>> for Windows {
    fn get(&self, index: usize) -> Result<Vec<u8>, DatasetError> {
        Ok(self.text[(self.rows.start + index) * self.context..][..=self.context].to_vec())
    }

    fn len(&self) -> usize {
        self.rows.len()
    }
}

struct Stack;

impl Batcher<Vec<u8>, Tensor<2, Int>> for Stack {
    fn batch(&self, rows: Vec<Vec<u8>>, device: &Device) -> Tensor<2, Int> {
        let bytes = rows.iter().flatten().copied().map(i32::from).collect();
        Tensor::from_data(TensorData::new(bytes, [rows.len(), rows[0].len()]), device)
    }
}
