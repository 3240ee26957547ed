//! The few calls that the transport makes to burn.
//!
//! They are behind a trait so that tests can put a fake in burn's place, and see which calls are
//! made and in what order. All the care that a device needs is above this line, where the fake
//! can check it.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use burn::tensor::{Device, TensorData};

use super::{Calls, Sessions};
use crate::compat::{Kind, read_on_helper_thread};
use crate::devices::Label;
#[cfg(feature = "remote")]
use crate::devices::Server;
use crate::params::{AnyTensor, Flat};
use crate::runtime::deadline;

/// A device without autodiff, with what it needs from the transport.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Endpoint {
    pub(crate) device: Device,
    pub(crate) kind: Kind,
    /// Tells the devices of the fake driver apart, which are all the CPU. Otherwise 0.
    pub(crate) fake_id: usize,
    /// If it is a side session, the server's main one.
    pub(crate) main: Option<Arc<Endpoint>>,
}

impl Endpoint {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            device: device.clone().without_autodiff(),
            kind: Kind::of(device),
            fake_id: 0,
            main: None,
        }
    }

    /// The device as the user knows it.
    pub(crate) fn server(&self) -> &Self {
        self.main.as_deref().unwrap_or(self)
    }

    /// Whether it is `other`, or was before a restart.
    pub(super) fn has_the_label_of(&self, other: &Self) -> bool {
        let label = |endpoint: &Self| (endpoint.fake_id, Label(&endpoint.device).to_string());
        label(self) == label(other)
    }
}

/// A read that has begun. Given some patience, it gives the data, or `None` if that is still to come.
pub(crate) type Pending = Box<dyn FnMut(Duration) -> Result<Option<TensorData>, String>>;

/// A session that is being opened. Once that has ended it gives one, or `None` if the server refuses.
pub(crate) type Opening = Box<dyn FnMut(Duration) -> Result<Option<Option<Endpoint>>, String>>;

/// Each method may panic, as burn's do.
pub(crate) trait Driver: Debug + Send + Sync {
    /// The endpoint of each replica.
    fn open(&self, devices: &[Device]) -> Vec<Endpoint> {
        devices.iter().map(Endpoint::new).collect()
    }

    /// Says that a round with this transfer begins, and that any work may have been queued before.
    fn expect_transfer(&self, _source: &Endpoint, _target: &Endpoint) {}

    /// Issues burn's own transfer, which may still be under way afterwards.
    fn copy(&self, tensor: AnyTensor, source: &Endpoint, target: &Endpoint) -> AnyTensor;

    /// Makes a plain, flat tensor from host memory.
    fn upload(&self, data: TensorData, target: &Endpoint) -> AnyTensor;

    /// Starts a read, which ends when the current stream on `source` has done all its work so far.
    fn read(&self, tensor: AnyTensor, source: &Endpoint) -> Pending;

    /// Starts to read a new number. That waits as any read does, and shows no other tensor's failure.
    fn probe(&self, endpoint: &Endpoint) -> Pending {
        self.read(Flat::zeros([1], &endpoint.device).into(), endpoint)
    }

    /// Submits the work that the current stream has queued, and does not wait for it.
    fn flush(&self, endpoint: &Endpoint) -> Result<(), String>;

    fn sessions(&self) -> &Sessions;

    /// Starts to open a second session on the device of `server`.
    fn open_session(&self, _server: &Endpoint) -> Opening {
        Box::new(|_| Ok(Some(None)))
    }

    /// Says that a session will not be used again.
    fn retire(&self, _session: &Endpoint) {}

    /// Sees to it that none of these calls waits for `server` for ever.
    fn watch(&self, _server: &Endpoint, _calls: &Arc<Calls>) {}

    /// The device that takes the place of `lost`, if there is one that answers now.
    fn reconnect(&self, _lost: &Endpoint) -> Option<Endpoint> {
        None
    }
}

#[derive(Debug)]
pub(crate) struct BurnDriver;

impl Driver for BurnDriver {
    fn copy(&self, tensor: AnyTensor, source: &Endpoint, target: &Endpoint) -> AnyTensor {
        let moved = tensor.move_to(&target.device);
        // The next order to either session would spin until its thread has had a core.
        if source.kind == Kind::Remote {
            std::thread::yield_now();
        }
        moved
    }

    fn upload(&self, data: TensorData, target: &Endpoint) -> AnyTensor {
        AnyTensor::from_data(data, &target.device)
    }

    fn read(&self, tensor: AnyTensor, source: &Endpoint) -> Pending {
        if !source.kind.is_cpu() && source.kind != Kind::Remote {
            let answer = read_on_helper_thread(tensor);
            return Box::new(move |patience| match answer.recv_timeout(patience) {
                Ok(data) => data.map(Some),
                Err(RecvTimeoutError::Timeout) => Ok(None),
                Err(error) => Err(error.to_string()),
            });
        }
        // The first poll sends the request.
        let device = source.device.clone();
        let data = async move { (tensor.into_data().await).map_err(|text| explain(text, &device)) };
        let mut future = Box::pin(data);
        match future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            Poll::Ready(data) => {
                let mut data = Some(data);
                Box::new(move |_| data.take().transpose())
            }
            Poll::Pending => {
                Box::new(move |patience| deadline::wait(&mut future, patience).transpose())
            }
        }
    }

    fn flush(&self, endpoint: &Endpoint) -> Result<(), String> {
        endpoint.device.flush().map_err(|error| error.to_string())
    }

    fn sessions(&self) -> &Sessions {
        static SESSIONS: Sessions = Sessions::new();
        &SESSIONS
    }

    #[cfg(feature = "remote")]
    fn open_session(&self, server: &Endpoint) -> Opening {
        let Some(host) = Server::of(&server.device) else {
            return Box::new(|_| Ok(Some(None)));
        };
        let mut opening = Box::pin(host.open_session(&server.device));
        Box::new(move |patience| {
            let opened = deadline::wait(&mut opening, patience).transpose()?;
            Ok(opened.map(|device| device.as_ref().map(Endpoint::new)))
        })
    }

    #[cfg(feature = "remote")]
    fn retire(&self, session: &Endpoint) {
        crate::compat::release_socket(session.device.clone());
    }

    #[cfg(feature = "remote")]
    fn watch(&self, server: &Endpoint, calls: &Arc<Calls>) {
        Server::of(&server.device).inspect(|server| server.watch(calls));
    }

    #[cfg(feature = "remote")]
    fn reconnect(&self, lost: &Endpoint) -> Option<Endpoint> {
        Server::reconnect(&lost.device).as_ref().map(Endpoint::new)
    }
}

/// burn says of a closed session only that a channel gave no answer.
fn explain(message: String, _device: &Device) -> String {
    if !message.contains("RecvError") {
        return message;
    }
    #[cfg(feature = "remote")]
    if let Some(reason) = Server::why_closed(_device) {
        return reason;
    }
    "the connection is closed".to_owned()
}
