//! A party in an iFLearner federation, which trains on every device.
//!
//! `cargo run --release -p party -- --server 127.0.0.1:50001`. `federate.py` runs a whole federation.

#[path = "../../common/mod.rs"]
mod common;
mod federation;
mod messages;
#[cfg(test)]
mod tests;

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn_data_parallel::{DataParallel, Exchange, NamedTensors};
use clap::{Parser, ValueEnum};
use rand::{SeedableRng, rngs::StdRng};

use common::{Batch, DeviceArgs, Digit, Mlp, accuracy, cross_entropy, load_digits, shuffled};
use federation::Federation;

/// `torch_party.py` has the same rates and batch size.
const LOCAL_RATE: f64 = 0.1;
const SHARED_RATE: f64 = 0.5;
const BATCH_ROWS: usize = 32;

/// Trains a classifier of digits together with other parties, through an iFLearner server.
#[derive(Parser)]
struct Args {
    /// The server's address
    #[arg(long, default_value = "127.0.0.1:50001")]
    server: String,

    /// This party's name, which no other may have
    #[arg(long, default_value = "burn")]
    name: String,

    /// The digits that this party has images of
    #[arg(long, value_delimiter = ',', default_value = "0,1,2,3,4", value_parser = clap::value_parser!(i32).range(0..10))]
    digits: Vec<i32>,

    /// Rounds, of which the first agrees on the initial weights. iFLearner's parties need one more as
    /// their --epochs
    #[arg(long, default_value = "20")]
    rounds: NonZero<usize>,

    /// What the parties average in each later round
    #[arg(long, value_enum, default_value_t = Share::Weights)]
    share: Share,

    /// Seconds to wait for the server, and for the other parties in a round
    #[arg(long, default_value = "120")]
    timeout: NonZero<u64>,

    /// A folder for what is sent and received in each round, and for the final weights
    #[arg(long)]
    log: Option<PathBuf>,

    #[command(flatten)]
    devices: DeviceArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Share {
    /// The weights after an epoch on the party's own images
    Weights,
    /// The gradients of all the party's images, for a step that every party then makes
    Gradients,
}

type Model = DataParallel<Mlp>;

fn gradients(model: &Model, digits: &[Digit]) -> Result<GradientsParams> {
    let step = model.par_backward(Batch::new(digits, &model.devices()[0]), |net, batch| {
        cross_entropy(net.forward(batch.images), batch.labels)
    });
    Ok(step?.grads)
}

/// One round on `digits`, in which `mean` averages tensors that have PyTorch's names and layout. If it
/// fails, `model` is as it was.
fn round(
    model: &mut Model,
    digits: &[Digit],
    share: Share,
    mean: impl FnOnce(NamedTensors) -> Result<NamedTensors>,
) -> Result<()> {
    let (mut next, mut sgd) = (model.clone(), SgdConfig::new().init());
    let mean =
        |ours: NamedTensors| anyhow::Ok(mean(ours.to_pytorch(&*model)?)?.from_pytorch(&*model)?);
    if share == Share::Gradients {
        let grads = mean(next.named_gradients(&gradients(&next, digits)?)?)?;
        let grads = next.gradients_from(&grads)?;
        next = sgd.step(SHARED_RATE, next, grads);
    } else {
        for digits in digits.chunks(BATCH_ROWS) {
            let grads = gradients(&next, digits)?;
            next = sgd.step(LOCAL_RATE, next, grads);
        }
        next.set_parameters(&mean(next.named_parameters()?)?)?;
    }
    *model = next;
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    let devices = args.devices.devices()?;
    devices[0].seed(0);
    let mut model = DataParallel::new(Mlp::new(&devices[0].clone().autodiff()), devices)?;
    let ((mut train, test), mut rng) = (load_digits(), StdRng::seed_from_u64(0));
    train.retain(|digit| args.digits.contains(&digit.label));

    args.log.iter().try_for_each(std::fs::create_dir_all)?;
    let log = |name: String, tensors: &NamedTensors| {
        let file = format!("{name}.safetensors");
        args.log
            .iter()
            .try_for_each(|folder| tensors.save(folder.join(&file)))
    };
    let timeout = Duration::from_secs(args.timeout.get());
    let mut federation = Federation::join(&args.server, &args.name, train.len(), timeout)?;
    for number in 1..=args.rounds.get() {
        // The server has no weights of its own, so the parties start from the mean of theirs.
        let (digits, share) = match number {
            1 => (Vec::new(), Share::Weights),
            _ => (shuffled(&train, &mut rng), args.share),
        };
        round(&mut model, &digits, share, |ours| {
            let mean = federation.mean(&ours)?;
            log(format!("sent-{number}"), &ours)?;
            log(format!("received-{number}"), &mean)?;
            Ok(mean)
        })?;
        let served = model.valid();
        let logits =
            served.par_run(Batch::new(&test, &served.devices()[0]).images, Mlp::forward)?;
        println!(
            "round {number}: test accuracy {:.4}",
            accuracy(logits, &test)
        );
    }
    log("final".to_owned(), &model.export_pytorch()?)?;
    federation.leave()
}
