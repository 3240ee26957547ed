//! Orders the work of a lane, the thread that runs a batch, after the work of the thread that made the batch.

use burn::module::Module;
use burn::tensor::{Device, StreamId};
use itertools::Itertools;

use crate::device::Endpoint;
use crate::error::Error;
use crate::util::panics::catch_stage;
use crate::wrapper::DataParallel;

/// The GPU stream of the thread that made a batch, and the devices that the batch's tensors are on. The thread that
/// runs the batch must first wait for that stream.
pub(super) struct Origin {
    stream: StreamId,
    devices: Vec<Device>,
}

impl Origin {
    pub(super) fn here(devices: Vec<Device>) -> Self {
        Self {
            stream: StreamId::current(),
            devices,
        }
    }
}

impl<M: Module> DataParallel<M> {
    /// Runs `work` after the device work that produces its inputs, which other threads have queued on the GPU streams
    /// in `origins`. `work` receives the model's own device. That device is then flushed or synchronised, so that any
    /// thread can use the result.
    pub(super) fn after<'o, T>(
        &self,
        origins: impl IntoIterator<Item = &'o Origin>,
        work: impl FnOnce(&Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        catch_stage("stream", || {
            let (placement, transport) = (self.placement()?, &self.mesh().transport);
            let home = placement.topology.home();
            for (stream, origins) in origins.into_iter().into_group_map_by(|it| it.stream) {
                let devices = origins.iter().flat_map(|origin| &origin.devices);
                let devices = Vec::from_iter(devices.map(|on| transport.locate_near(on, home)));
                transport.follow(stream, devices.iter().chain([home]))?;
            }
            let outcome = work(home).and_then(|result| transport.publish([home]).map(|()| result));
            outcome.inspect_err(|_| transport.drain(&placement.topology.devices))
        })
    }
}
