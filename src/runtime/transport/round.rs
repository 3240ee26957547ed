//! Carrying out rounds of transfers.
//!
//! Transfers among local devices are made together when their round ends. Those with a server start
//! at once and stay *in flight*, until a later transfer needs one of their devices. Issuing a round to
//! many servers takes milliseconds, and this way the first links are at work again before the last
//! have finished.

use std::time::Duration;

use super::flight::{Flight, Hop};
use super::inbox::Inbox;
use super::{Endpoint, Path, Transport};
use crate::compat::Kind;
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

/// Tensors that have arrived, each with its number among all the targets that have been added. They
/// may have been flattened, and have the autodiff state that they left with.
pub(crate) type Arrivals = Vec<(usize, AnyTensor)>;

pub(crate) struct Rounds<'a> {
    pub(super) transport: &'a Transport,
    /// What the bytes count as, if they are counted.
    content: Option<Content>,
    /// Whether an upload to a server is waited for, so that later ones cannot run ahead of it.
    pub(super) paced: bool,
    /// The hops that have been added.
    count: usize,
    /// The hops of this round among local devices.
    local: Vec<Hop<'a>>,
    /// In the order in which they started.
    pub(super) flights: Vec<Flight<'a>>,
    pub(super) inboxes: Vec<Inbox<'a>>,
    /// The servers that have answered since they were last given a tensor.
    pub(super) answered: Vec<Endpoint>,
    pub(super) last_duration: Duration,
}

impl<'a> Rounds<'a> {
    pub(crate) fn new(transport: &'a Transport, content: Option<Content>) -> Self {
        Self {
            transport,
            content,
            paced: true,
            count: 0,
            local: Vec::new(),
            flights: Vec::new(),
            inboxes: Vec::new(),
            answered: Vec::new(),
            last_duration: Duration::ZERO,
        }
    }

    /// Makes one transfer to one target.
    pub(super) fn single(
        transport: &'a Transport,
        content: Option<Content>,
        transfer: Transfer<'a>,
    ) -> Result<AnyTensor, Error> {
        let mut rounds = Self::new(transport, content);
        rounds.paced = false;
        rounds.add(transfer)?;
        Ok(rounds.finish()?.remove(0).1)
    }

    /// Waits for the transfers that stand in the way of one between these devices. After this,
    /// everything that earlier rounds sent to `source` has arrived.
    pub(crate) fn make_way(
        &mut self,
        source: &Endpoint,
        targets: &[&Endpoint],
    ) -> Result<Arrivals, Error> {
        let is_server = |endpoint: &Endpoint| endpoint.kind == Kind::Remote;
        self.land_where(|flight| {
            flight.hops.iter().any(|hop| match flight.is_of_this_round {
                // A server offers nothing while it fetches.
                true => hop.target == source && hop.path == Path::Fetch,
                false => {
                    [hop.source, hop.target].contains(&source)
                        || targets.contains(&hop.target)
                        || (targets.contains(&hop.source) && is_server(hop.source))
                }
            })
        })
    }

    /// Adds a transfer to this round, once way has been made for it. The round is quickest if a
    /// device's own transfer is added before those that it receives.
    pub(crate) fn add(&mut self, transfer: Transfer<'a>) -> Result<(), Error> {
        let Transfer {
            tensor,
            source,
            targets,
        } = transfer;
        let (first, mut hops, mut has_server) = (self.count, Vec::new(), false);
        for target in targets {
            let mut hop = Hop {
                number: self.count,
                transfer: first,
                tensor: tensor.clone(),
                source,
                target,
                path: Path::of(&tensor, source, target),
                arrived: None,
            };
            self.count += 1;
            let is_message = [source.kind, target.kind].contains(&Kind::Remote);
            has_server |= is_message;
            if is_message && tensor.is_quantized() {
                return Err(super::servers::cannot_quantize(&hop));
            } else if is_message && tensor.bytes() > self.transport.message_bytes {
                (hop.arrived, hop.path) = (Some(self.in_parts(&hop)?), Path::InParts);
            } else if let Some(content) = self.content {
                (self.transport.meter).transfer(
                    [source.server(), target.server()],
                    content,
                    tensor.bytes(),
                );
            }
            hops.push(hop);
        }
        if !has_server {
            self.local.append(&mut hops);
            return Ok(());
        }
        let flight = self.start(hops)?;
        self.flights.push(flight);
        Ok(())
    }

    /// Ends a round, and gives what its local transfers brought.
    pub(crate) fn end_round(&mut self) -> Result<Arrivals, Error> {
        self.flights
            .iter_mut()
            .for_each(|flight| flight.is_of_this_round = false);
        self.inboxes.iter_mut().try_for_each(Inbox::ask)?;
        let local = std::mem::take(&mut self.local);
        if local.is_empty() {
            return Ok(Arrivals::new());
        }
        let flight = self.start(local)?;
        self.land(flight)
    }

    /// Ends the last round, and gives all that is still to arrive.
    pub(crate) fn finish(mut self) -> Result<Arrivals, Error> {
        let mut arrivals = self.end_round()?;
        arrivals.extend(self.land_where(|_| true)?);
        self.inboxes.iter_mut().try_for_each(Inbox::ask)?;
        self.inboxes.iter_mut().try_for_each(Inbox::await_server)?;
        Ok(arrivals)
    }

    fn land_where(&mut self, is_due: impl Fn(&Flight<'_>) -> bool) -> Result<Arrivals, Error> {
        let mut arrivals = Arrivals::new();
        while let Some(at) = self.flights.iter().position(&is_due) {
            let flight = self.flights.remove(at);
            arrivals.extend(self.land(flight)?);
        }
        Ok(arrivals)
    }

    fn in_parts(&self, hop: &Hop<'a>) -> Result<AnyTensor, Error> {
        let (len, whole) = (hop.tensor.len(), hop.tensor.clone().flatten());
        let step = self.transport.message_bytes / whole.dtype().size();
        let send = |start: usize| {
            let part = whole.clone().slice(start..len.min(start + step));
            Self::single(
                self.transport,
                self.content,
                Transfer::new(part, hop.source, hop.target),
            )
        };
        Ok(AnyTensor::cat(
            (0..len).step_by(step).map(send).collect::<Result<_, _>>()?,
        ))
    }
}
