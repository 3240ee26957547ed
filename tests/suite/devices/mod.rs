//! The device suite: one set of checks for any list of devices.
//!
//! `DP_TEST_DEVICES` names the list as `parse_devices` reads it, and may also say `ndarray`.
//! A device that is missing fails the suite.

mod features;
mod group;
mod precision;
mod training;

use burn::prelude::*;
use burn_data_parallel::{DataParallel, DataParallelConfig, NotWrapped, parse_devices};

use crate::common::*;

/// A home and the devices of the replicas.
struct Setup {
    home: Device,
    replicas: Vec<Device>,
}

impl Setup {
    fn wrap<M: NotWrapped>(&self, build: impl Fn(&Device) -> M) -> DataParallel<M> {
        self.wrap_with(DataParallelConfig::new(), build)
    }

    fn wrap_with<M: NotWrapped>(
        &self,
        config: DataParallelConfig,
        build: impl Fn(&Device) -> M,
    ) -> DataParallel<M> {
        config
            .init(build(&self.home), self.replicas.clone())
            .unwrap()
    }

    /// Enough rows for two on each replica, and one over.
    fn rows(&self) -> usize {
        2 * self.replicas.len() + 1
    }

    #[track_caller]
    fn assert_home(&self, devices: &[Device]) {
        assert!(
            devices.iter().all(|device| *device == self.home),
            "{devices:?}"
        );
    }
}

fn listed() -> Vec<Device> {
    let list = std::env::var("DP_TEST_DEVICES").unwrap_or_else(|_| "cpu:1,ndarray".to_owned());
    let entry = |entry: &str| match entry.trim() {
        "ndarray" => vec![ndarray()],
        entry => parse_devices(entry).unwrap_or_else(|error| panic!("{error}")),
    };
    list.split(',').flat_map(entry).collect()
}

/// The list in both orders with the home on its first device, and then with a home outside it.
fn setups() -> Vec<Setup> {
    let forward = listed();
    let backward: Vec<_> = forward.iter().rev().cloned().collect();
    let mut away = forward.clone();
    away.retain(|device| *device != flex());
    if away.len() < 2 {
        away = vec![away.pop().unwrap_or_else(ndarray); 2];
    }
    let homes = [forward[0].clone(), backward[0].clone(), flex()];
    let setup = |(home, replicas): (Device, _)| Setup {
        home: home.autodiff(),
        replicas,
    };
    homes
        .into_iter()
        .zip([forward, backward, away])
        .map(setup)
        .collect()
}

/// Checks, inside a replica, that the module and its input are on one device.
#[track_caller]
fn assert_placed(net: &impl Module, x: &Tensor<2>) {
    assert_eq!(net.devices(), [x.device()]);
}
