//! Continues prompts with GPT-2, on every device.
//!
//! `cargo run --release -p generate -- "Once upon a time" "The capital of France is"`

mod checkpoint;
mod decode;
#[path = "../../common/hub.rs"]
mod hub;
mod model;
#[cfg(test)]
mod tests;
#[path = "../../common/text_file.rs"]
mod text_file;

use std::io::Write;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use burn_data_parallel::{DataParallel, parse_devices};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

use hub::Source;

/// Continues prompts with GPT-2, on every device, always with the likeliest token.
#[derive(Parser)]
struct Args {
    /// The texts to continue
    #[arg(required_unless_present = "file")]
    prompts: Vec<String>,

    /// A text file with one prompt per line
    #[arg(long)]
    file: Option<PathBuf>,

    /// A model's name on the Hugging Face Hub, or a folder
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,

    /// The replicas' devices, such as cuda:0,cuda:1 or cpu:4
    #[arg(long, default_value = "auto")]
    devices: String,

    /// The most tokens to add to a prompt
    #[arg(long, default_value = "40")]
    max_tokens: NonZero<usize>,

    /// The prompts that each replica continues at once
    #[arg(long, default_value = "16")]
    batch_size: NonZero<usize>,

    /// Print a line of JSON for each prompt, with the new tokens and their text
    #[arg(long)]
    json: bool,
}

fn run(args: Args, out: &mut impl Write) -> Result<()> {
    let mut prompts = args.prompts;
    if let Some(path) = &args.file {
        prompts.extend(text_file::lines(&text_file::read(path)?).map(str::to_owned));
    }
    ensure!(
        !prompts.is_empty(),
        "the file is blank; give one prompt per line"
    );
    let (devices, source) = (parse_devices(&args.devices)?, Source::new(&args.model));
    let (config, tokenizer) = (
        checkpoint::config(&source)?,
        checkpoint::tokenizer(&source)?,
    );

    let (limit, room) = (args.max_tokens.get(), config.n_positions);
    let encode = |(number, prompt): (usize, &String)| {
        let tokens = tokenizer.encode(&**prompt, false).map_err(|e| anyhow!(e))?;
        let length = tokens.len();
        ensure!(length > 0, "prompt {number} is empty; give it some text");
        ensure!(
            limit <= room.saturating_sub(length),
            "prompt {number} has {length} tokens, and with {limit} more it is over the model's \
             {room}; shorten it, or lower --max-tokens"
        );
        Ok(tokens.get_ids().to_vec())
    };
    let rows: Vec<_> = (1..).zip(&prompts).map(encode).collect::<Result<_>>()?;

    let batch = args.batch_size.get().saturating_mul(devices.len());
    let model = DataParallel::new(checkpoint::weights(&source, &config, &devices[0])?, devices)?;
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} tokens, {per_sec}")?;
    let bar = ProgressBar::new((rows.len() * limit) as u64).with_style(style);
    let start = Instant::now();
    for (prompts, rows) in prompts.chunks(batch).zip(rows.chunks(batch)) {
        let end = config.eos_token_id;
        let texts = decode::decode(&model, rows, limit, end, |tokens| bar.inc(tokens as u64))?;
        for (prompt, tokens) in prompts.iter().zip(texts) {
            bar.dec_length((limit - tokens.len()) as u64);
            let text = tokenizer.decode(&tokens, true).map_err(|e| anyhow!(e))?;
            let line = match args.json {
                true => serde_json::json!({ "prompt": prompt, "tokens": tokens, "text": text })
                    .to_string(),
                false => format!("{prompt}{text}\n"),
            };
            bar.suspend(|| writeln!(out, "{line}"))?;
        }
    }
    bar.finish_and_clear();
    let (tokens, seconds) = (bar.position(), start.elapsed().as_secs_f64());
    let speed = tokens as f64 / seconds;
    eprintln!("{tokens} tokens in {seconds:.1} s: {speed:.1} tokens per second");
    Ok(())
}

fn main() -> Result<()> {
    run(Args::parse(), &mut std::io::stdout())
}
