//! The wrapper beside its peers, taking turns step by step in one process.
//!
//! `cargo bench --bench compare`, or `cargo bench --bench compare -- mlp tiny` for parts.
//! With `--features tch` it runs on LibTorch, and PyTorch takes its turns too.
//! `DP_BENCH_CHART=file.svg` draws the chart.

mod chart;
#[path = "../common/mod.rs"]
mod common;
mod peers;
#[cfg(feature = "tch")]
mod pytorch;
mod tiny;

use burn::prelude::*;
use burn_data_parallel::parse_devices;

use common::{Cnn, Mlp, Times, Transformer, Workload, is_wanted, replicas, take_turns, timed};
use common::{bare_step, on_threads, sharded_step, trainer_step, wrapped_step};

const ROUNDS: usize = 41;

const ONE_CORE: &str = "bare burn, one core";
const ALL_CORES: &str = "bare burn, all cores";
const MULTI_DEVICE: &str = "burn-train's multi-device step";
const LIMIT: &str = "the limit";
const PLAIN: &str = "wrapper";
const SHARDED: &str = "wrapper, sharded optimizer";
const TRAINER: &str = "Trainer";
const ONE_REPLICA: &str = "wrapper, one replica";
const BARE_INFERENCE: &str = "inference, bare burn, one core";
const INFERENCE: &str = "inference, wrapper";
const DDP: &str = "PyTorch DDP";
const THREADS: &str = "PyTorch threads";

fn race<W: Workload>(plain: &Device) -> (&'static str, Times) {
    let (device, count) = (plain.clone().autodiff(), replicas());
    let data = || W::data(W::ROWS, &device);
    let wrap = |on, count| {
        common::config()
            .init(W::new(on), vec![plain.clone(); count])
            .expect("a wrapper")
    };
    let (net, model, x) = (W::new(plain), wrap(plain, count), W::data(W::ROWS, plain).0);
    let input = x.clone();

    let jobs = [
        (ONE_CORE, on_threads(1, bare_step(W::new(&device), data()))),
        (
            ALL_CORES,
            on_threads(count, bare_step(W::new(&device), data())),
        ),
        (LIMIT, peers::unconnected::<W>(&device, count)),
        (PLAIN, wrapped_step(wrap(&device, count), data())),
        (SHARDED, sharded_step(wrap(&device, count), data())),
        (TRAINER, trainer_step(wrap(&device, count), data())),
        (ONE_REPLICA, wrapped_step(wrap(&device, 1), data())),
        (
            BARE_INFERENCE,
            on_threads(1, Box::new(move || drop(net.logits(input.clone())))),
        ),
        (
            INFERENCE,
            Box::new(move || drop(model.par_run(x.clone(), W::logits).expect("logits"))),
        ),
    ];
    let mut contenders = Vec::from(jobs.map(|(name, job)| (name, timed(job))));
    contenders.push((MULTI_DEVICE, peers::multi_device::<W>(&device, count)));
    #[cfg(feature = "tch")]
    contenders.extend(
        [DDP, THREADS]
            .into_iter()
            .zip(pytorch::contenders(W::NAME, count)),
    );
    (W::NAME, take_turns(ROUNDS, contenders))
}

fn print(results: &[(&str, Times)]) {
    let row = |title: &str, cell: &dyn Fn(&(&str, Times)) -> String| {
        let cells: String = results.iter().map(|r| format!("{:>20}", cell(r))).collect();
        println!("{title:36}{cells}");
    };
    let has_pytorch = results[0].1.has(DDP);

    row("Median milliseconds", &|(name, _)| (*name).to_owned());
    let names = [
        ONE_CORE,
        ALL_CORES,
        MULTI_DEVICE,
        DDP,
        THREADS,
        LIMIT,
        PLAIN,
        SHARDED,
        TRAINER,
    ];
    for name in names
        .into_iter()
        .chain([ONE_REPLICA, BARE_INFERENCE, INFERENCE])
    {
        if results[0].1.has(name) {
            row(name, &|(_, times)| format!("{:.1}", times.median(name)));
        }
    }
    for ours in [TRAINER, SHARDED, PLAIN] {
        println!("\nSpeed of the {ours}, relative to (median and quartiles)");
        for theirs in [ONE_CORE, LIMIT, ALL_CORES, MULTI_DEVICE] {
            row(theirs, &|(_, times)| times.speed(ours, theirs).to_string());
        }
        if has_pytorch {
            row("the faster of PyTorch's two", &|(_, times)| {
                let is_ddp = times.median(DDP) < times.median(THREADS);
                times
                    .speed(ours, if is_ddp { DDP } else { THREADS })
                    .to_string()
            });
        }
    }
    println!();
    row("Trainer over sharded optimizer", &|(_, t)| {
        t.speed(TRAINER, SHARDED).to_string()
    });
    row("one replica over bare, all cores", &|(_, t)| {
        t.speed(ONE_REPLICA, ALL_CORES).to_string()
    });
    row("inference over bare, one core", &|(_, t)| {
        t.speed(INFERENCE, BARE_INFERENCE).to_string()
    });
}

fn main() {
    let backend = if cfg!(feature = "tch") {
        "tch-cpu:1"
    } else {
        "cpu:1"
    };
    let device = parse_devices(backend).expect("a device").remove(0);
    println!("{} replicas on {device:?}, {ROUNDS} rounds\n", replicas());

    let mut results = Vec::new();
    results.extend(is_wanted(Mlp::NAME).then(|| race::<Mlp>(&device)));
    results.extend(is_wanted(Cnn::NAME).then(|| race::<Cnn>(&device)));
    results.extend(is_wanted(Transformer::NAME).then(|| race::<Transformer>(&device)));
    if !results.is_empty() {
        print(&results);
        if let Some(path) = std::env::var_os("DP_BENCH_CHART") {
            let bars = [ALL_CORES, MULTI_DEVICE, PLAIN, SHARDED, LIMIT];
            chart::draw(path.as_ref(), &results, &bars, ONE_CORE).expect("a chart");
        }
    }
    if is_wanted("tiny") {
        tiny::compare(&device, replicas());
    }
}
