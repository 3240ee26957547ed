//! Quietening the thread of a remote device whose session has closed.
//!
//! Each remote device has a thread that wakes every 150 µs, and burn never ends it. A run that
//! outlives hundreds of faults would spend its cores on those. So the thread is given a task that
//! sleeps.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use burn::backend::{
    DeviceHandle, DeviceId, DeviceOps, DeviceService, DeviceServiceStage, DispatchDevice,
};
use burn::tensor::{Device, Tensor};

/// With burn's `fusion` a device has a second such thread, upstream of the first.
const HAS_FUSION: bool = cfg!(any(feature = "cuda", feature = "rocm", feature = "wgpu"));

struct Sleeper<const UPSTREAM: bool>;

impl<const UPSTREAM: bool> DeviceService for Sleeper<UPSTREAM> {
    fn init(_: DeviceId) -> Self {
        Self
    }

    fn utilities(&self) -> Arc<dyn std::any::Any + Send + Sync> {
        Arc::new(())
    }

    fn stage() -> DeviceServiceStage {
        match UPSTREAM {
            true => DeviceServiceStage::Upstream,
            false => DeviceServiceStage::Downstream,
        }
    }
}

/// For a device that nothing will touch again. Whatever did would wait for ever.
pub(crate) fn sleep_for_good(device: Device) {
    quieten(device, true);
}

/// For a device whose tensors may still be dropped. It does its work a few times a second.
pub(crate) fn doze(device: Device) {
    quieten(device, false);
}

fn quieten(device: Device, for_good: bool) {
    let DispatchDevice::Remote(remote) = device.as_dispatch() else {
        return;
    };
    let id = remote.id();
    thread::spawn(move || {
        // burn lets go of the socket only when a write to it has failed.
        for _ in 0..3 {
            drop(Tensor::<1>::from_floats([0.0], &device));
            let _ = device.flush();
            thread::sleep(Duration::from_millis(20));
        }
        if HAS_FUSION {
            thread::spawn(move || occupy::<true>(id, for_good));
        }
        occupy::<false>(id, for_good);
    });
}

fn occupy<const UPSTREAM: bool>(id: DeviceId, for_good: bool) {
    const NAP: Duration = Duration::from_millis(200);
    let handle = DeviceHandle::<Sleeper<UPSTREAM>>::new(id);
    if for_good {
        handle.submit(|_| thread::sleep(Duration::MAX));
        return handle.flush_queue();
    }
    while handle.submit_blocking(|_| thread::sleep(NAP)).is_ok() {
        // A thread with many tensors to drop gets its turn.
        thread::sleep(NAP / 200);
    }
}
