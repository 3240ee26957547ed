//! What a lane of a stream or a service does for each batch.

use burn::module::Module;
use burn::tensor::{Device, StreamId};

use super::DataParallel;
use crate::devices::Endpoint;
use crate::engine::Engine;
use crate::error::Error;
use crate::panics::catch_stage;

/// Where a batch was made, which was on another thread.
#[derive(Clone, PartialEq)]
pub(crate) struct Origin {
    stream: StreamId,
    devices: Vec<Device>,
}

impl Origin {
    pub(crate) fn here(devices: Vec<Device>) -> Self {
        Self {
            stream: StreamId::current(),
            devices,
        }
    }
}

impl Engine {
    /// Runs a lane in a device stream that an earlier one has left, if there is one.
    pub(crate) fn as_lane(&self, work: impl FnOnce()) {
        let stream = self
            .idle_streams
            .lock()
            .pop()
            .unwrap_or_else(StreamId::current);
        stream.executes(work);
        self.idle_streams.lock().push(stream);
    }
}

impl<M: Module> DataParallel<M> {
    /// Runs `work`, which is given the home, after the work that has made its inputs. Any thread can use the result.
    pub(crate) fn after<'o, T>(
        &self,
        origins: impl IntoIterator<Item = &'o Origin>,
        work: impl FnOnce(&Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        catch_stage("stream", || {
            let (placement, transport) = (self.placement()?, &self.mesh().transport);
            let (home, mut seen) = (placement.topology.home(), Vec::new());
            for origin in origins {
                let devices = origin
                    .devices
                    .iter()
                    .map(|device| transport.locate_near(device, home));
                let devices = Vec::from_iter(
                    devices
                        .chain([home.clone()])
                        .filter(|on| on.kind.has_streams()),
                );
                if !devices.is_empty() && !seen.contains(&origin) {
                    transport
                        .queue_after(origin.stream, &devices, || Ok(()))
                        .wait()?;
                    seen.push(origin);
                }
            }
            transport.queue([home], || work(home)).publish()
        })
    }
}
