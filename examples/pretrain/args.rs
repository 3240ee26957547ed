//! The command line.

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Error, Result, ensure};
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::lr_scheduler::sequential::SequentialLrSchedulerConfig;
use burn::module::ParamGroup;
use burn::optim::{AdamWConfig, ModuleOptimizer};
use burn::tensor::FloatDType;
use burn_data_parallel::TrainerConfig;
use clap::{Parser, ValueEnum};

use crate::common::DeviceArgs;
use crate::model::HEAD_WIDTH;

/// Trains a small GPT on a text file. It saves on SIGTERM, and goes on by itself when it is started again.
#[derive(Parser)]
pub(crate) struct Args {
    /// A text file
    pub(crate) text: PathBuf,

    /// The folder for the checkpoints and the chart of the loss
    #[arg(long, default_value = "pretrained")]
    pub(crate) output: PathBuf,

    #[command(flatten)]
    pub(crate) devices: DeviceArgs,

    /// Share the weights among the processes, each of which then uses one device
    #[arg(long)]
    pub(crate) sharded: bool,

    /// Updates in the whole run
    #[arg(long, default_value_t = 1000)]
    pub(crate) steps: u64,

    /// Save and stop after this update, as on SIGTERM
    #[arg(long)]
    pub(crate) stop_at: Option<u64>,

    /// Rows per update, of all processes together
    #[arg(long, default_value = "32")]
    pub(crate) batch_size: NonZero<usize>,

    /// The most rows that a process has in memory at a time
    #[arg(long, default_value = "32")]
    pub(crate) piece: NonZero<usize>,

    /// Bytes per row
    #[arg(long, default_value = "64")]
    pub(crate) context: NonZero<usize>,

    /// Transformer layers
    #[arg(long, default_value_t = 2)]
    pub(crate) layers: usize,

    /// The width of each layer, a multiple of 16
    #[arg(long, default_value = "64")]
    pub(crate) width: NonZero<usize>,

    /// The highest learning rate, which comes after a tenth of the run
    #[arg(long, default_value_t = 1e-3)]
    learning_rate: f64,

    /// The dropout after each layer's attention and feed-forward part
    #[arg(long, default_value_t = 0.0)]
    pub(crate) dropout: f64,

    /// The type to compute in; the weights stay f32
    #[arg(long, value_enum, default_value_t = Precision::F32)]
    precision: Precision,

    /// Evaluate and save after this many updates each time
    #[arg(long, default_value = "100")]
    pub(crate) save_every: NonZero<u64>,

    /// The seed for the first weights, the order of the rows and dropout
    #[arg(long, default_value_t = 0)]
    pub(crate) seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    Bf16,
}

impl Args {
    pub(crate) fn check(&self) -> Result<()> {
        let Self {
            width,
            learning_rate: rate,
            dropout,
            ..
        } = *self;
        ensure!(
            width.get() % HEAD_WIDTH == 0,
            "--width is {width}; give a multiple of {HEAD_WIDTH}"
        );
        ensure!(
            rate > 0.0 && rate <= 1.0,
            "--learning-rate is {rate}; give a number above 0, and at most 1"
        );
        ensure!(
            (0.0..1.0).contains(&dropout),
            "--dropout is {dropout}; give 0 or more, and less than 1"
        );
        Ok(())
    }

    pub(crate) fn trainer(&self) -> TrainerConfig {
        let config = TrainerConfig::new()
            .with_clip_norm(1.0)
            .with_seed(self.seed);
        match self.precision {
            Precision::F32 => config,
            Precision::Bf16 => config.with_compute_dtype(FloatDType::BF16),
        }
    }

    pub(crate) fn sizes(&self) -> [usize; 3] {
        [self.layers, self.width.get(), self.context.get()]
    }

    /// AdamW, without weight decay on norms and biases.
    pub(crate) fn optimizer(&self) -> ModuleOptimizer {
        let undecayed = ParamGroup::from_any_predicates(vec!["bias", "gamma", "beta"]);
        let without_decay = AdamWConfig::new().with_weight_decay(0.0).build();
        let optimizer = AdamWConfig::new().with_weight_decay(0.1).init();
        optimizer.with_group(undecayed, without_decay, None)
    }

    /// A linear warm-up, and a cosine down to 0.
    pub(crate) fn schedule(&self) -> Result<ModuleLrScheduler> {
        let (rate, steps) = (self.learning_rate, self.steps as usize);
        let warm = steps.div_ceil(10).max(1);
        let up = LinearLrSchedulerConfig::new(rate / (warm + 1) as f64, rate, warm);
        let down = CosineAnnealingLrSchedulerConfig::new(rate, steps.saturating_sub(warm).max(1));
        let both = SequentialLrSchedulerConfig::new(vec![up.into(), down.into()], vec![warm]);
        both.init().map_err(Error::msg)
    }
}
