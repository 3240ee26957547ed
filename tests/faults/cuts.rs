//! Training and serving while links are cut. `.ci/faults cuts` makes the hosts 1 to 4. This runs on the first.

use std::process::Command;
use std::time::{Duration, Instant};

use burn::optim::AdamConfig;
use burn::prelude::*;
use burn_data_parallel::{
    DataParallel, DataParallelConfig, Loss, ServiceConfig, TrainerConfig, parse_devices,
};

use crate::trainer::{Net, Oracle, RATE, batch, loss, net};

const WORKERS: &str = "ws://10.78.0.2:3000,ws://10.78.0.3:3000,ws://10.78.0.4:3000";
const TIMEOUT: Duration = Duration::from_secs(6);

/// Runs `during` while nothing passes between the hosts of each pair, and nobody is told.
fn with_cut(pairs: &[[u8; 2]], during: impl FnOnce()) {
    let set = |verb: &str, rest: &str| {
        for [from, to] in pairs.iter().flat_map(|&[a, b]| [[a, b], [b, a]]) {
            let words = format!("-n host{from} neigh {verb} 10.78.0.{to} dev eth0 {rest}");
            assert!(
                Command::new("ip")
                    .args(words.split_whitespace())
                    .status()
                    .unwrap()
                    .success()
            );
        }
    };
    set("replace", "lladdr 02:00:00:00:00:00");
    during();
    set("del", "");
}

const ALL_OF_THE_LAST: &[[u8; 2]] = &[[4, 1], [4, 2], [4, 3]];

fn wrap(net: Net, devices: &str) -> DataParallel<Net> {
    let config = DataParallelConfig::new()
        .with_timeout(TIMEOUT)
        .with_bucket_bytes(512);
    config.init(net, parse_devices(devices).unwrap()).unwrap()
}

/// `cut` is given a function that makes some updates.
fn train(name: &str, cut: impl FnOnce(&mut dyn FnMut())) {
    let model = wrap(net(), &format!("cpu:1,{WORKERS}"));
    let mut trainer = TrainerConfig::new()
        .with_recovery(true)
        .init(model, AdamConfig::new().init())
        .unwrap();
    let mut slowest = Duration::ZERO;
    let mut updates = || {
        for _ in 0..5 {
            let start = Instant::now();
            trainer
                .step(RATE, batch(trainer.steps()), |net, batch| {
                    Loss::mean(loss(net, batch))
                })
                .unwrap();
            slowest = slowest.max(start.elapsed());
        }
    };
    updates();
    cut(&mut updates);
    updates();
    let gap = Oracle::new().gap_after(trainer.steps(), trainer.model());
    println!(
        "{name}: training went on, the slowest update took {slowest:.1?}; weights within {gap:.1e} of one device's"
    );
}

fn serve() {
    let forward = |net: &Net, x: Tensor<2>| net[0].forward(x);
    let (bare, x) = (net().valid(), batch(0).0.without_autodiff().slice(0..1));
    let service = ServiceConfig::new()
        .with_max_batch(1)
        .init(wrap(bare.clone(), WORKERS), forward)
        .unwrap();
    let clients = |time: Duration| -> Vec<Duration> {
        let end = Instant::now() + time;
        let request = || {
            let start = Instant::now();
            assert!(service.call(x.clone()).unwrap().all_close(
                forward(&bare, x.clone()),
                None,
                Some(1e-5)
            ));
            start.elapsed()
        };
        let client = || Vec::from_iter(std::iter::from_fn(|| (Instant::now() < end).then(request)));
        std::thread::scope(|scope| {
            [(); 8]
                .map(|()| scope.spawn(client))
                .into_iter()
                .flat_map(|client| client.join().unwrap())
                .collect()
        })
    };
    clients(Duration::from_secs(1));
    with_cut(ALL_OF_THE_LAST, || {
        let times = clients(4 * TIMEOUT);
        let stalled = times.iter().filter(|time| **time > TIMEOUT / 2).count();
        println!(
            "serving with one worker cut off: {} requests answered, of which {stalled} waited for the timeout",
            times.len()
        );
        assert!(stalled <= 2);
    });
}

pub(crate) fn run() {
    train("a cut of 21 s while idle", |_| {
        with_cut(ALL_OF_THE_LAST, || {
            std::thread::sleep(Duration::from_secs(21))
        })
    });
    train("a cut between two workers", |updates| {
        with_cut(&[[2, 3]], updates)
    });
    train("one worker cut off", |updates| {
        with_cut(ALL_OF_THE_LAST, updates)
    });
    serve();
}
