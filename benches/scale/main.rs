//! How time, memory and traffic grow, and what the heavier options cost.
//!
//! `cargo bench --bench scale`, or for a part with `-- growth`, `counts`, `checkpoints`, `loader`, `micro`, `sync`,
//! `repeatable`, `shares` or `coupled`. `traffic` needs `--features remote`, and `sharded` needs `--features mpi`.

mod checkpoints;
#[path = "../common/mod.rs"]
mod common;
mod counts;
mod loader;
mod memory;
mod options;
#[cfg(feature = "mpi")]
mod sharded;
#[cfg(feature = "remote")]
mod traffic;

use burn::prelude::*;
use burn_data_parallel::{DataParallel, DataParallelConfig, NotWrapped};

fn home() -> Device {
    Device::flex().autodiff()
}

fn wrap<M: NotWrapped>(config: &DataParallelConfig, module: M) -> DataParallel<M> {
    let devices = vec![Device::flex(); common::replicas()];
    config.init(module, devices).expect("a wrapper")
}

fn main() {
    let parts: &[(&str, fn())] = &[
        ("growth", memory::growth),
        ("counts", counts::measure),
        ("checkpoints", checkpoints::measure),
        ("loader", loader::measure),
        ("micro", memory::micro_batches),
        ("sync", options::sync_batch_norm),
        ("repeatable", options::repeatable),
        ("shares", options::adaptive_shares),
        ("coupled", options::coupled_loss),
        #[cfg(feature = "mpi")]
        ("sharded", sharded::measure),
        #[cfg(feature = "remote")]
        ("traffic", traffic::measure),
    ];
    for (_, run) in parts.iter().filter(|(name, _)| common::is_wanted(name)) {
        run();
        println!();
    }
}
