//! Serving, against hand-made threads that each have a copy of the model.
//!
//! `cargo bench --bench serve -- [service] [requests] [stream] [unequal] [kept]`

#[path = "../common/mod.rs"]
mod common;
mod service;

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use burn::prelude::*;
use burn_data_parallel::{DataParallel, DataParallelConfig, Kept};

use common::{
    Cnn, Job, Mlp, Transformer, Workload, is_wanted, on_threads, replicas, take_turns, timed,
};

const CLIENTS: usize = 32;
const ROUNDS: usize = 21;
const SMALL_BATCH: usize = 4;

/// The milliseconds of each request.
type Latencies = Arc<Mutex<Vec<f64>>>;

fn wrap<W: Workload>(net: &W, devices: Vec<Device>) -> DataParallel<W> {
    DataParallel::new(net.clone(), devices).expect("a wrapper")
}

/// As many calls as one core makes in about 200 ms.
fn calls_per_round<W: Workload>(net: &W, x: &Tensor<2>) -> usize {
    let (net, x) = (net.clone(), x.clone());
    let mut call = timed(on_threads(1, Box::new(move || drop(net.logits(x.clone())))));
    let fastest = (0..5).map(|_| call()).fold(f64::MAX, f64::min);
    ((200.0 / fastest) as usize).max(64)
}

/// Has one thread per client take requests until `count` are done. A client that computes by itself is
/// held to one core, as a replica is.
fn clients(requests: Vec<Job>, computes: bool, count: usize, latencies: &Latencies) -> Job {
    let next = Arc::new(AtomicUsize::new(0));
    let client = |mut request: Job| {
        let (next, latencies) = (next.clone(), latencies.clone());
        let client: Job = Box::new(move || {
            let mut times = Vec::new();
            while next.fetch_add(1, Relaxed) < count {
                let start = Instant::now();
                request();
                times.push(start.elapsed().as_secs_f64() * 1e3);
            }
            latencies.lock().expect("no panic").append(&mut times);
        });
        if computes {
            on_threads(1, client)
        } else {
            client
        }
    };
    let mut clients = Vec::from_iter(requests.into_iter().map(client));
    Box::new(move || {
        next.store(0, Relaxed);
        std::thread::scope(|scope| {
            clients
                .iter_mut()
                .for_each(|client| drop(scope.spawn(client)))
        });
    })
}

/// A request to a copy of `net` on `device`, whose input comes from the CPU and whose output goes there.
fn by_hand<W: Workload>(net: &W, x: &Tensor<2>, device: &Device) -> Job {
    let (net, x, device) = (net.valid().fork(device), x.clone(), device.clone());
    Box::new(move || {
        drop(black_box(
            net.logits(x.clone().to_device(&device))
                .to_device(&Device::flex()),
        ))
    })
}

fn stream<W: Workload>(model: DataParallel<W>, x: &Tensor<2>, count: usize) -> Job {
    let x = x.clone();
    Box::new(move || {
        let outputs = model.par_stream(std::iter::repeat_n(x.clone(), count), W::logits);
        outputs.for_each(|y| drop(black_box(y.expect("an output"))));
    })
}

fn percentiles(latencies: &Latencies) -> String {
    let mut times = latencies.lock().expect("no panic");
    times.sort_by(f64::total_cmp);
    let [median, worst] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    format!("{median:.3} and {worst:.3} ms")
}

fn requests<W: Workload>() {
    let cpu = Device::flex();
    let (net, x) = (W::new(&cpu), W::data(1, &cpu).0);
    let (count, model) = (
        calls_per_round(&net, &x),
        wrap(&net, vec![cpu.clone(); replicas()]),
    );
    let request = |_| -> Job {
        let (model, x) = (model.clone(), x.clone());
        Box::new(move || {
            drop(black_box(
                model.par_run(x.clone(), W::logits).expect("an output"),
            ))
        })
    };
    let copies = (0..CLIENTS).map(|_| by_hand(&net, &x, &cpu)).collect();
    let [ours, theirs] = [(); 2].map(|()| Latencies::default());
    let contenders = vec![
        (
            "ours",
            timed(clients(
                (0..CLIENTS).map(request).collect(),
                false,
                count,
                &ours,
            )),
        ),
        ("by hand", timed(clients(copies, true, count, &theirs))),
    ];
    let speed = take_turns(ROUNDS, contenders).speed("ours", "by hand");
    let [ours, theirs] = [ours, theirs].each_ref().map(percentiles);
    println!(
        "{:12} {speed}; median and 99th percentile {ours}, by hand {theirs}",
        W::NAME
    );
}

