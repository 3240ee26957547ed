//! Training across hosts. `benches/links/run` makes the hosts, and starts this program on each.

mod bulk;
mod chart;
#[path = "../common/mod.rs"]
mod common;
mod compute;
mod cores;
mod predict;
mod table;
mod train;
mod wait;

use std::net::TcpListener;

use burn::backend::Flex;
use burn::prelude::*;
use burn::server::{RemoteServer, WebSocketTransport};
use burn_data_parallel::{ProcessGroup, parse_devices};

fn serve(address: &str) {
    let listener = TcpListener::bind(address).expect("a port");
    println!("ws://{}", listener.local_addr().expect("an address"));
    RemoteServer::new([Device::flex()])
        .with_custom_op::<Flex, _>(wait::OP, |_, _, _| wait::sleep())
        .serve(WebSocketTransport::from_listener(listener))
        .expect("a server");
}

fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let group = || ProcessGroup::from_env().expect("a group");
    let devices = |list| parse_devices(list).expect("devices");
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => serve(address),
        ["train", list] => train::measure(&group(), &devices(list)),
        ["bulk", model, way] => bulk::measure(&group(), model, way),
        ["bulk-calls", folder] => bulk::measure_calls(&group(), folder),
        ["bulk-saving", folder] => bulk::measure_saving(&group(), folder),
        ["threads", count] => bulk::measure_threads(count.parse().expect("a number")),
        ["bulk-table"] => bulk::print_table(),
        ["cores"] => cores::measure(),
        ["cores", workload] => cores::serve(&group(), workload),
        ["compute", list] => compute::measure(&devices(list)),
        ["messages"] => predict::measure_messages(&group()),
        ["predict", message] => predict::print(message.parse().expect("a time")),
        ["table"] => {
            let table = table::Table::read();
            if let Some(path) = std::env::var_os("DP_BENCH_CHART") {
                chart::draw(path.as_ref(), &table).expect("a chart");
            }
            table.print();
        }
        _ => println!("this benchmark needs hosts; start it with benches/links/run"),
    }
}
