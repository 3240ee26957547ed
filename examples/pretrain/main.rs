//! Trains a small GPT on a text file, and goes on by itself after it has been stopped.
//!
//! `cargo run --release --example pretrain -- README.md`. Built with `--features mpi`, it also runs under `mpirun`.

mod args;
#[path = "../common/mod.rs"]
mod common;
mod log;
mod model;
#[cfg(test)]
mod tests;
mod text;
#[path = "../common/text_file.rs"]
mod text_file;

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use burn::prelude::*;
use burn_data_parallel::prelude::*;
use clap::Parser;
use signal_hook::consts::SIGTERM;

use args::Args;
use log::Log;
use model::Gpt;

fn main() -> Result<()> {
    pretrain(&Args::parse(), &ProcessGroup::from_env()?)
}

fn pretrain(args: &Args, group: &ProcessGroup) -> Result<()> {
    args.check()?;
    let devices = args.devices.devices_in(group)?;
    let device = devices[0].clone().autodiff();
    device.seed(args.seed);
    let net = Gpt::new(args.sizes(), args.dropout, &device);
    let (config, optimizer) = (args.trainer(), args.optimizer());
    if args.sharded {
        let trainer = config.init_sharded(net, group, &device, optimizer)?;
        train(trainer, args, group, &device)
    } else {
        let wrapper = DataParallelConfig::new().with_group(group);
        let trainer = config.init(wrapper.init(net, devices)?, optimizer)?;
        train(trainer, args, group, &device)
    }
}

/// `W` says whether the weights are whole or sharded.
fn train<W>(
    trainer: Trainer<Gpt, W>,
    args: &Args,
    group: &ProcessGroup,
    device: &Device,
) -> Result<()> {
    let (training, held_out) = text::loaders(args, group, device)?;
    let mut run = RunConfig::new(&args.output)
        .with_updates(args.steps)
        .with_save_every(args.save_every.get())
        .init(trainer, training, args.schedule()?)?;
    signal_hook::flag::register(SIGTERM, run.stop_flag())?;

    let mut log = Log::open(args, group.is_main(), run.trainer().attempts())?;
    while let Some(update) = run.step(Gpt::loss)? {
        let done = run.trainer().attempts();
        log.trained(done, update.loss, update.rows);
        if done % args.save_every == 0 || done == args.steps {
            let found = run.evaluate(&held_out, Gpt::loss)?;
            run.keep_if_best(found.loss)?;
            log.evaluated(done, found.loss)?;
        }
        if Some(done) == args.stop_at {
            run.stop_flag().store(true, Relaxed);
        }
    }
    log.close(run.trainer().attempts())
}
