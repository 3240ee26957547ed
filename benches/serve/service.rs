//! One-row requests to a `Service`, against hand-made threads and a hand-made batcher.

use std::hint::black_box;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use burn::prelude::*;
use burn_data_parallel::ServiceConfig;

use crate::common::{Job, Workload, on_threads, replicas, take_turns, timed};
use crate::{CLIENTS, Latencies, ROUNDS, by_hand, calls_per_round, clients, percentiles, wrap};

const MAX_BATCH: usize = 32;

type Request = (Tensor<2>, Sender<Tensor<2>>);

/// A thread per core, each of which takes all that waits, up to a `Service`'s default of rows.
fn batcher<W: Workload>(net: &W) -> Sender<Request> {
    let (queue, waiting) = channel::<Request>();
    let waiting = Arc::new(Mutex::new(waiting));
    for _ in 0..replicas() {
        let (net, waiting) = (net.valid(), waiting.clone());
        let next_batch = move || {
            let waiting = waiting.lock().expect("no panic");
            let first = waiting.recv().ok()?;
            Some(
                [first]
                    .into_iter()
                    .chain(waiting.try_iter())
                    .take(MAX_BATCH)
                    .unzip::<_, _, Vec<_>, Vec<_>>(),
            )
        };
        let serve = move || {
            while let Some((inputs, replies)) = next_batch() {
                let outputs = net.logits(Tensor::cat(inputs, 0)).split(1, 0);
                replies
                    .iter()
                    .zip(outputs)
                    .for_each(|(reply, y)| drop(reply.send(y)));
            }
        };
        std::thread::spawn(on_threads(1, Box::new(serve)));
    }
    queue
}

pub(crate) fn compare<W: Workload>() {
    let cpu = Device::flex();
    let (net, x) = (W::new(&cpu), W::data(1, &cpu).0);
    let (count, queue) = (2 * calls_per_round(&net, &x), batcher(&net));
    let service = ServiceConfig::new()
        .with_max_batch(MAX_BATCH)
        .init(wrap(&net, vec![cpu.clone(); replicas()]), W::logits)
        .expect("a service");
    let ours = |_| -> Job {
        let (service, x) = (service.clone(), x.clone());
        Box::new(move || drop(black_box(service.call(x.clone()).expect("an output"))))
    };
    let batched = |_| -> Job {
        let (queue, x, (reply, answer)) = (queue.clone(), x.clone(), channel());
        Box::new(move || {
            queue.send((x.clone(), reply.clone())).expect("a batcher");
            drop(black_box(answer.recv()));
        })
    };
    let copies = |count| (0..count).map(|_| by_hand(&net, &x, &cpu)).collect();
    let latencies = [(); 5].map(|()| Latencies::default());
    let contenders = vec![
        (
            "ours",
            timed(clients(
                (0..CLIENTS).map(ours).collect(),
                false,
                count,
                &latencies[0],
            )),
        ),
        (
            "threads",
            timed(clients(copies(CLIENTS), true, count, &latencies[1])),
        ),
        (
            "batcher",
            timed(clients(
                (0..CLIENTS).map(batched).collect(),
                false,
                count,
                &latencies[2],
            )),
        ),
        (
            "alone",
            timed(clients(vec![ours(0)], false, count / 4, &latencies[3])),
        ),
        (
            "bare",
            timed(clients(copies(1), true, count / 4, &latencies[4])),
        ),
    ];
    let times = take_turns(ROUNDS, contenders);
    let [ours, threads, batcher, alone, bare] = latencies.each_ref().map(percentiles);
    println!(
        "{:12} {} of threads, {} of the batcher",
        W::NAME,
        times.speed("ours", "threads"),
        times.speed("ours", "batcher")
    );
    println!(
        "{:12} median and 99th percentile {ours}; threads {threads}; batcher {batcher}",
        ""
    );
    println!("{:12} one client {alone}; the bare model {bare}", "");
}
