//! A driver for tests, whose devices are all the CPU but behave as cards or workers do.
//!
//! It records each call, makes devices slow, silent, full or dead, and notes every breach of the
//! rules that real devices have. The real ones would give no error, only wrong numbers or a hang. Its CUDA cards have
//! no NCCL, and exchange through the host.

mod world;

use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::tensor::{Device, StreamId, TensorData, read_sync};
use parking_lot::Mutex;

use self::world::{FakeDevice, Request, World};
use crate::compat::Kind;
use crate::device::Endpoint;
use crate::device::transport::connector::{Connector, MESSAGE_BYTES, Opening};
use crate::device::transport::{Driver, Drivers, Pending, Sessions};
use crate::engine::runtime::Member;
use crate::error::FaultKind;
use crate::util::tensor::{AnyTensor, Flat};

pub(crate) use world::Fault;

/// A call to the driver. Devices are numbered from 1, and 0 is the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Call {
    Copy {
        from: usize,
        to: usize,
        bytes: usize,
    },
    Upload {
        to: usize,
        bytes: usize,
    },
    Read {
        from: usize,
        bytes: usize,
    },
}

impl Call {
    pub(crate) fn bytes(self) -> usize {
        let (Self::Copy { bytes, .. } | Self::Upload { bytes, .. } | Self::Read { bytes, .. }) =
            self;
        bytes
    }
}

#[derive(Debug)]
pub(crate) struct Fake {
    /// The number and the kind of each replica's device.
    replicas: Vec<(usize, Kind)>,
    caller: StreamId,
    pub(crate) world: Arc<Mutex<World>>,
}

impl Fake {
    pub(crate) fn new(replicas: Vec<(usize, Kind)>) -> Arc<Self> {
        let devices = (0..=replicas.len())
            .map(|_| FakeDevice::default())
            .collect();
        let world = Arc::new(Mutex::new(World {
            devices,
            ..World::default()
        }));
        Arc::new(Self {
            replicas,
            caller: StreamId::current(),
            world,
        })
    }

    pub(crate) fn drivers(self: &Arc<Self>) -> Drivers {
        Drivers {
            devices: self.clone(),
            network: Some(Sessions::new(self.clone())),
        }
    }

    /// Gives `device` a fault after so many moments. A transfer and a closure are one moment each.
    pub(crate) fn fail_after(&self, moments: usize, device: usize, fault: Fault) {
        self.world.lock().countdown = Some((moments, device, fault));
    }

    /// Takes all faults away, and says whether the one that was set had come.
    pub(crate) fn heal(&self) -> bool {
        let mut world = self.world.lock();

        for device in &mut world.devices {
            *device = FakeDevice {
                worker: device.worker,
                fetch_failed: device.fetch_failed && device.worker.is_some(),
                ..FakeDevice::default()
            };
        }
        world.countdown.take().is_none()
    }

    /// Gives `device` a fault now.
    pub(crate) fn fail(&self, device: usize, fault: Fault) {
        self.world.lock().devices[device].fault = Some(fault);
    }

    /// Starts a new process in the place of each worker that has a fault, and says whether there was one.
    pub(crate) fn restart(&self) -> bool {
        let mut world = self.world.lock();
        world.countdown = None;
        let failed = world
            .devices
            .iter_mut()
            .filter(|device| device.fault.is_some());
        failed.map(|device| device.is_restarted = true).count() > 0
    }

    fn add_session(&self, like: &Endpoint, worker: Option<usize>) -> Endpoint {
        let devices = &mut self.world.lock().devices;
        devices.push(FakeDevice {
            worker,
            ..FakeDevice::default()
        });
        endpoint(devices.len() - 1, like.kind)
    }

    /// Says that the calling replica queues kernels, which read what the caller has prepared.
    pub(crate) fn compute(&self) {
        let Some(member) = Member::current("the fake driver") else {
            return;
        };
        let (id, kind) = (number(&member.endpoint), member.endpoint.kind);
        let (mut world, stream) = (self.world.lock(), StreamId::current());
        world.tick();
        if !kind.has_streams() {
            return;
        }
        world.devices[id].has_answered = false;
        if stream != self.caller && world.devices[id].queued.contains(&self.caller) {
            world
                .breaches
                .insert("a replica reads what the caller's stream may not have written");
        }
        world.use_device(id);
        world.devices[id].queued.insert(stream);
        world.devices[id].computing.insert(stream);
    }

    #[track_caller]
    pub(crate) fn assert_sound(&self) {
        let breaches = self.take_breaches();
        assert!(breaches.is_empty(), "{breaches:?}");
    }

