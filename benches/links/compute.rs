//! Real compute on one local replica and one worker, which have a core each.

use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn_data_parallel::{DataParallel, DataParallelConfig};

use crate::common::{Job, Mlp, Transformer, Workload, take_turns, timed, wrapped_step};

/// A bare trainer on `device`, whose step ends when the device has done it.
fn alone<W: Workload>(net: &W, rows: usize, device: &Device) -> Job {
    let device = device.clone().autodiff();
    let (mut net, data) = (Some(net.clone().fork(&device)), W::data(rows, &device));
    let mut optim = AdamConfig::new().init();
    Box::new(move || {
        net = net.take().map(|net| {
            let grads = GradientsParams::from_grads(net.loss(data.clone()).backward(), &net);
            optim.step(1e-4, net, grads)
        });
        device.sync().expect("a device");
    })
}

fn side_by_side(mut first: Job, mut second: Job) -> Job {
    Box::new(move || {
        std::thread::scope(|scope| {
            scope.spawn(&mut second);
            first();
        });
    })
}

fn compare<W: Workload>(name: &str, net: W, rows: usize, devices: &[Device]) {
    let data = W::data(rows, &devices[0].clone().autodiff());
    let half = |device| alone(&net, rows / 2, device);
    let model = DataParallel::new(net.clone(), devices.to_vec()).expect("a wrapper");
    let times = take_turns(
        15,
        vec![
            ("one core", timed(alone(&net, rows, &devices[0]))),
            ("local half", timed(half(&devices[0]))),
            ("remote half", timed(half(&devices[1]))),
            (
                "unconnected",
                timed(side_by_side(half(&devices[0]), half(&devices[1]))),
            ),
            ("wrapper", timed(wrapped_step(model, data.clone()))),
        ],
    );

    let config = DataParallelConfig::new().with_report(true);
    let model = config
        .init(net.clone(), devices.to_vec())
        .expect("a wrapper");
    let mut step = wrapped_step(model.clone(), data);
    (0..5).for_each(|_| step());
    let report = model.take_report().expect("a report");
    let transfers = (report.scatter + report.replicate + report.reduce).as_secs_f64() * 1e3 / 5.0;
    println!(
        "{name:12}{rows:6}{:6.1}{:7.0}{:7.0}{:8.0}{:13.0}{:9.0}{transfers:11.0}{:>18}{:>18}",
        4e-6 * Module::num_params(&net) as f64,
        times.median("one core"),
        times.median("local half"),
        times.median("remote half"),
        times.median("unconnected"),
        times.median("wrapper"),
        times.speed("wrapper", "unconnected"),
        times.speed("wrapper", "one core"),
    );
}

pub(crate) fn measure(devices: &[Device]) {
    println!("Step times in ms. `local` and `remote` are bare burn on half the batch.");
    println!(
        "workload      rows    MB  whole  local  remote  unconnected  wrapper  transfers    \
         of unconnected       of one core"
    );
    let home = devices[0].clone().autodiff();
    for rows in [128, 256, Mlp::ROWS, 2048] {
        compare(Mlp::NAME, Mlp::new(&home), rows, devices);
    }
    for width in [64, 256] {
        let net = Mlp::with_hidden(&[width; 2], &home);
        compare(&format!("mlp, {width}"), net, Mlp::ROWS, devices);
    }
    for rows in [2, 8, Transformer::ROWS] {
        compare(Transformer::NAME, Transformer::new(&home), rows, devices);
    }
}
