//! Quietening the threads of remote devices.
//!
//! Each session has a thread that wakes every 150 µs while it has nothing to do, and burn never ends it. With several
//! sessions per worker, and more after each fault, a trainer would spend its cores on these threads. A thread is also
//! woken when it gets work, so its timer can be allowed to be very late. Only Linux has that setting, the timer slack.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use burn::backend::{
    DeviceHandle, DeviceId, DeviceOps, DeviceService, DeviceServiceStage, DispatchDevice,
};
use burn::tensor::{Device, Tensor};

/// Whether burn's `fusion` is on, which gives each remote device a second polling thread, upstream of the first.
const HAS_FUSION: bool = cfg!(any(feature = "cuda", feature = "rocm", feature = "wgpu"));

/// A dummy service whose `init` burn runs on a device's own thread, where it raises that thread's timer slack.
struct Guest<const UPSTREAM: bool>;

impl<const UPSTREAM: bool> DeviceService for Guest<UPSTREAM> {
    fn init(_: DeviceId) -> Self {
        #[cfg(target_os = "linux")]
        let _ = nix::sys::prctl::set_timerslack(1_000_000_000);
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

/// Makes burn's polling threads for a remote `device` wake rarely while idle, to save CPU time. This waits for those
/// threads, so the device's connection must not be stuck.
pub(super) fn quieten(device: &Device) {
    if let DispatchDevice::Remote(remote) = device.as_dispatch() {
        DeviceHandle::<Guest<false>>::new(remote.id());
        HAS_FUSION.then(|| DeviceHandle::<Guest<true>>::new(remote.id()));
    }
}

/// Makes burn release the socket of a remote `device` whose connection has closed. burn does so only after a failed
/// write, so this writes a few times.
pub(super) fn release_socket(device: Device) {
    thread::spawn(move || {
        for _ in 0..3 {
            drop(Tensor::<1>::from_floats([0.0], &device));
            let _ = device.flush();
            thread::sleep(Duration::from_millis(20));
        }
    });
}
