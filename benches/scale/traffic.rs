//! Bytes, transfers and time on remote devices, served from this process over loopback.
//!
//! Run it with `RUST_LOG=warn`, or the servers log every transfer.

use std::net::TcpListener;

use burn::prelude::*;
use burn::server::{RemoteServer, WebSocketTransport};
use burn_data_parallel::{DataParallelConfig, parse_devices};

use crate::common::{Mlp, Workload, take_turns, timed, wrapped_step};
use crate::home;

fn serve() -> Device {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a port");
    let url = format!("ws://{}", listener.local_addr().expect("an address"));
    let transport = WebSocketTransport::from_listener(listener);
    std::thread::spawn(|| RemoteServer::new([Device::flex()]).serve(transport));
    parse_devices(&url).expect("a server").remove(0)
}

pub(crate) fn measure() {
    // The home is one of the devices, and each other is a server of its own.
    let mut devices = vec![Device::flex()];
    devices.extend((1..16).map(|_| serve()));
    let net = || Mlp::with_hidden(&[128; 40], &home());
    let bytes = 4.0 * net().num_params() as f64;
    println!(
        "One step of a {:.1} MB model with 82 tensors; traffic is in model sizes",
        bytes / 1e6
    );
    println!("devices  busiest  home  via the home alone  transfers     ms  ms unpacked");

    for count in [2, 4, 8, 16] {
        let contender = |config: DataParallelConfig| {
            let model = config
                .init(net(), devices[..count].to_vec())
                .expect("a wrapper");
            (model.clone(), wrapped_step(model, Mlp::data(64, &home())))
        };
        let (counted, mut step) = contender(DataParallelConfig::new().with_report(true));
        step();
        let traffic = counted.take_report().expect("a report").traffic;
        let moved: Vec<_> = traffic
            .iter()
            .map(|t| (t.weight_bytes + t.gradient_bytes) as f64 / bytes)
            .collect();
        let transfers = traffic.iter().map(|t| t.transfers).sum::<u64>() / 2;

        let times = take_turns(
            5,
            vec![
                ("packed", timed(contender(DataParallelConfig::new()).1)),
                (
                    "unpacked",
                    timed(contender(DataParallelConfig::new().with_bucket_bytes(1)).1),
                ),
            ],
        );
        println!(
            "{count:7}{:9.2}{:6.2}{:20}{transfers:11}{:7.0}{:13.0}",
            moved.iter().copied().fold(0.0, f64::max),
            moved[0],
            2 * (count - 1),
            times.median("packed"),
            times.median("unpacked"),
        );
    }
}
