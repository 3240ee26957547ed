//! All that `.ci/bundle` takes to a machine with a card. It is one program, since each would hold
//! its own copy of burn. `DP_TEST_DEVICES` names the devices.
#![allow(dead_code, unused_imports, reason = "it uses a part of each module")]

mod all_reduce;
#[path = "../../benches/common/mod.rs"]
mod bench;
#[path = "../suite/common/mod.rs"]
mod common;
#[path = "../suite/devices/mod.rs"]
mod devices;
#[path = "../../examples/digits.rs"]
mod digits;
mod full_card;
mod races;
mod rounding;
mod speed;
#[path = "../../worker/src/main.rs"]
mod worker;

use clap::Parser;

fn listed() -> String {
    std::env::var("DP_TEST_DEVICES").unwrap_or_else(|_| "cpu:2".to_owned())
}

fn cards() -> Vec<burn::tensor::Device> {
    burn_data_parallel::parse_devices(&listed()).unwrap()
}

#[test]
#[ignore = "the bundle's script runs it"]
fn train_digits() {
    let args = ["digits", "--devices", &listed(), "--report"];
    digits::run(&digits::Args::parse_from(args)).unwrap();
}

#[test]
#[ignore = "the bundle's script runs it"]
fn native_all_reduce() {
    all_reduce::check(&cards());
}

#[test]
#[ignore = "the bundle's script runs it"]
fn serve() {
    let args = ["worker", "--devices", &listed(), "--listen", "127.0.0.1:0"];
    worker::run(&worker::Args::parse_from(args)).unwrap();
}
