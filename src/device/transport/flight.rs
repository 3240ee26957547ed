//! Starting transfers, and waiting for them to land.

use super::Transport;
use super::path::{Hop, Path};
use crate::compat::read_tracked_now;
use crate::error::Error;
use crate::util::tensor::AnyTensor;

impl Transport {
    /// Carries out `hops`, and returns the tensor that arrived for each. `meanwhile` must complete the worker-to-worker
    /// hops. It runs once every transfer that needs no worker's answer has been started.
    pub(super) fn carry(
        &self,
        mut hops: Vec<Hop>,
        meanwhile: impl FnOnce(&mut [Hop]) -> Result<(), Error>,
    ) -> Result<Vec<AnyTensor>, Error> {
        for hop in hops.iter_mut().filter(|hop| hop.takes(Path::Detour)) {
            hop.arrived = Some(by_detour(self, hop)?);
        }
        // Each tensor that passes through the host is read once for all its targets.
        let read = |hops: Vec<&mut Hop>| self.start_read(hops[0].tensor.clone(), &hops[0].source);
        let reads: Result<Vec<_>, _> = through_host(&mut hops).map(read).collect();
        let reads = reads?;
        for hop in hops.iter_mut().filter(|hop| hop.takes(Path::Direct)) {
            hop.arrived = Some(self.copy(hop.tensor.clone(), hop.ends())?);
        }
        meanwhile(&mut hops)?;
        for (read, hops) in reads.into_iter().zip(through_host(&mut hops)) {
            let copies = std::iter::repeat_n(read.wait()?, hops.len());
            for (hop, data) in hops.into_iter().zip(copies) {
                let upload = || Ok(self.drivers.devices.upload(data, &hop.target));
                let arrived = self.on_device(&hop.target, upload)?;
                hop.arrived = Some(arrived.with_context(&hop.tensor.device()));
            }
        }
        let arrived = |hop: Hop| hop.arrived.expect("every path ends at its target");
        Ok(hops.into_iter().map(arrived).collect())
    }
}

/// Returns the hops that have yet to go through host memory, grouped by the transfer that they belong to.
fn through_host(hops: &mut [Hop]) -> impl Iterator<Item = Vec<&mut Hop>> {
    let transfers = hops.chunk_by_mut(|a, b| a.transfer == b.transfer);
    let staged =
        transfers.map(|hops| Vec::from_iter(hops.iter_mut().filter(|hop| hop.takes(Path::Host))));
    staged.filter(|hops| !hops.is_empty())
}

fn by_detour(transport: &Transport, hop: &Hop) -> Result<AnyTensor, Error> {
    // Wait for the tensor first, because burn's own read has no deadline, and panics without naming the device.
    transport.confirm([(&hop.source, hop.tensor.clone())])?;
    let Some(host) = Path::detour(&hop.source, &hop.target)? else {
        return transport.copy(hop.tensor.clone(), hop.ends());
    };
    let on_host = match transport.copy(hop.tensor.clone(), [&hop.source, &host])? {
        tracked if tracked.is_tracked() => AnyTensor::new(read_tracked_now(tracked.into_flat())),
        quantized => quantized,
    };
    transport.copy(on_host, [&host, &hop.target])
}
