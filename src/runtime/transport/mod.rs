//! Moving tensors between devices.
//!
//! burn has one call for this, `to_device`, but what it does and what can go wrong depends on the
//! two devices. Between CUDA cards it races with kernels, between servers it can wait for ever, and
//! from a GPU it may not copy anything until later. Every transfer of this crate therefore goes
//! through [`Transport`], which picks a [`Path`] for it, takes the care that this path needs, counts
//! its bytes, and gives every wait a deadline. No other code knows about these things.
//!
//! The unit of work is a *round*: transfers that may run at the same time. A collective is a
//! series of rounds, and a single `send` is a round of one.

mod calls;
mod driver;
#[cfg(all(test, feature = "flex"))]
pub(crate) mod fake;
mod flight;
mod health;
mod inbox;
mod nccl;
mod parcel;
mod path;
mod round;
mod servers;
mod side;

use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::module::Module;
use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};
use parking_lot::Mutex;

pub(crate) use calls::Calls;
pub(crate) use driver::{BurnDriver, Driver, Endpoint};
pub(crate) use health::Read;
use inbox::Sessions;
pub(crate) use path::Path;
pub(crate) use round::{Rounds, Transfer};

use super::{Content, Meter};
use crate::compat::Kind;
use crate::error::Error;
use crate::params::AnyTensor;

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
pub(crate) const DEFAULT_BUCKET_BYTES: usize = 16 << 20;

/// A message over 1 GiB breaks a server's connection. This leaves room, and bounds its buffers.
const MESSAGE_BYTES: usize = 256 << 20;

/// How one wrapper's transfers are made.
#[derive(Debug)]
pub(crate) struct Transport {
    pub(crate) driver: Arc<dyn Driver>,
    /// The devices whose kind has been found already.
    known: Vec<Endpoint>,
    pub(crate) timeout: Duration,
    pub(crate) bucket_bytes: usize,
    /// A larger tensor goes to or from a server in parts.
    pub(crate) message_bytes: usize,
    pub(crate) meter: Meter,
    /// What the watchdogs of its servers look at, if it has any.
    calls: Option<Arc<Calls>>,
    /// The devices that have failed since this was last asked.
    failed: Mutex<Vec<Endpoint>>,
}

impl Default for Transport {
    fn default() -> Self {
        Self::new(Arc::new(BurnDriver), &[])
    }
}

impl Transport {
    /// A transport with the default limits, which counts nothing.
    pub(crate) fn new(driver: Arc<dyn Driver>, endpoints: &[Endpoint]) -> Self {
        Self {
            driver,
            known: distinct(endpoints).into_iter().cloned().collect(),
            timeout: DEFAULT_TIMEOUT,
            bucket_bytes: DEFAULT_BUCKET_BYTES,
            message_bytes: MESSAGE_BYTES,
            meter: Meter::default(),
            calls: None,
            failed: Mutex::default(),
        }
    }

    /// Puts the timeout on every wait for its servers, and for `home` if that is one.
    pub(crate) fn watch_servers(&mut self, home: Option<&Device>) {
        let home = home.map(|home| self.locate(home));
        for server in distinct(self.known.iter().chain(&home)) {
            if server.kind == Kind::Remote {
                let calls = self.calls.get_or_insert_with(|| Calls::new(self.timeout));
                self.driver.watch(server, calls);
            }
        }
    }

    /// Says that work on the devices begins, and lasts until the result is dropped.
    pub(crate) fn begin_work(&self) -> Option<Arc<Instant>> {
        self.calls.as_deref().map(Calls::begin)
    }

    /// Whether a replica is on `endpoint`.
    pub(crate) fn serves(&self, endpoint: &Endpoint) -> bool {
        self.known.contains(endpoint)
    }

    pub(crate) fn locate(&self, device: &Device) -> Endpoint {
        let known = self.known.iter().find(|known| known.device == *device);
        known.cloned().unwrap_or_else(|| Endpoint::new(device))
    }

