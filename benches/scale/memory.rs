//! Peak heap memory and time, at one size and at ten times that.

use burn::prelude::*;
use burn_data_parallel::{DataParallel, DataParallelConfig, Loss};
use peak_alloc::PeakAlloc;

use crate::common::{Data, Mlp, Transformer, Workload, take_turns, timed, wrapped_step};
use crate::{home, wrap};

#[global_allocator]
pub(crate) static HEAP: PeakAlloc = PeakAlloc;

/// The megabytes that `call` needs, once the back end has its own buffers.
pub(crate) fn peak_of(mut call: impl FnMut()) -> f64 {
    call();
    let before = HEAP.current_usage();
    HEAP.reset_peak_usage();
    call();
    (HEAP.peak_usage() - before) as f64 / 1e6
}

/// The megabytes that one `par_backward` needs beyond the model and the batch.
fn peak<W: Workload>(model: &DataParallel<W>, data: &Data) -> f64 {
    peak_of(|| {
        // The copies that a changed clone makes go with it, so each call makes its own.
        let model = model.clone().unfreeze();
        let step = model.par_backward(data.clone(), |net, data| Loss::mean(net.loss(data)));
        drop(step.expect("a step"));
    })
}

pub(crate) fn growth() {
    println!(
        "{:34}{:>12}{:>12}{:>10}{:>10}",
        "Ten times the", "ms", "peak MB", "time x", "memory x"
    );
    for (name, sizes) in [
        (
            "batch (512 rows)",
            [(512, vec![1024; 2]), (5120, vec![1024; 2])],
        ),
        (
            "parameters (one layer of 1,024)",
            [(64, vec![1024]), (64, vec![10_240])],
        ),
        // Much deeper, the gradients vanish into subnormal numbers, which are slow on some processors.
        (
            "layers (3 of 784)",
            [(64, vec![784; 3]), (64, vec![784; 30])],
        ),
    ] {
        let [small, large] = sizes.map(|(rows, widths)| {
            let model = wrap(
                &DataParallelConfig::new(),
                Mlp::with_hidden(&widths, &home()),
            );
            let data = Mlp::data(rows, &home());
            (peak(&model, &data), timed(wrapped_step(model, data)))
        });
        let times = take_turns(7, vec![("small", small.1), ("large", large.1)]);
        let (time, growth) = (times.median("small"), times.speed("small", "large").median);
        println!(
            "{name:34}{time:12.1}{:12.1}{growth:10.1}{:10.1}",
            small.0,
            large.0 / small.0
        );
    }

    #[allow(deprecated, reason = "it is the one other device that needs no driver")]
    let devices = [Device::flex(), Device::ndarray()];
    let net = Mlp::with_hidden(&[784; 100], &home());
    let megabytes = 4.0 * net.num_params() as f64 / 1e6;
    let model = DataParallel::new(net, devices).expect("a wrapper");
    let copies = peak(&model, &Mlp::data(2, &home())) / megabytes;
    println!(
        "On the home and one other device, a call on a {megabytes:.0} MB model peaks at {copies:.2} \
         times its size; one copy of the weights and two of the gradients would be 3"
    );
}

pub(crate) fn micro_batches() {
    let rows = Transformer::ROWS;
    let pieces = DataParallelConfig::new().with_micro_batch(rows / crate::common::replicas());
    for (name, config) in [("without", DataParallelConfig::new()), ("with", pieces)] {
        let model = wrap(&config, Transformer::new(&home()));
        let [small, large] =
            [rows, 10 * rows].map(|n| peak(&model, &Transformer::data(n, &home())));
        println!(
            "transformer {name} micro-batches: {small:.1} MB at {rows} rows, {large:.1} MB at ten \
             times as many ({:.2}x)",
            large / small
        );
    }
}
