//! What the examples share: the data, two small models and the device flags.
#![allow(dead_code, unused_imports, reason = "each example uses a part")]

mod data;
mod models;

use std::process::ExitCode;

use burn::prelude::*;
use burn_data_parallel::{Error, ProcessGroup, available_devices, parse_devices};

pub(crate) use data::{Batch, Digit, accuracy, load_digits, shuffled};
pub(crate) use models::{Cnn, Mlp, cross_entropy};

pub(crate) type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Prints an error as its message, where `main` would print its `Debug` form.
pub(crate) fn exit(outcome: Outcome) -> ExitCode {
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

#[derive(clap::Args)]
pub(crate) struct DeviceArgs {
    /// The replicas' devices, such as cuda:0,cuda:1 or cpu:4 or ws://host:3000 [default: all]
    #[arg(long)]
    devices: Option<String>,

    /// This many replicas, dealt out over the devices [default: one on each]
    #[arg(long)]
    replicas: Option<usize>,
}

impl DeviceArgs {
    pub(crate) fn devices(&self) -> Result<Vec<Device>, Error> {
        self.or_else(available_devices)
    }

    /// The devices that the flags name, or else this process's share of its machine.
    pub(crate) fn devices_in(&self, group: &ProcessGroup) -> Result<Vec<Device>, Error> {
        self.or_else(|| group.devices())
    }

    fn or_else(&self, default: impl FnOnce() -> Vec<Device>) -> Result<Vec<Device>, Error> {
        let devices = match &self.devices {
            Some(list) => parse_devices(list)?,
            None => default(),
        };
        match self.replicas.unwrap_or(devices.len()) {
            0 => Err(Error::NoDevices),
            // The wrapper refuses more than 1,024 devices, so a longer list would only waste memory.
            count => Ok(devices.into_iter().cycle().take(count.min(1025)).collect()),
        }
    }
}
