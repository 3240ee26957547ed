//! The workers that this process is connected to.
//!
//! burn's sessions last as long as the process, so the list of workers is global and never shrinks.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use burn::remote::{ConnectError, RemoteHost};
use burn::tensor::{Device, Tensor};
use parking_lot::Mutex;

use super::idle_thread::{quieten, release_socket};
use super::pulse;
use super::token::{VARIABLE, token_for};
use super::watchdog::Watched;
use crate::compat::Address;
use crate::device::Endpoint;
use crate::device::transport::connector::{Connector, Opening};
use crate::device::transport::{Calls, deadline};
use crate::error::FaultKind;
use crate::util::panics::catch;

const CONNECT_PATIENCE: Duration = Duration::from_secs(30);

const KNOCK_PATIENCE: Duration = Duration::from_secs(2);

/// How long a remote worker may take to answer a ping, or a read on a connection that has no work queued.
const ANSWER_PATIENCE: Duration = Duration::from_secs(1);

static WORKERS: Mutex<Vec<Arc<Worker>>> = Mutex::new(Vec::new());

/// The connections to one remote worker process. Reconnecting makes a new `Worker` with another user name in its URL,
/// since burn would reuse a dead connection to the same URL.
pub(crate) struct Worker {
    address: Address,
    token: Option<String>,
    /// Whether `Worker::connect` made this value, and not the user's own connection through burn. Only then does it
    /// list all the worker's devices, so that a later `connect` can reuse it.
    is_listed: bool,
    watched: Arc<Watched>,
}

impl Worker {
    fn new(address: Address, is_listed: bool) -> Arc<Self> {
        Arc::new(Self {
            token: token_for(&address),
            address,
            is_listed,
            watched: Arc::default(),
        })
    }

    /// Returns the known worker that satisfies `is_it`, or else registers the one that `new` makes.
    fn find(is_it: impl Fn(&Self) -> bool, new: impl FnOnce() -> Arc<Self>) -> Arc<Self> {
        let mut workers = WORKERS.lock();
        let known = workers.iter().find(|worker| is_it(worker)).cloned();
        known.unwrap_or_else(|| workers.push_mut(new()).clone())
    }

    /// Returns the worker that has `device`, and starts to watch the device for hangs, even if the user connected it
    /// through burn. Returns `None` unless the device is reached by WebSocket.
    fn of(device: &Device) -> Option<Arc<Self>> {
        let (address, _) = Address::of(device)?;
        let new = || Self::new(address.clone(), false);
        let worker = Self::find(|worker| worker.address == address, new);
        (worker.watched).add_devices(&address, std::slice::from_ref(device));
        Some(worker)
    }

    /// Connects to the worker at `address` and returns its devices. Repeated calls return the same devices, until the
    /// connection of one of them closes.
    pub(crate) fn connect(address: &Address) -> Result<Vec<Device>, String> {
        let token = token_for(address);
        let is_current = |worker: &Self| {
            (&worker.address.authority, &worker.token) == (&address.authority, &token)
                && worker.is_listed
                && !worker.watched.is_replaced.load(Relaxed)
        };
        let worker = Self::find(is_current, || Self::new(address.renamed(), true));
        let known = worker.watched.devices.lock().clone();
        if known.iter().any(|device| answers(device).is_err()) {
            worker.replace(&known);
            return Self::connect(address);
        }
        let cure = format!("check that the worker runs there, and that {VARIABLE} holds its token");
        if known.is_empty() {
            worker.knock();
        }
        let host = worker.host(None);
        let devices = match deadline::wait(host.devices_async(), CONNECT_PATIENCE) {
            Some(Ok(devices)) => devices.into_vec(),
            Some(Err(error)) => return Err(format!("{error}; {cure}")),
            None => return Err(format!("no answer within {CONNECT_PATIENCE:?}; {cure}")),
        };
        if known.is_empty() {
            // Each device is used once now, with a deadline. Otherwise it would connect at its first use, which has
            // none.
            for device in &devices {
                answers(device).map_err(|error| format!("{error}; {cure}"))?;
                quieten(device);
            }
            worker.watched.add_devices(&worker.address, &devices);
        }
        Ok(devices)
    }

