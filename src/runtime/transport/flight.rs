//! Starting transfers, and waiting for them to land.

use std::time::Instant;

use super::inbox::Inbox;
use super::round::Arrivals;
use super::{Endpoint, Path, Read, Rounds, Transport, nccl};
use crate::compat::{Fetch, Kind, read_tracked_now};
use crate::error::Error;
use crate::params::AnyTensor;

/// One tensor on its way to one device.
pub(super) struct Hop<'a> {
    pub(super) number: usize,
    /// The same for all hops of one transfer, which are next to each other.
    pub(super) transfer: usize,
    pub(super) tensor: AnyTensor,
    pub(super) source: &'a Endpoint,
    pub(super) target: &'a Endpoint,
    pub(super) path: Path,
    pub(super) arrived: Option<AnyTensor>,
}

/// Hops that have started together.
pub(super) struct Flight<'a> {
    pub(super) hops: Vec<Hop<'a>>,
    pub(super) is_of_this_round: bool,
    start: Instant,
    /// One for each transfer that passes through the host.
    pub(super) reads: Vec<Read<'a>>,
    /// The fetches that have not been waited for, each with the probe behind it if there is one yet.
    pub(super) fetches: Vec<(Fetch<'a>, Option<Read<'a>>)>,
    /// The probes behind the uploads to servers.
    pub(super) receipts: Vec<Read<'a>>,
}

impl<'a> Rounds<'a> {
    /// Issues everything that can be issued without waiting for a server's answer.
    pub(super) fn start(&mut self, mut hops: Vec<Hop<'a>>) -> Result<Flight<'a>, Error> {
        let (transport, start) = (self.transport, Instant::now());
        for hop in &hops {
            transport.driver.expect_transfer(hop.source, hop.target);
        }
        nccl::exchange(transport, &mut hops)?;
        for hop in hops.iter_mut().filter(|hop| hop.path == Path::Detour) {
            hop.arrived = Some(transport.send_by_detour(hop)?);
        }
        let read =
            |hops: Vec<&mut Hop<'a>>| transport.start_read(hops[0].tensor.clone(), hops[0].source);
        let reads = through_host(&mut hops)
            .map(read)
            .collect::<Result<_, _>>()?;
        for hop in hops.iter_mut().filter(|hop| hop.path == Path::Fetch) {
            if let Some(inbox) = self.inbox_of(hop.target)? {
                inbox.fetch(hop)?;
                hop.path = Path::Inbox;
            }
        }
        let fetches = self.issue_fetches(&mut hops)?;

        let mut receipts = Vec::new();
        for hop in hops.iter_mut().filter(|hop| hop.path == Path::Direct) {
            hop.arrived = Some(transport.copy(hop.tensor.clone(), hop.source, hop.target)?);
            receipts.extend(self.ask_for_receipt(hop.target)?);
        }
        Ok(Flight {
            hops,
            is_of_this_round: true,
            start,
            reads,
            fetches,
            receipts,
        })
    }

    pub(super) fn land(&mut self, mut flight: Flight<'a>) -> Result<Arrivals, Error> {
        let transport = self.transport;
        // Each tensor is read once for all its targets.
        for (read, hops) in flight.reads.drain(..).zip(through_host(&mut flight.hops)) {
            let copies = std::iter::repeat_n(transport.finish_read(read)?, hops.len());
            for (hop, data) in hops.into_iter().zip(copies) {
                if [hop.source.kind, hop.target.kind] == [Kind::CudaWithoutNccl; 2] {
                    nccl::warn_of_missing_library(transport);
                }
                let arrived = transport.upload(data, hop.target)?;
                hop.arrived = Some(arrived.with_context(&hop.tensor.device()));
                flight.receipts.extend(self.ask_for_receipt(hop.target)?);
            }
        }
        for hop in flight.hops.iter_mut().filter(|hop| hop.path == Path::Inbox) {
            if let Some(inbox) = self.inbox_of(hop.target)? {
                hop.arrived = inbox.take(hop.number)?;
            }
        }
        self.check_fetches(&mut flight)?;
        self.answered
            .extend(flight.receipts.iter().map(|receipt| receipt.source.clone()));
        transport.finish_reads(flight.receipts)?;
        self.last_duration = flight.start.elapsed();
        let arrival = |hop: Hop<'_>| Some((hop.number, hop.arrived?));
        Ok(flight.hops.into_iter().filter_map(arrival).collect())
    }

    fn inbox_of(&mut self, server: &'a Endpoint) -> Result<Option<&mut Inbox<'a>>, Error> {
        if !self.inboxes.iter().any(|inbox| inbox.server == server) {
            self.inboxes.extend(self.transport.take_inbox(server)?);
        }
        Ok(self.inboxes.iter_mut().find(|inbox| inbox.server == server))
    }

    fn ask_for_receipt(&mut self, target: &'a Endpoint) -> Result<Option<Read<'a>>, Error> {
        self.answered.retain(|server| server != target);
        let is_wanted = self.paced && target.kind == Kind::Remote;
        is_wanted
            .then(|| self.transport.start_probe(target))
            .transpose()
    }
}

/// The hops that go through the host, by transfer.
fn through_host<'h, 'a>(hops: &'h mut [Hop<'a>]) -> impl Iterator<Item = Vec<&'h mut Hop<'a>>> {
    let transfers = hops.chunk_by_mut(|a, b| a.transfer == b.transfer);
    let staged =
        transfers.map(|hops| Vec::from_iter(hops.iter_mut().filter(|hop| hop.path == Path::Host)));
    staged.filter(|hops| !hops.is_empty())
}

impl Transport {
    fn send_by_detour(&self, hop: &Hop<'_>) -> Result<AnyTensor, Error> {
        // burn's read has no deadline, and panics without naming the device.
        self.confirm(hop.source, [hop.tensor.clone()])?;
        let Some(host) = self.detour(hop.source, hop.target)? else {
            let arrived = self.copy(hop.tensor.clone(), hop.source, hop.target)?;
            if Path::between(hop.source, hop.target) == Path::Fetch {
                self.await_fetch(hop.source, hop.target)?;
            }
            return Ok(arrived);
        };
        let on_host = match self.copy(hop.tensor.clone(), hop.source, &host)? {
            tracked if tracked.is_tracked() => {
                AnyTensor::new(read_tracked_now(tracked.into_flat()))
            }
            quantized => quantized,
        };
        self.copy(on_host, &host, hop.target)
    }
}
