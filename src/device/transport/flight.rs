//! Starting transfers, and waiting for them to land.

use itertools::Itertools;

use super::Transport;
use super::path::{Hop, Path};
use super::workers::{Inbox, start_on_workers};
use crate::compat::{Kind, read_tracked_now};
use crate::device::distinct;
use crate::error::Error;
use crate::util::tensor::AnyTensor;

impl Transport {
    /// Moves the tensor of each of `hops` from its source to its target device, and returns the tensors that arrived.
    pub(super) fn carry(&self, mut hops: Vec<Hop>) -> Result<Vec<AnyTensor>, Error> {
        // Workers are first told to fetch their tensors from each other, or those commands would wait behind this
        // process's uploads on the network.
        let mut inboxes = start_on_workers(self, &mut hops)?;
        let proofs: Vec<_> = inboxes.iter().map(Inbox::ask).try_collect()?;
        for hop in hops.iter_mut().filter(|hop| hop.takes(Path::Detour)) {
            hop.arrived = Some(by_detour(self, hop)?);
        }
        // Each tensor that passes through the host is read once for all its targets.
        let read = |hops: Vec<&mut Hop>| self.start_read(hops[0].tensor.clone(), &hops[0].source);
        let reads: Vec<_> = through_host(&mut hops).map(read).try_collect()?;
        for hop in hops.iter_mut().filter(|hop| hop.takes(Path::Direct)) {
            hop.arrived = Some(self.copy(hop.tensor.clone(), &hop.source, &hop.target)?);
        }
        // Each worker is flushed, because burn holds an upload back until the next request on that worker's connection.
        let is_upload = |hop: &&Hop| hop.path == Path::Direct && hop.target.kind == Kind::Remote;
        for worker in distinct(hops.iter().filter(is_upload).map(|hop| &hop.target)) {
            self.flush(worker)?;
        }

        // Every transfer that can start without waiting has now been started, so waiting for one delays no other. The
        // first waits are for the tensors that workers fetch from each other.
        for (inbox, proof) in inboxes.iter_mut().zip(proofs) {
            inbox.pass_on(proof, &mut hops)?;
        }
        for (read, hops) in reads.into_iter().zip(through_host(&mut hops)) {
            let copies = std::iter::repeat_n(read.wait()?, hops.len());
            for (hop, data) in hops.into_iter().zip(copies) {
                let upload = || Ok(self.drivers.devices.upload(data, &hop.target));
                let arrived = self.on_device(&hop.target, upload)?;
                hop.arrived = Some(arrived.with_context(&hop.tensor.device()));
            }
        }
        let arrived = |hop: Hop| hop.arrived.expect("every path ends at its target");
        let arrived = hops.into_iter().map(arrived).collect();
        self.sync(inboxes.iter().map(|inbox| &inbox.taker))?;
        inboxes.into_iter().for_each(Inbox::release);
        Ok(arrived)
    }
}

/// Returns the transfers that have yet to go through host memory, in groups that send one tensor to several devices.
fn through_host(hops: &mut [Hop]) -> impl Iterator<Item = Vec<&mut Hop>> {
    let transfers = hops.chunk_by_mut(|a, b| a.transfer == b.transfer);
    let staged =
        transfers.map(|hops| Vec::from_iter(hops.iter_mut().filter(|hop| hop.takes(Path::Host))));
    staged.filter(|hops| !hops.is_empty())
}

fn by_detour(transport: &Transport, hop: &Hop) -> Result<AnyTensor, Error> {
    // Wait for the tensor first, because burn's own read has no deadline, and panics without naming the device.
    let tensor = transport.compute(&hop.source, || Ok(hop.tensor.clone()))?;
    let Some(host) = Path::detour(&hop.source, &hop.target)? else {
        return transport.copy(tensor, &hop.source, &hop.target);
    };
    let on_host = match transport.copy(tensor, &hop.source, &host)? {
        tracked if tracked.is_tracked() => AnyTensor::from(read_tracked_now(tracked.into_flat())),
        quantized => quantized,
    };
    transport.copy(on_host, &host, &hop.target)
}
