//! What a call costs when there is next to nothing to compute.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn_data_parallel::DataParallel;

use crate::common::{Job, take_turns, timed};

const CALLS: usize = 500;

/// The obvious way: a thread and a fork of the model per replica and call.
fn spawn_and_fork(net: &Linear, x: &Tensor<2>, device: &Device, count: usize) -> Tensor<2> {
    let outputs = std::thread::scope(|scope| {
        let spawn = |row| {
            let (net, x) = (net.clone().fork(device), x.clone().narrow(0, row, 1));
            scope.spawn(move || net.forward(x))
        };
        let threads: Vec<_> = (0..count).map(spawn).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("an output"))
            .collect()
    });
    Tensor::cat(outputs, 0)
}

pub(crate) fn compare(device: &Device, count: usize) {
    let (net, x) = (
        LinearConfig::new(4, 4).init(device),
        Tensor::<2>::ones([count, 4], device),
    );
    let model = DataParallel::new(net.clone(), vec![device.clone(); count]).expect("a wrapper");
    let repeat = |call: Box<dyn Fn(&Tensor<2>) -> Tensor<2> + Send>| {
        let x = x.clone();
        timed(Box::new(move || (0..CALLS).for_each(|_| drop(call(&x)))) as Job)
    };
    let (bare, device) = (net.clone(), device.clone());
    let contenders = vec![
        ("bare", repeat(Box::new(move |x| bare.forward(x.clone())))),
        (
            "spawn",
            repeat(Box::new(move |x| spawn_and_fork(&net, x, &device, count))),
        ),
        (
            "wrapper",
            repeat(Box::new(move |x| {
                model
                    .par_run(x.clone(), Linear::forward)
                    .expect("an output")
            })),
        ),
    ];
    let times = take_turns(crate::ROUNDS, contenders);
    let [bare, spawn, wrapper] =
        ["bare", "spawn", "wrapper"].map(|name| times.median(name) * 1e3 / CALLS as f64);
    println!(
        "\nA call on a tiny model: {wrapper:.1} us, which is {} of spawning and forking ({spawn:.1} us); \
         the bare model takes {bare:.1} us",
        times.speed("spawn", "wrapper"),
    );
}