    /// Where a tensor on `device` is, if `likely` is where it should be.
    pub(crate) fn locate_near(&self, device: &Device, likely: &Endpoint) -> Endpoint {
        match likely.device == *device {
            true => likely.clone(),
            false => self.locate(device),
        }
    }

    /// `tensor` on `target`, with its autodiff state. A tensor that is there already stays as it is.
    pub(crate) fn send<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        target: &Endpoint,
        content: Content,
    ) -> Result<Tensor<D, K>, Error> {
        let source = self.locate(&tensor.device());
        self.send_from(tensor, &source, target, Some(content))
    }

    /// As `send`, but not in the report: for the few numbers that only serve bookkeeping.
    pub(crate) fn send_uncounted<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        target: &Endpoint,
    ) -> Result<Tensor<D, K>, Error> {
        let source = self.locate(&tensor.device());
        self.send_from(tensor, &source, target, None)
    }

    /// As `send`, for a caller that knows where the tensor is.
    pub(crate) fn send_from<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        source: &Endpoint,
        target: &Endpoint,
        content: Option<Content>,
    ) -> Result<Tensor<D, K>, Error> {
        if source == target {
            return Ok(tensor);
        }
        let shape = tensor.shape();
        let transfer = Transfer::new(AnyTensor::new(tensor), source, target);
        Ok(Rounds::single(self, content, transfer)?.into_tensor(shape))
    }

    /// The device through which a tensor must pass if burn moves it by itself, out of this
    /// transport's sight: in a backward pass, in an optimizer, or as a constant of a module.
    ///
    /// # Errors
    ///
    /// If the direct way could give wrong values, and there is no CPU back end to go through.
    pub(crate) fn detour(
        &self,
        source: &Endpoint,
        target: &Endpoint,
    ) -> Result<Option<Endpoint>, Error> {
        let path = Path::between(source, target);
        if source == target || !matches!(path, Path::Nccl | Path::Fetch) {
            return Ok(None);
        }
        match (crate::devices::flex(), path) {
            (Some(host), _) => Ok(Some(Endpoint::new(&host))),
            (None, Path::Fetch) => Ok(None),
            (None, _) => Err(Error::config(
                "this call has burn move tensors between CUDA cards by itself, which is not safe; \
                 train with `par_backward`, or turn on the `cuda` or the `flex` feature of \
                 burn-data-parallel, so that they can go through the host",
            )),
        }
    }

    /// As `detour`, for a tensor that may be on any device of the target's kind.
    pub(crate) fn detour_from_anywhere(
        &self,
        target: &Endpoint,
    ) -> Result<Option<Endpoint>, Error> {
        let other = Endpoint {
            fake_id: usize::MAX,
            main: None,
            ..target.clone()
        };
        self.detour(&other, target)
    }

    /// Has burn move the tensors of `module` that no visitor sees, which are on `source`.
    pub(crate) fn send_constants<M: Module>(
        &self,
        module: M,
        source: &Endpoint,
        target: &Endpoint,
    ) -> Result<M, Error> {
        // burn's read has no deadline, and may happen later and in another stream.
        self.sync([source])?;
        let module = module.to_device(&target.device);
        if [source.kind, target.kind] == [Kind::Remote; 2] {
            self.await_fetch(source, target)?;
        }
        Ok(module)
    }
}

/// Each endpoint once, in the order of first appearance.
pub(crate) fn distinct<'a>(endpoints: impl IntoIterator<Item = &'a Endpoint>) -> Vec<&'a Endpoint> {
    let mut seen = Vec::new();
    for endpoint in endpoints {
        if !seen.contains(&endpoint) {
            seen.push(endpoint);
        }
    }
    seen
}

/// An uncounted move to or from the CPU, inside a replica and its autodiff graph.
#[cfg(feature = "flex")]
pub(crate) fn cpu_hop(tensor: Tensor<2>, target: &Device) -> Tensor<2> {
    use crate::compat::read_tracked_now;
    match (tensor.device() == *target, *target == Device::flex()) {
        (true, _) => tensor,
        (false, true) => read_tracked_now(tensor.to_device(target)),
        (false, false) => read_tracked_now(tensor).to_device(target),
    }
}