    /// Makes a throwaway connection, which prompts `burn-data-parallel-worker` to clear away what a killed training
    /// process has left there. Those leftovers could take tensors that are meant for this process. The clearing may cut
    /// the connection, and another kind of server may refuse it, so failure is ignored.
    fn knock(&self) {
        let host = self.host(Some("knock"));
        if let Some(Ok(devices)) = deadline::wait(host.devices_async(), KNOCK_PATIENCE) {
            // burn has connected to the worker's first device. That connection is never used again, so its polling
            // thread is made to wake rarely.
            devices.into_vec().iter().take(1).for_each(quieten);
        }
    }

    fn replace(&self, devices: &[Device]) {
        if !self.watched.is_replaced.swap(true, Relaxed) {
            let closed = devices.iter().filter(|device| answers(device).is_err());
            closed.cloned().for_each(release_socket);
        }
    }

    /// Opens one more connection to the remote `device`, or returns `None` if its worker does not allow that.
    ///
    /// burn keeps one connection for each address and credential, and passes tensors without a copy between two with
    /// the same address. So the new connection keeps the address, and its credential is tagged with a unique number.
    async fn open_session(device: Device) -> Result<Option<Endpoint>, String> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let Some(worker) = Self::of(&device) else {
            return Ok(None);
        };
        let host = worker.host(Some(&COUNT.fetch_add(1, Relaxed).to_string()));
        let index = Address::of(&device).map_or(0, |(_, index)| index);
        let options = Device::remote_options(&host).device_index(index);
        match options.init_async().await.inspect(quieten) {
            Ok(session) => Ok(Some(Endpoint::new(&session))),
            Err(ConnectError::Unauthorized) => Ok(None),
            Err(error) => Err(error.to_string()),
        }
    }

    /// Returns the URL and credential with which burn connects to this worker. The credential is the access token,
    /// followed by a zero byte and `tag` if there is one. A distinct `tag` makes burn open a separate connection.
    fn host(&self, tag: Option<&str>) -> RemoteHost {
        let host = RemoteHost::websocket(&self.address.url());
        match (self.token.as_deref(), tag) {
            (None, None) => host,
            (Some(token), None) => host.with_credential(token.to_owned()),
            (token, Some(tag)) => host.with_credential(format!("{}\0{tag}", token.unwrap_or(""))),
        }
    }
}

/// Opens, watches and reopens connections to real workers over WebSocket. Tests use a fake `Connector` instead.
#[derive(Debug)]
pub(super) struct WebSocket;

impl Connector for WebSocket {
    fn open_session(&self, main: &Endpoint) -> Opening {
        Box::pin(Worker::open_session(main.device.clone()))
    }

    fn retire(&self, session: &Endpoint) {
        release_socket(session.device.clone());
    }

    fn watch(&self, main: &Endpoint, calls: &Arc<Calls>) {
        Worker::of(&main.device).inspect(|worker| worker.watched.add_calls(calls));
    }

    /// Returns why the connection of the remote device `main` has closed. Returns `None` if the worker has simply died,
    /// or if `main` is an internal connection and no device that a user holds.
    fn why_closed(&self, main: &Endpoint) -> Option<(FaultKind, String)> {
        let has_it = |worker: &&Arc<Worker>| worker.watched.devices.lock().contains(&main.device);
        let worker = WORKERS.lock().iter().find(has_it)?.clone();
        worker.watched.why_closed()
    }

    fn reconnect(&self, lost: &Endpoint) -> Option<Endpoint> {
        let (address, index) = Address::of(&lost.device)?;
        // The worker is pinged first, because burn would keep dialling a dead worker for 15 seconds.
        pulse::ask(&pulse::resolve(&address), ANSWER_PATIENCE).ok()?;
        let device = Worker::connect(&address).ok()?.into_iter().nth(index)?;
        answers(&device).ok()?.then(|| Endpoint::new(&device))
    }
}

/// Whether the remote `device` answers a tiny read within `ANSWER_PATIENCE`. A closed connection is an error.
pub(super) fn answers(device: &Device) -> Result<bool, String> {
    let read = || Tensor::<1>::zeros([1], device).into_data_async();
    match catch(|| deadline::wait(read(), ANSWER_PATIENCE))? {
        Some(Err(error)) => Err(error.to_string()),
        answer => Ok(answer.is_some()),
    }
}