    pub(crate) fn take_breaches(&self) -> Vec<&'static str> {
        Vec::from_iter(std::mem::take(&mut self.world.lock().breaches))
    }

    fn request(&self, tensor: AnyTensor, source: &Endpoint, is_probe: bool) -> Pending {
        let from = number(source);
        let request = Request {
            device: from,
            stream: StreamId::current(),
            start: Instant::now(),
            bytes: tensor.bytes(),
            is_probe,
            is_behind_fetch: self.world.lock().devices[from].fetching_from.is_some(),
        };
        self.world.lock().calls.push(Call::Read {
            from,
            bytes: tensor.bytes(),
        });
        self.world.lock().reads_by_replicas += usize::from(is_replica());
        let world = self.world.clone();
        Box::new(move |patience| {
            let since = Instant::now();
            while !world.lock().answers(&request)? {
                if since.elapsed() >= patience {
                    return Ok(None);
                }
                std::thread::sleep(Duration::from_micros(200));
            }
            read_sync(tensor.clone().into_data()).map(Some)
        })
    }
}

impl Driver for Fake {
    fn open(&self, _: &[Device]) -> Vec<Endpoint> {
        self.replicas
            .iter()
            .map(|&(id, kind)| endpoint(id, kind))
            .collect()
    }

    fn expect_transfer(&self, source: &Endpoint, target: &Endpoint) {
        let (mut world, stream) = (self.world.lock(), StreamId::current());
        world.tick();

        let others = &world.devices[number(source)].computing;

        let is_handed_over = source == target;
        if !is_replica() && !is_handed_over && others.iter().any(|other| *other != stream) {
            world
                .breaches
                .insert("a transfer reads what a replica's stream may not have written");
        }
        for end in [source, target]
            .into_iter()
            .filter(|end| end.kind.has_streams())
        {
            world.use_device(number(end));
            world.devices[number(end)].queued.insert(stream);
        }
    }

    fn copy(&self, tensor: AnyTensor, source: &Endpoint, target: &Endpoint) -> AnyTensor {
        let (from, to, bytes) = (number(source), number(target), tensor.bytes());
        let mut world = self.world.lock();
        if world.host(from) == world.host(to) && from != to {
            if world.host(from) != from {
                world.hand_over(from, to);
            }
            return tensor;
        }
        let call = Call::Copy {
            from: world.host(from),
            to: world.host(to),
            bytes,
        };
        world.calls.push(call);

        if [source.kind, target.kind] == [Kind::Remote; 2] {
            world.fetch(from, to);
        }
        drop(world);
        match tensor {
            // Memory of its own, as on another device.
            AnyTensor::Float(_) if tensor.dtype().is_float() => {
                (tensor.clone().into_flat() * 1.0).into()
            }
            other => other,
        }
    }

    fn upload(&self, data: TensorData, target: &Endpoint) -> AnyTensor {
        let (to, bytes) = (number(target), data.as_bytes().len());
        self.world.lock().calls.push(Call::Upload { to, bytes });
        AnyTensor::from_data(data, &target.device)
    }

    fn read(&self, tensor: AnyTensor, source: &Endpoint) -> Pending {
        self.request(tensor, source, false)
    }

    fn probe(&self, endpoint: &Endpoint) -> Pending {
        self.request(Flat::zeros([1], &endpoint.device).into(), endpoint, true)
    }

    /// On CUDA it orders nothing.
    fn flush(&self, endpoint: &Endpoint) -> Result<(), String> {
        if endpoint.kind == Kind::Wgpu {
            let device = &mut self.world.lock().devices[number(endpoint)];
            device.queued.remove(&StreamId::current());
            device.computing.remove(&StreamId::current());
        }
        Ok(())
    }
}

impl Connector for Fake {
    fn open_session(&self, worker: &Endpoint) -> Opening {
        let refuses = self.world.lock().refuses_inboxes;
        let inbox = (!refuses).then(|| self.add_session(worker, Some(number(worker))));
        Box::pin(async { Ok(inbox) })
    }

    fn message_bytes(&self) -> usize {
        self.world.lock().message_bytes.unwrap_or(MESSAGE_BYTES)
    }

    fn why_closed(&self, worker: &Endpoint) -> Option<(FaultKind, String)> {
        let has_panicked = self.world.lock().devices[number(worker)].fault == Some(Fault::Panicked);
        has_panicked.then(|| {
            (
                FaultKind::Panicked,
                "an operation panicked there".to_owned(),
            )
        })
    }

    fn reconnect(&self, lost: &Endpoint) -> Option<Endpoint> {
        let is_back = self.world.lock().devices[number(lost)].is_restarted;
        is_back.then(|| self.add_session(lost, None))
    }
}

/// The devices are all the CPU, so only their names tell them apart.
fn endpoint(number: usize, kind: Kind) -> Endpoint {
    let scheme = if kind == Kind::Remote { "ws://" } else { "" };
    Endpoint {
        device: Device::flex(),
        kind,
        name: format!("{scheme}fake:{number}").into(),
    }
}

/// The number of a fake device, or 0 for the host.
pub(crate) fn number(endpoint: &Endpoint) -> usize {
    let digits = endpoint.name.split_once("fake:");
    digits.map_or(0, |(_, digits)| digits.parse().unwrap())
}

fn is_replica() -> bool {
    std::thread::current()
        .name()
        .is_some_and(|name| name.starts_with("replica"))
}
