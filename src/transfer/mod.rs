//! Moving tensors between devices. Every transfer goes through here, to be ordered and counted.

mod bucket;
mod health;
mod topology;

use std::sync::Mutex;
use std::time::Duration;

use burn::module::Module;
use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};

pub(crate) use bucket::{Bucket, balance, pack, plan_buckets, unpack};
pub(crate) use health::flush;
pub(crate) use topology::{HOME, Topology};

use crate::devices::Class;
use crate::error::{Error, catch};
use crate::lock::lock;
use crate::report::{Cargo, Meter};
use crate::tensor::{Flat, rename_kind, tracked, with_context};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
pub(crate) const DEFAULT_BUCKET_BYTES: usize = 16 << 20;

/// How one wrapper's transfers are made.
#[derive(Debug)]
pub(crate) struct Wire {
    pub(crate) timeout: Duration,
    pub(crate) bucket_bytes: usize,
    pub(crate) meter: Meter,
}

impl Default for Wire {
    fn default() -> Self {
        Self {
            timeout: DEFAULT_TIMEOUT,
            bucket_bytes: DEFAULT_BUCKET_BYTES,
            meter: Meter::default(),
        }
    }
}

impl Wire {
    /// `tensor` on `target`, with its autodiff state. A tensor that is there already stays as it is.
    pub(crate) fn send<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        target: &Device,
        cargo: Cargo,
    ) -> Result<Tensor<D, K>, Error> {
        let source = tensor.device();
        if source == *target {
            return Ok(tensor);
        }
        let dtype = tensor.dtype();
        let bytes = tensor.shape().num_elements() * dtype.size();
        self.meter.transfer([&source, target], cargo, bytes);

        // Back ends store bools in different types, and `to_device` does not convert them.
        if dtype.is_bool() && dtype != target.settings().bool_dtype.into() {
            let target = target.clone().without_autodiff();
            return Ok(Tensor::from_data(self.read(tensor)?, &target));
        }
        let leaves_servers =
            Class::of(&source) == Class::Remote && Class::of(target) != Class::Remote;
        if leaves_servers && dtype.is_float() && tracked(&tensor).is_none() {
            // What `to_device` would do, but with a deadline.
            let target = target.clone().without_autodiff();
            let moved = Tensor::<D>::from_data(self.read(tensor)?, (&target, dtype));
            return Ok(rename_kind(with_context(moved, &source)));
        }
        self.carry(&source, target, || tensor.to_device(target))
    }

    /// As `send`, but uncounted: for the few floats that only serve bookkeeping.
    pub(crate) fn send_aside(&self, tensor: Flat, target: &Device) -> Result<Flat, Error> {
        match tensor.device() {
            source if source == *target => Ok(tensor),
            source => self.carry(&source, target, || tensor.to_device(target)),
        }
    }

    /// Moves what a visitor cannot: constant tensors, and parameters that are not plain floats.
    pub(crate) fn send_rest<M: Module>(&self, module: M, target: &Device) -> Result<M, Error> {
        let devices = module.devices();
        let Some(source) = devices.iter().find(|&device| device != target) else {
            return Ok(module);
        };
        self.carry(source, target, || module.to_device(target))
    }

    /// Runs a `transfer` of burn's, with the care that its two devices need.
    fn carry<T>(
        &self,
        source: &Device,
        target: &Device,
        transfer: impl FnOnce() -> T,
    ) -> Result<T, Error> {
        if Class::of(source) != Class::Remote {
            return Ok(in_turn(source, target, transfer));
        }
        // A server that is told to fetch from a dead one closes its own session.
        self.probe(source)?;
        let moved = transfer();
        if Class::of(target) == Class::Remote {
            self.await_arrival(source, target)?;
        }
        Ok(moved)
    }
}

/// An uncounted move to or from the CPU, which needs none of the care of one between GPUs or servers.
#[cfg(feature = "flex")]
pub(crate) fn cpu_hop(tensor: Tensor<2>, target: &Device) -> Tensor<2> {
    match tensor.device() == *target {
        true => tensor,
        false => tensor.to_device(target),
    }
}

/// Issues one transfer between GPUs at a time, in the whole process.
///
/// Between CUDA cards a transfer is an untagged NCCL send and receive, queued on two devices with
/// no common lock: two threads could pair the wrong ones. Other transfers go through host memory,
/// and take no lock, since they can wait on a network or on rayon.
fn in_turn<T>(source: &Device, target: &Device, transfer: impl FnOnce() -> T) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    let between_gpus = [source, target].map(Class::of) == [Class::Gpu; 2];
    let _turn = between_gpus.then(|| lock(&TURN));
    transfer()
}

/// Runs `work`, which talks to `device` alone, and blames that device for any failure.
fn on_device<T>(device: &Device, work: impl FnOnce() -> Result<T, String>) -> Result<T, Error> {
    catch(work)
        .flatten()
        .map_err(|message| Error::on_device(device, message))
}
