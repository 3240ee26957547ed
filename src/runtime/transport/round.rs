//! Carrying out one round of transfers.

use std::time::{Duration, Instant};

use super::{Endpoint, Path, Read, Transport, distinct, nccl};
use crate::compat::{Fetch, Kind, await_fetches, first_patience, read_tracked_now};
use crate::error::Error;
use crate::params::AnyTensor;
use crate::runtime::Content;

/// A tensor, and the devices that are to get it. None of them is its source.
pub(crate) struct Transfer<'a> {
    pub(crate) tensor: AnyTensor,
    pub(crate) source: &'a Endpoint,
    pub(crate) targets: Vec<&'a Endpoint>,
}

impl<'a> Transfer<'a> {
    pub(crate) fn new(tensor: AnyTensor, source: &'a Endpoint, target: &'a Endpoint) -> Self {
        Self {
            tensor,
            source,
            targets: vec![target],
        }
    }
}

/// One tensor on its way to one device.
pub(super) struct Hop<'a> {
    /// The index of its transfer. The hops of one transfer are next to each other.
    pub(super) transfer: usize,
    pub(super) tensor: AnyTensor,
    pub(super) source: &'a Endpoint,
    pub(super) target: &'a Endpoint,
    pub(super) path: Path,
    pub(super) arrived: Option<AnyTensor>,
}

/// A series of rounds, and what each one learns for the next.
pub(crate) struct Rounds<'a> {
    pub(super) transport: &'a Transport,
    /// What the bytes count as, if they are counted.
    content: Option<Content>,
    /// Whether a round waits for its uploads to servers, so that the next cannot run ahead of them.
    paced: bool,
    /// The servers that answered at the end of the last round.
    pub(super) answered: Vec<&'a Endpoint>,
    last_duration: Duration,
}

impl<'a> Rounds<'a> {
    pub(crate) fn new(transport: &'a Transport, content: Content) -> Self {
        Self {
            paced: true,
            ..Self::single(transport, Some(content))
        }
    }

    pub(super) fn single(transport: &'a Transport, content: Option<Content>) -> Self {
        Self {
            transport,
            content,
            paced: false,
            answered: Vec::new(),
            last_duration: Duration::ZERO,
        }
    }

    /// What arrived, for each target of each transfer in turn. It may have been flattened, and has
    /// the autodiff state that it left with.
    ///
    /// The round is quickest if a device's own transfer is listed before those that it receives.
    pub(crate) fn run(&mut self, transfers: Vec<Transfer<'a>>) -> Result<Vec<AnyTensor>, Error> {
        let mut hops = Vec::new();
        for (index, transfer) in transfers.into_iter().enumerate() {
            hops.extend(transfer.targets.iter().map(|&target| Hop {
                transfer: index,
                tensor: transfer.tensor.clone(),
                source: transfer.source,
                target,
                path: Path::of(&transfer.tensor, transfer.source, target),
                arrived: None,
            }));
        }
        for hop in &mut hops {
            let is_message = [hop.source.kind, hop.target.kind].contains(&Kind::Remote);
            let is_large = hop.tensor.bytes() > self.transport.message_bytes;
            if is_message && is_large && !hop.tensor.is_quantized() {
                hop.arrived = Some(self.in_parts(hop)?);
            } else if let Some(content) = self.content {
                let meter = &self.transport.meter;
                meter.transfer([hop.source, hop.target], content, hop.tensor.bytes());
            }
        }

        let mut waiting: Vec<_> = hops
            .iter_mut()
            .filter(|hop| hop.arrived.is_none())
            .collect();
        for hop in &waiting {
            self.transport
                .driver
                .expect_transfer(hop.source, hop.target);
        }
        nccl::exchange(self.transport, &mut waiting)?;
        while !waiting.is_empty() {
            let later = waiting.split_off(super::servers::first_wave(&waiting));
            self.run_wave(&mut waiting)?;
            waiting = later;
        }
        Ok(hops.into_iter().filter_map(|hop| hop.arrived).collect())
    }

