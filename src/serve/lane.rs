//! Orders the work of a lane, the thread that runs a batch, after the work of the thread that made the batch.

use burn::module::Module;
use burn::tensor::{Device, StreamId};

use crate::device::Endpoint;
use crate::error::Error;
use crate::util::panics::catch_stage;
use crate::wrapper::DataParallel;

/// The stream of the thread that made a batch, and the devices that the batch's tensors are on.
#[derive(Clone, PartialEq)]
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
    /// Runs `work` after the device work that is queued on the streams of `origins`, which produces its inputs. `work`
    /// receives the home device. Its result is published, so that any thread can use it.
    pub(super) fn after<'o, T>(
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
                    transport.follow(origin.stream, &devices)?;
                    seen.push(origin);
                }
            }
            let outcome = work(home).and_then(|result| transport.publish([home]).map(|()| result));
            outcome.inspect_err(|_| transport.drain(&placement.topology.devices))
        })
    }
}