fn small_batches<W: Workload>() {
    let cpu = Device::flex();
    let (net, x) = (W::new(&cpu), W::data(SMALL_BATCH, &cpu).0);
    let (count, copies) = (
        calls_per_round(&net, &x),
        (0..replicas()).map(|_| by_hand(&net, &x, &cpu)),
    );
    let contenders = vec![
        (
            "ours",
            timed(stream(wrap(&net, vec![cpu.clone(); replicas()]), &x, count)),
        ),
        (
            "by hand",
            timed(clients(
                copies.collect(),
                true,
                count,
                &Latencies::default(),
            )),
        ),
    ];
    println!(
        "{:12} {}",
        W::NAME,
        take_turns(ROUNDS, contenders).speed("ours", "by hand")
    );
}

#[allow(deprecated, reason = "it is the one other device that needs no driver")]
fn ndarray() -> Device {
    Device::ndarray()
}

fn unequal<W: Workload>() {
    let devices = [Device::flex(), ndarray()];
    let (net, x) = (W::new(&devices[0]), W::data(SMALL_BATCH, &devices[0]).0);
    let count = 2 * calls_per_round(&net, &x);
    let copies = devices.iter().map(|device| by_hand(&net, &x, device));
    // Each device alone has the threads that it has in the wrapper, and a quarter of the batches.
    let alone = |device| {
        let mut request = by_hand(&net, &x, device);
        timed(on_threads(
            (replicas() / 2).max(1),
            Box::new(move || (0..count / 4).for_each(|_| request())),
        ))
    };
    let contenders = vec![
        (
            "ours",
            timed(stream(wrap(&net, devices.to_vec()), &x, count)),
        ),
        (
            "by hand",
            timed(clients(
                copies.collect(),
                true,
                count,
                &Latencies::default(),
            )),
        ),
        ("flex", alone(&devices[0])),
        ("ndarray", alone(&devices[1])),
    ];
    let times = take_turns(ROUNDS / 2, contenders);
    let speed = |name, batches: usize| 1e3 * batches as f64 / times.median(name);
    let [ours, flex, other] = [
        speed("ours", count),
        speed("flex", count / 4),
        speed("ndarray", count / 4),
    ];
    let (ratio, at_once) = (ours / (flex + other), times.speed("ours", "by hand"));
    println!(
        "{:12} {ratio:.2}: {ours:.0} batches per second, against {flex:.0} and {other:.0}; {at_once} of a hand-made thread for each, both at once",
        W::NAME
    );
}

/// Decodes 8 rows, each of which adds a token of 64 numbers to its cache in every step.
fn kept() {
    let config = DataParallelConfig::new().with_report(true);
    let layer = nn::LinearConfig::new(64, 64).init(&Device::flex());
    let model = config
        .init(layer, [Device::flex(), ndarray()])
        .expect("a wrapper");
    let mut input = (
        Tensor::<3>::ones([8, 1, 64], &Device::flex()),
        None::<Kept<Tensor<3>>>,
    );
    for length in 1..=1000 {
        input = model
            .par_run(input, |layer, (token, cache)| {
                let past = cache.map(Kept::into_inner).into_iter();
                let cache = Tensor::cat(past.chain([layer.forward(token)]).collect(), 1);
                (cache.clone().mean_dim(1), Some(Kept::new(cache)))
            })
            .expect("a token");
        let report = model.take_report().expect("a report");
        if [10, 100, 1000].contains(&length) {
            let traffic = &report.traffic[0];
            println!(
                "token {length}: {} bytes",
                traffic.batch_bytes + traffic.weight_bytes
            );
        }
    }
}

fn main() {
    type Runs<'a> = &'a [fn()];
    let parts: [(_, _, Runs<'_>); 5] = [
        (
            "service",
            "one-row requests from 32 threads to a Service",
            &[
                service::compare::<Mlp>,
                service::compare::<Cnn>,
                service::compare::<Transformer>,
            ],
        ),
        (
            "requests",
            "one-row requests from 32 threads through par_run, as a share of hand-made threads' speed",
            &[requests::<Mlp>, requests::<Cnn>, requests::<Transformer>],
        ),
        (
            "stream",
            "a stream of 4-row batches, likewise",
            &[
                small_batches::<Mlp>,
                small_batches::<Cnn>,
                small_batches::<Transformer>,
            ],
        ),
        (
            "unequal",
            "that stream on two back ends, as a share of the sum of their speeds",
            &[unequal::<Mlp>, unequal::<Cnn>, unequal::<Transformer>],
        ),
        ("kept", "bytes moved per step with a kept cache", &[kept]),
    ];
    for (_, title, runs) in parts.into_iter().filter(|(part, ..)| is_wanted(part)) {
        println!("\n{title}");
        runs.iter().for_each(|run| run());
    }
}