    fn in_parts(&mut self, hop: &Hop<'a>) -> Result<AnyTensor, Error> {
        let (len, whole) = (hop.tensor.len(), hop.tensor.clone().flatten());
        let step = self.transport.message_bytes / whole.dtype().size();
        let mut parts = Vec::new();
        for start in (0..len).step_by(step) {
            let part = whole.clone().slice(start..len.min(start + step));
            parts.extend(self.run(vec![Transfer::new(part, hop.source, hop.target)])?);
        }
        Ok(AnyTensor::cat(parts))
    }

    /// Everything is issued before anything is waited for. A server works through its requests in
    /// order, so it is asked for its own tensors before it is given any.
    fn run_wave(&mut self, hops: &mut [&mut Hop<'a>]) -> Result<(), Error> {
        let (transport, start) = (self.transport, Instant::now());
        for hop in hops.iter_mut().filter(|hop| hop.path == Path::Detour) {
            hop.arrived = Some(transport.send_by_detour(hop)?);
        }
        self.check_fetch_sources(hops)?;
        let reads = start_reads(transport, hops)?;
        let fetches = self.issue_fetches(hops)?;

        // A second small answer from one server could wait 40 ms for the first to be acknowledged.
        let is_read = |fetch: &Fetch<'_>| reads.iter().any(|read| read.source == fetch.target);
        let (after_reads, now): (Vec<_>, Vec<_>) = fetches.iter().copied().partition(is_read);
        let probe = |fetch: Fetch<'a>| Ok((fetch, transport.start_probe(fetch.target)?));
        let mut probes = now
            .into_iter()
            .map(probe)
            .collect::<Result<Vec<_>, Error>>()?;

        for hop in hops.iter_mut().filter(|hop| hop.path == Path::Direct) {
            hop.arrived = Some(transport.copy(hop.tensor.clone(), hop.source, hop.target)?);
        }
        finish_reads(transport, reads, hops)?;
        for fetch in after_reads {
            probes.push(probe(fetch)?);
        }
        let is_upload = |hop: &Hop<'_>| hop.target.kind == Kind::Remote && hop.path != Path::Fetch;
        let uploads = hops.iter().filter(|hop| self.paced && is_upload(hop));
        let uploads = distinct(uploads.map(|hop| hop.target));
        let acknowledgements = transport.start_probes(uploads.iter().copied())?;

        let fetched = await_fetches(transport, probes, first_patience(self.last_duration));
        self.check_fetched(&fetches, fetched, acknowledgements)?;
        self.answered.extend(uploads);
        self.last_duration = start.elapsed();
        Ok(())
    }
}

/// The hops that go through the host, by transfer: each tensor is read once for all its targets.
fn through_host<'h, 'a>(
    hops: &'h mut [&mut Hop<'a>],
) -> impl Iterator<Item = Vec<&'h mut Hop<'a>>> {
    let transfers = hops.chunk_by_mut(|a, b| a.transfer == b.transfer);
    let staged = transfers.map(|hops| {
        let hops = hops.iter_mut().map(|hop| &mut **hop);
        hops.filter(|hop| hop.path == Path::Host)
            .collect::<Vec<_>>()
    });
    staged.filter(|hops| !hops.is_empty())
}

fn start_reads<'a>(
    transport: &Transport,
    hops: &mut [&mut Hop<'a>],
) -> Result<Vec<Read<'a>>, Error> {
    through_host(hops)
        .map(|hops| transport.start_read(hops[0].tensor.clone(), hops[0].source))
        .collect()
}

fn finish_reads(
    transport: &Transport,
    reads: Vec<Read<'_>>,
    hops: &mut [&mut Hop<'_>],
) -> Result<(), Error> {
    for (read, hops) in reads.into_iter().zip(through_host(hops)) {
        let copies = std::iter::repeat_n(transport.finish_read(read)?, hops.len());
        for (hop, data) in hops.into_iter().zip(copies) {
            if [hop.source.kind, hop.target.kind] == [Kind::CudaWithoutNccl; 2] {
                nccl::warn_of_missing_library(transport);
            }
            let arrived = transport.upload(data, hop.target)?;
            hop.arrived = Some(arrived.with_context(&hop.tensor.device()));
        }
    }
    Ok(())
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
