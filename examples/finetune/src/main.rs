//! Continues RoBERTa's masked-language training on a text, on every device.
//!
//! `cargo run --release -p finetune`

mod batch;
mod checkpoint;
mod model;
mod source;
#[cfg(test)]
mod tests;
mod text;
mod train;

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use burn_data_parallel::{DataParallel, parse_devices};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

use checkpoint::Checkpoint;
use model::MaskedLm;
use train::Trainer;

/// Continues RoBERTa's masked-language training on a text, on every device.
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

    /// Rows per step, over all replicas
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
}

fn prepare(args: &Args) -> Result<(Checkpoint, DataParallel<MaskedLm>, Trainer)> {
    let (rate, dropout) = (args.learning_rate, args.dropout);
    ensure!(
        rate.is_finite() && rate > 0.0,
        "--learning-rate is {rate}; give a number above 0"
    );
    ensure!(
        (0.0..1.0).contains(&dropout),
        "--dropout is {dropout}; give 0 or more, and less than 1"
    );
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
    let rows = text::tokenize(text, &checkpoint.tokenizer, config, args.max_tokens)?;

    let mut model = DataParallel::new(checkpoint.load(dropout, &home)?, devices)?;
    // The field is where it always was, and every replica sees the change.
    model.transformer.freeze_lowest(frozen);

    let trainer = Trainer {
        rows,
        masker: checkpoint.masker()?,
        batch_size: args.batch_size.get(),
        rate,
        home,
    };
    Ok((checkpoint, model, trainer))
}

fn run(args: &Args) -> Result<()> {
    let (checkpoint, mut model, trainer) = prepare(args)?;
    let cannot_save = || format!("cannot save in {}", args.output.display());
    // Found out now, and not when the training is over.
    let writable = std::fs::create_dir_all(&args.output);
    let writable = writable.and_then(|()| tempfile::tempdir_in(&args.output).map(drop));
    writable.with_context(cannot_save)?;

    let (rows, replicas) = (trainer.rows.len(), model.replica_devices().len());
    println!("training on {rows} rows with {replicas} replicas");
    println!("loss before {:.4}", trainer.measure(&model)?);
    let style = ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}, {eta} left")?;
    let bar = ProgressBar::new(args.steps as u64).with_style(style);
    trainer.train(&mut model, args.steps, |loss| {
        bar.set_message(format!("loss {loss:.4}"));
        bar.inc(1);
    })?;
    bar.finish();
    eprintln!("{} steps took {:.1?}", args.steps, bar.elapsed());

    let loss = trainer.measure(&model)?;
    ensure!(
        loss.is_finite(),
        "training diverged, so nothing is saved; lower --learning-rate"
    );
    checkpoint
        .save(model, &args.output)
        .with_context(cannot_save)?;
    println!("saved in {}", args.output.display());
    println!("loss after {loss:.4}");
    Ok(())
}

fn main() -> Result<()> {
    run(&Args::parse())
}
