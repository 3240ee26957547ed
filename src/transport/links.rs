//! What the collectives and overlap need to know of the links between some ranks, the home first.

use super::Transport;
use super::path::Path;
use crate::compat::Kind;
use crate::devices::Endpoint;
use crate::error::Error;

/// The bytes that a link could carry in the fixed time of one round. The first is measured on
/// 200 Mbit/s links, and the second is an estimate: 100 µs of fences on a 10 GB/s bus.
const NETWORK_ROUND: usize = 160 << 10;
const BUS_ROUND: usize = 1 << 20;

/// A smaller transfer costs more in fixed time than it can hide behind a backward pass. These are measured
/// and estimated likewise.
const NETWORK_HIDDEN: usize = 256 << 10;
const BUS_HIDDEN: usize = 2 << 20;

pub(crate) struct Links {
    /// The bytes that one could carry in the fixed time of a round.
    pub(crate) round_bytes: usize,
    /// Whether some pair of neighbours after the home reach each other without the host.
    pub(crate) join_neighbours: bool,
    /// Whether any rank can send to any other at no further cost.
    pub(crate) join_all: bool,
}

impl Transport {
    pub(crate) fn links(&self, ranks: &[Endpoint]) -> Result<Links, Error> {
        let workers = Vec::from_iter(ranks.iter().filter(|rank| rank.kind == Kind::Remote));
        let mut can_fetch = true;
        for worker in workers.iter().filter(|_| workers.len() > 1) {
            can_fetch &= self
                .network_of(worker)
                .map_or(Ok(false), |network| network.can_fetch(self, worker))?;
        }
        let is_link = |pair: &[Endpoint]| match Path::between(&pair[0], &pair[1]) {
            Path::Host => false,
            Path::Fetch => can_fetch,
            _ => !pair[0].kind.is_cpu(),
        };
        Ok(Links {
            round_bytes: if workers.is_empty() {
                BUS_ROUND
            } else {
                NETWORK_ROUND
            },
            join_neighbours: ranks[1..].windows(2).any(is_link),
            join_all: can_fetch && ranks[1..].iter().all(|rank| rank.kind == Kind::Remote),
        })
    }

    /// The fewest bytes per rank that are worth sending during a backward pass, unless all ranks share the host's memory.
    pub(crate) fn least_worth_hiding(&self, ranks: &[Endpoint]) -> Option<usize> {
        match ranks {
            [_] => None,
            _ if ranks.iter().any(|rank| rank.kind == Kind::Remote) => Some(NETWORK_HIDDEN),
            _ => ranks
                .iter()
                .any(|rank| !rank.kind.is_cpu())
                .then_some(BUS_HIDDEN),
        }
    }

    /// What keeps these ranks from sending during a backward pass.
    pub(crate) fn obstacle_to_overlap(&self, ranks: &[Endpoint]) -> Option<&'static str> {
        let is_able = |rank: &Endpoint| matches!(rank.kind, Kind::Remote | Kind::Cuda);
        match ranks[0].kind {
            Kind::Remote => Some("the model's own device is on a worker"),
            _ if ranks[1..].iter().any(is_able) => None,
            _ => Some("it needs workers, CUDA cards with NCCL, or a group"),
        }
    }

    /// Where each rank works while its replicas compute, if all of them can. A card does so in another
    /// stream, and a worker in another session.
    pub(crate) fn background(&self, ranks: &[Endpoint]) -> Result<Option<Vec<Endpoint>>, Error> {
        let _call = self.begin_call();
        let of = |rank: &Endpoint| match self.network_of(rank) {
            Some(network) => network.background(self, rank),
            None => Ok((rank.kind != Kind::Remote).then(|| rank.clone())),
        };
        ranks.iter().map(of).collect()
    }
}
