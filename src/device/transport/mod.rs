//! Moving tensors between devices, and waiting for devices.
//!
//! burn has one call for a transfer, `to_device`, but what it does and what can go wrong depends on the
//! two devices. Between CUDA cards it races with kernels, between workers it can wait for ever, and
//! from a GPU it may not copy anything until later. Every transfer of this crate therefore goes
//! through [`Transport`], which takes the care that its path needs, counts its bytes, and gives every
//! wait a deadline. Callers know none of these rules.
//!
//! | File | Job |
//! |---|---|
//! | `driver`, `deadline` | the few calls to burn |
//! | `connector` | the further calls that only workers need |
//! | `path` | the ways from one device to another |
//! | `read` | reading and probing, and what kind of fault a failure is |
//! | `work` | waiting for a result, and the rules of streams |
//! | `flight` | taking tensors along their paths |
//! | `send` | the transfers that callers ask for |
//! | `workers` | the transfers that have a worker in them |
//! | `links` | what the collectives need to know of the devices |
//! | `calls` | the calls that are under way, for the watchdogs of workers |
//! | `health` | which replicas inference can use |
//! | `int_types` | ints between back ends |

mod calls;
pub(crate) mod connector;
pub(crate) mod deadline;
mod driver;
mod flight;
mod health;
mod int_types;
mod links;
mod path;
mod read;
mod send;
mod work;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use burn::tensor::Device;

pub(crate) use calls::Calls;
#[cfg(all(test, feature = "flex"))]
pub(crate) use driver::Pending;
pub(crate) use driver::{BurnDriver, Driver};
pub(crate) use int_types::{convert_ints, default_int};
pub(crate) use path::Path;
pub(crate) use send::Transfer;
#[cfg(feature = "flex")]
pub(crate) use send::cpu_hop;
pub(crate) use workers::Sessions;

use crate::compat::Kind;
use crate::device::report::Meter;
use crate::device::{Endpoint, distinct};
use crate::util::pool::BufferPool;

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
pub(crate) const DEFAULT_CHUNK_BYTES: usize = 16 << 20;

/// Moves tensors between devices and reads them for one `DataParallel`. It enforces that model's timeout, counts the
/// bytes for its report, and tracks which of its devices are lost.
#[derive(Debug)]
pub(crate) struct Transport {
    pub(crate) drivers: Drivers,
    /// The distinct devices that the replicas had at the start, before any restarted worker replaced one.
    known: Vec<Endpoint>,
    pub(crate) timeout: Duration,
    /// The size of a bucket of gradients, if the user has chosen one.
    pub(crate) bucket_bytes: Option<usize>,
    pub(crate) meter: Meter,
    pub(crate) health: health::Health,
    /// Host memory for the weights that arrive from other processes.
    pub(crate) buffers: Arc<BufferPool>,
    /// The start times of the model's calls in progress, so that a watchdog thread can disconnect a remote worker that
    /// blocks one past the timeout. It is `None` if all devices are local.
    calls: Option<Arc<Calls>>,
    /// The NCCL communicators that this model has used stay cached for at least as long as this `Arc` lives.
    #[cfg(feature = "cuda")]
    pub(crate) token: Arc<()>,
}

/// The interfaces through which tensors are copied and read, and remote workers are reached. Tests put fakes here.
#[derive(Clone, Debug)]
pub(crate) struct Drivers {
    pub(crate) devices: Arc<dyn Driver>,
    /// The extra connections through which remote workers fetch tensors from each other. If this is `None`, a tensor
    /// goes from worker to worker through this process's memory.
    pub(crate) network: Option<Arc<Sessions>>,
}

impl Transport {
    /// Sets up transfers among the devices of `replicas` and `home`, the model's own device, with reporting off.
    pub(crate) fn new(
        drivers: Drivers,
        replicas: &[Endpoint],
        home: Option<&Device>,
        timeout: Duration,
    ) -> Self {
        let mut transport = Self {
            drivers,
            known: distinct(replicas).into_iter().cloned().collect(),
            timeout,
            bucket_bytes: None,
            meter: Meter::default(),
            health: health::Health::new(replicas),
            buffers: Arc::default(),
            calls: None,
            #[cfg(feature = "cuda")]
            token: Arc::default(),
        };
        let home = home.map(|home| transport.locate(home));
        let all = distinct(replicas.iter().chain(&home));
        if all.iter().any(|endpoint| endpoint.kind == Kind::Remote) {
            let starts = Default::default();
            transport.calls = Some(Arc::new(Calls { timeout, starts }));
        }
        all.iter().for_each(|endpoint| transport.watch(endpoint));
        transport
    }

    /// If `endpoint` is a remote worker, has a watchdog thread disconnect it when it is silent and blocks one of this
    /// model's calls past the timeout. burn's own waits have no deadline.
    fn watch(&self, endpoint: &Endpoint) {
        if let (Some(network), Some(calls)) = (self.network_of(endpoint), &self.calls) {
            network.connector.watch(endpoint, calls);
        }
    }

    /// Returns the manager of the connections to workers if `endpoint` is a remote device, and `None` for a local one.
    fn network_of(&self, endpoint: &Endpoint) -> Option<&Sessions> {
        let network = self.drivers.network.as_deref();
        network.filter(|_| endpoint.kind == Kind::Remote)
    }

    /// The most bytes in one transfer between devices.
    pub(crate) fn chunk_bytes(&self) -> usize {
        self.bucket_bytes.unwrap_or(DEFAULT_CHUNK_BYTES)
    }

    /// Whether one of the model's replicas runs on the device `endpoint`, or did at the start.
    pub(crate) fn serves(&self, endpoint: &Endpoint) -> bool {
        self.known.contains(endpoint) || self.health.has(endpoint)
    }

    /// Whether `devices` are at least as many as the devices that the replicas run on. A copy to fewer devices, as for
    /// a call that uses only some replicas, is not worth an NCCL communicator of its own.
    #[cfg(feature = "cuda")]
    pub(crate) fn are_all(&self, devices: &[Endpoint]) -> bool {
        devices.len() >= self.known.len()
    }

    pub(crate) fn locate(&self, device: &Device) -> Endpoint {
        let known = self.known.iter().find(|known| known.device == *device);
        known.cloned().unwrap_or_else(|| Endpoint::new(device))
    }

    /// Returns `device` with its name and back end. The caller's guess `likely` is reused if it is that device.
    pub(crate) fn locate_near(&self, device: &Device, likely: &Endpoint) -> Endpoint {
        match likely.device == *device {
            true => likely.clone(),
            false => self.locate(device),
        }
    }
}
