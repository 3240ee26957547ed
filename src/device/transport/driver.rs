//! The few calls that the transport makes to burn.
//!
//! The calls are behind a trait so that tests can put a fake in burn's place, and see which calls are made and in what
//! order. All the synchronisation that a device needs is done by the trait's callers, so the fake can check it.

use std::fmt::Debug;
use std::time::Duration;

use burn::tensor::{Device, TensorData};
use futures_lite::FutureExt;
use futures_lite::future::{block_on, poll_once};

use super::deadline;
use crate::compat::{Kind, read_on_helper_thread};
use crate::device::Endpoint;
use crate::util::tensor::{AnyTensor, Flat};

/// A read in progress. Calling it waits at most the given time, and returns the data, or `None` if none has come yet.
pub(crate) type Pending = Box<dyn FnMut(Duration) -> Result<Option<TensorData>, String>>;

/// The calls to burn that copy, upload and read tensors, behind a trait so that tests can fake them. Each may panic, as
/// burn's do.
pub(crate) trait Driver: Debug + Send + Sync {
    /// Returns each of the replicas' `devices` with its name and the class of its back end.
    fn open(&self, devices: &[Device]) -> Vec<Endpoint> {
        devices.iter().map(Endpoint::new).collect()
    }

    /// Announces that a tensor is about to be sent between two devices. A test's fake then assumes that both may have
    /// unfinished work queued. The real implementation does nothing.
    fn expect_transfer(&self, _source: &Endpoint, _target: &Endpoint) {}

    /// Starts burn's own transfer, which may still be under way when this returns.
    fn copy(&self, tensor: AnyTensor, source: &Endpoint, target: &Endpoint) -> AnyTensor;

    /// Uploads `data` to `target` as a flat tensor without autodiff.
    fn upload(&self, data: TensorData, target: &Endpoint) -> AnyTensor;

    /// Starts a read, which ends when the current stream on `source` has done all its work so far.
    fn read(&self, tensor: AnyTensor, source: &Endpoint) -> Pending;

    /// Starts to read a fresh one-element tensor. The read waits for the current stream's earlier work, but does not
    /// report the failure of any other tensor.
    fn probe(&self, endpoint: &Endpoint) -> Pending {
        self.read(Flat::zeros([1], &endpoint.device).into(), endpoint)
    }

    /// Submits the work that the current stream has queued, and does not wait for it.
    fn flush(&self, endpoint: &Endpoint) -> Result<(), String>;
}

#[derive(Debug)]
pub(crate) struct BurnDriver;

impl Driver for BurnDriver {
    fn copy(&self, tensor: AnyTensor, source: &Endpoint, target: &Endpoint) -> AnyTensor {
        let moved = tensor.move_to(&target.device);
        // Yield to burn's thread that serves the remote device's connection. The next command to the source or the
        // target would spin until that thread has had a core.
        if source.kind == Kind::Remote {
            std::thread::yield_now();
        }
        moved
    }

    fn upload(&self, data: TensorData, target: &Endpoint) -> AnyTensor {
        AnyTensor::from_data(data, &target.device)
    }

    fn read(&self, tensor: AnyTensor, source: &Endpoint) -> Pending {
        let mut future = match source.kind.is_cpu() || source.kind == Kind::Remote {
            true => tensor.into_data().boxed_local(),
            false => read_on_helper_thread(tensor).boxed_local(),
        };
        // The future is polled once now, because only the first poll sends the read request to a worker.
        let mut data = block_on(poll_once(&mut future));
        Box::new(move |patience| {
            data.take()
                .or_else(|| deadline::wait(&mut future, patience))
                .transpose()
        })
    }

    fn flush(&self, endpoint: &Endpoint) -> Result<(), String> {
        endpoint.device.flush().map_err(|error| error.to_string())
    }
}
