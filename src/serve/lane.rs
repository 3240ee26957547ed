//! What a lane of a stream or a service does for each batch.

use burn::module::Module;
use burn::tensor::{Device, StreamId};

use crate::device::Endpoint;
use crate::error::Error;
use crate::util::panics::catch_stage;
use crate::wrapper::DataParallel;

/// Where a batch was made, which was on another thread.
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
    /// Runs `work`, which is given the home, after the work that has made its inputs. Any thread can use the result.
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
