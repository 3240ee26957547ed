//! Continues RoBERTa's masked-language training on a text, on every device.
//!
//! `cargo run --release -p finetune`

mod batch;
mod checkpoint;
#[path = "../../common/hub.rs"]
mod hub;
mod model;
#[cfg(test)]
mod tests;
mod text;
#[path = "../../common/text_file.rs"]
mod text_file;
mod train;

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn_data_parallel::{DataParallel, Trainer, TrainerConfig, parse_devices};
use clap::{Parser, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};

use checkpoint::Checkpoint;
use model::MaskedLm;
use train::Course;

/// The folder within the output that has the checkpoints, until the run has ended.
const CHECKPOINTS: &str = "checkpoints";

/// Continues RoBERTa's masked-language training on a text, on every device. If it is interrupted, start it again with the same flags.
#[derive(Parser)]
struct Args {
    /// A text file with one passage per line [default: a small built-in text]
    text: Option<PathBuf>,

    /// A model's name on the Hugging Face Hub, or a folder, such as an earlier --output
    #[arg(long, default_value = "FacebookAI/roberta-base")]
    model: String,

    /// The folder for the result, which replaces an earlier one there
    #[arg(long, default_value = "finetuned")]
    output: PathBuf,

    /// The replicas' devices, such as cuda:0,cuda:1 or cpu:4
    #[arg(long, default_value = "auto")]
    devices: String,

    /// How many of the lowest layers to freeze, with the embeddings [default: two thirds]
    #[arg(long)]
    freeze: Option<usize>,

    /// Optimizer steps
    #[arg(long, default_value_t = 24)]
    steps: usize,

    /// Rows per batch, over all replicas
    #[arg(long, default_value = "16")]
    batch_size: NonZero<usize>,

    /// The most tokens in a row; a longer line becomes several rows
    #[arg(long, default_value_t = 128)]
    max_tokens: usize,

    /// The first learning rate, which falls to 0
    #[arg(long, default_value_t = 1e-4)]
    learning_rate: f64,

    /// The dropout of the layers that train
    #[arg(long, default_value_t = 0.1)]
    dropout: f64,

    /// The type to compute in; the weights stay f32
    #[arg(long, value_enum, default_value_t = Precision::F32)]
    precision: Precision,

    /// The largest norm that all gradients together may have [default: no clipping]
    #[arg(long)]
    clip: Option<f64>,

    /// Batches per optimizer step
    #[arg(long, default_value = "1")]
    accumulate: NonZero<usize>,

    /// Train only adapters of this rank, in the attention of the layers that are not frozen
    #[arg(long)]
    lora: Option<NonZero<usize>>,

    /// Save the run in the output folder after this many steps each time
    #[arg(long, default_value = "100")]
    save_every: NonZero<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    Bf16,
    F16,
}

fn trainer_config(args: &Args) -> TrainerConfig {
    let config = match args.precision {
        Precision::F32 => TrainerConfig::new(),
        Precision::Bf16 => TrainerConfig::new().with_compute_dtype(FloatDType::BF16),
        Precision::F16 => TrainerConfig::new().with_compute_dtype(FloatDType::F16),
    };
    args.clip
        .into_iter()
        .fold(config.with_seed(0), TrainerConfig::with_clip_norm)
}

fn prepare(args: &Args) -> Result<(Checkpoint, Trainer<MaskedLm>, Course)> {
    let (rate, dropout) = (args.learning_rate, args.dropout);
    ensure!(
        rate > 0.0 && rate <= 1.0,
        "--learning-rate is {rate}; give a number above 0, and at most 1"
    );
    ensure!(
        (0.0..1.0).contains(&dropout),
        "--dropout is {dropout}; give 0 or more, and less than 1"
    );
    if let Some(clip) = args.clip {
        ensure!(clip > 0.0, "--clip is {clip}; give a number above 0");
    }
    let text = args.text.as_deref().map(text::read).transpose()?;
    let text = text.as_deref().unwrap_or(text::SAMPLE);
    let devices = parse_devices(&args.devices)?;
    let home = devices[0].clone().autodiff();

    let checkpoint = Checkpoint::open(&args.model)?;
    let config = &checkpoint.config;
    let layers = config.num_hidden_layers;
    let frozen = args.freeze.unwrap_or(layers * 2 / 3);
    ensure!(
        frozen <= layers,
        "--freeze is {frozen}; this model has {layers} layers"
    );
    if let Some(rank) = args.lora {
        let width = config.hidden_size;
        ensure!(
            rank.get() <= width,
            "--lora is {rank}; give at most this model's width, {width}"
        );
        ensure!(
            frozen < layers,
            "--freeze is {frozen}, which leaves no layer for --lora"
        );
    }
    let rows = text::tokenize(text, &checkpoint.tokenizer, config, args.max_tokens)?;

    let mut model = DataParallel::new(checkpoint.load(dropout, &home)?, devices)?;
    // The wrapper lets us reach the model's own field, and every replica sees the change.
    model.transformer.freeze_lowest(frozen);
    if let Some(rank) = args.lora {
        model = model.apply_lora(model::lora(rank.get(), frozen..layers));
    }
    let trainer = trainer_config(args).init(model, AdamWConfig::new().init())?;

    let course = Course {
        rows,
        masker: checkpoint.masker()?,
        batch_size: args.batch_size.get(),
        accumulate: args.accumulate.get(),
        steps: args.steps,
        save_every: args.save_every.get(),
        rate,
        home,
    };
    Ok((checkpoint, trainer, course))
}

fn run(args: &Args) -> Result<()> {
    let (checkpoint, trainer, course) = prepare(args)?;
    let cannot_save = || format!("cannot save in {}", args.output.display());
    let (rows, replicas) = (course.rows.len(), trainer.model().replica_devices().len());
    let mut run = course.start(trainer, &args.output.join(CHECKPOINTS))?;
    let done = run.trainer().attempts();
    println!("training on {rows} rows with {replicas} replicas, from step {done}");
    println!("loss before {:.4}", course.measure(&run)?);
    let style = ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}, {eta} left")?;
    let steps = (args.steps as u64).saturating_sub(done);
    let (bar, mut skipped) = (ProgressBar::new(steps).with_style(style), 0);
    while let Some(update) = run.step(train::loss)? {
        bar.set_message(format!("loss {:.4}", update.loss));
        bar.inc(1);
        skipped += u64::from(!update.applied);
    }
    bar.finish();
    eprintln!("{steps} steps took {:.1?}", bar.elapsed());
    if skipped > 0 {
        eprintln!("{skipped} of them were skipped, since a loss or a gradient was not finite");
    }

    let loss = course.measure(&run)?;
    ensure!(
        loss.is_finite(),
        "training diverged, so no model is saved; lower --learning-rate, and give another --output"
    );
    checkpoint
        .save(run.into_trainer().into_model().materialize(), &args.output)
        .with_context(cannot_save)?;
    std::fs::remove_dir_all(args.output.join(CHECKPOINTS))?;
    println!("saved in {}", args.output.display());
    println!("loss after {loss:.4}");
    Ok(())
}

fn main() -> Result<()> {
    run(&Args::parse())
}
