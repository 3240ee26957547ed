//! Which rows of a batch go where.

use std::time::Duration;

use parking_lot::Mutex;

use super::balancer::Balancer;
use crate::engine::batch::{KeptShard, Measure, Piece, by_share, plan_pieces, plan_shards};
use crate::engine::runtime::{Booking, Mesh, Request};
use crate::engine::weights::Placement;
use crate::error::Error;

/// The options that decide how batches are split, and the shares as they stand.
pub(crate) struct Planner {
    min_shard: usize,
    pub(super) micro_batch: Option<usize>,
    pub(super) is_adaptive: bool,
    balancer: Mutex<Balancer>,
}

/// How many replicas a batch goes to, unless a `Kept` in it decides that.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Spread {
    /// As many as it has rows for.
    Split,
    /// One, which may still be at work on the batch before.
    Whole,
}

pub(super) struct ShardPlan {
    /// Whether layers will be in training mode.
    pub(super) is_training: bool,

    min_rows: usize,
    /// Whether the shares have decided it, so that its times say something about them.
    follows_shares: bool,
    /// The rows of each replica.
    pub(super) rows: Vec<usize>,
    /// The pieces of each replica in turn.
    pub(super) pieces: Vec<Piece>,
}

impl Planner {
    pub(crate) fn new(
        shares: Vec<f64>,
        is_adaptive: bool,
        min_shard: usize,
        micro_batch: Option<usize>,
    ) -> Self {
        let balancer = Mutex::new(Balancer::new(shares));
        Self {
            min_shard,
            micro_batch,
            is_adaptive,
            balancer,
        }
    }

    /// Learns from how long each replica took over its part of `plan`.
    pub(super) fn observe(&self, plan: &ShardPlan, times: &[Duration]) {
        if self.is_adaptive && plan.follows_shares {
            self.balancer
                .lock()
                .observe(&plan.rows, times, plan.min_rows);
        }
    }

    /// Chooses and books the replicas, which may mean waiting for some to come free.
    pub(super) fn plan<'a>(
        &self,
        (batch, spread): (&Measure, Spread),
        placement: &Placement,
        mesh: &'a Mesh,
    ) -> Result<(ShardPlan, Booking<'a>), Error> {
        let (layout, topology) = (&placement.layout, &placement.topology);
        let is_training = layout.autodiff || (layout.flag_on && batch.autodiff);
        // BatchNorm turns one row alone into zeros, without a word.
        let normalises = (is_training && layout.has_shard_statistics())
            || (batch.shard_statistics && (layout.autodiff || batch.autodiff));
        let limit = self.micro_batch.unwrap_or(usize::MAX);
        if normalises && limit == 1 && batch.shard_statistics {
            return Err(Error::config(
                "`with_micro_batch(1)` cannot train with a BatchNorm in a shared model, which turns one row \
                 alone into zeros; give it 2 or more",
            ));
        }
        // The replica checks a piece of one row, which is sound if that is an image.
        let floor = if normalises { limit.min(2) } else { 1 };
        let floor = batch.rows_to_give_each_part(floor);
        let min_rows = self.min_shard.max(floor);
        let (shards, booking) = match batch.kept() {
            Some(shards) => (shards.to_vec(), book_kept(batch, floor, mesh)?),
            None => {
                let (sizes, booking) = std::iter::repeat_with(|| {
                    self.book((batch.total(), spread), min_rows, (mesh, placement.epoch))
                })
                .flatten()
                .next()
                .expect("it is endless");
                let pieces = |(replica, rows)| {
                    plan_pieces(rows, limit, floor).map(move |rows| (mesh.replica(replica), rows))
                };
                (sizes.into_iter().flat_map(pieces).collect(), booking)
            }
        };
        let mut plan = ShardPlan {
            is_training,
            min_rows,
            follows_shares: spread == Spread::Split && batch.kept().is_none(),
            rows: vec![0; topology.device_of.len()],
            pieces: Vec::new(),
        };
        for (replica, rows) in shards {
            let endpoint = topology.endpoint_of(replica.index);
            plan.rows[replica.index] += rows;
            plan.pieces.push(Piece {
                replica: Some(replica),
                ..Piece::at(endpoint, rows)
            });
        }
        Ok((plan, booking))
    }

    /// The rows of each replica that gets any, in the order of the replicas. `None` if one was lost during the wait.
    fn book<'a>(
        &self,
        (rows, spread): (usize, Spread),
        min_rows: usize,
        (mesh, epoch): (&'a Mesh, Option<u64>),
    ) -> Option<(Vec<(usize, usize)>, Booking<'a>)> {
        let (all, is_whole) = (
            self.balancer.lock().shares().to_vec(),
            spread == Spread::Whole,
        );
        let is_usable =
            |replica| epoch.is_none_or(|epoch| mesh.transport.health.is_usable(replica, epoch));
        let left = Vec::from_iter(
            all.iter()
                .enumerate()
                .map(|(replica, &share)| if is_usable(replica) { share } else { 0.0 }),
        );
        // If none is left, the call fails with the fault of one, unless that has come back.
        let (shares, epoch) = if left.iter().any(|&share| share > 0.0) {
            (left, epoch)
        } else {
            (all, None)
        };
        let (mut among, planned) = (
            by_share(&shares),
            plan_shards(rows, &shares, if is_whole { rows } else { min_rows }),
        );
        let sizes = among.iter().map(|&replica| planned[replica]);
        let sizes = Vec::from_iter(sizes.filter(|&rows| rows > 0));
        if !is_whole && sizes[0] / 2 >= min_rows {
            // The others are idle for their small shares, and are not meant for shards like these.
            among.truncate(sizes.len());
        }
        let booking = mesh.book(Request {
            count: sizes.len(),
            among,
            ahead: is_whole.into(),
            epoch,
        })?;
        let mut sizes = Vec::from_iter(booking.replicas.iter().copied().zip(sizes));
        sizes.sort_unstable();
        Some((sizes, booking))
    }

    /// Whether a large batch becomes several pieces.
    #[cfg(feature = "train")]
    pub(crate) fn splits(&self) -> bool {
        self.micro_batch.is_some() || self.replicas_at_work() > 1
    }

    /// How many replicas have a share.
    pub(crate) fn replicas_at_work(&self) -> usize {
        self.by_share().len()
    }

    /// The replicas that have a share, the largest first.
    pub(crate) fn by_share(&self) -> Vec<usize> {
        by_share(self.balancer.lock().shares())
    }
}

/// Books the replicas of the batch's `Kept`, if it fits this mesh and shards of `floor` rows.
fn book_kept<'a>(batch: &Measure, floor: usize, mesh: &'a Mesh) -> Result<Booking<'a>, Error> {
    let shards = batch.kept().unwrap_or_default();
    let is_foreign = |(replica, _): &KeptShard| {
        replica.index >= mesh.endpoints().len() || *replica != mesh.replica(replica.index)
    };
    if shards.iter().any(is_foreign) {
        return Err(batch.kept_error(
            "it was kept by another model, or this model's devices have changed since; drop it, \
             and compute it again with this model",
        ));
    }
    if shards.len() > 1 && shards.iter().any(|&(_, rows)| rows < floor) {
        return Err(batch.kept_error(format!(
            "it was kept in shards that are too small for this call, in which `BatchNorm` or an \
             `Apart` needs {floor} rows in each; set `with_min_shard({floor})`"
        )));
    }
    let mut among = Vec::from_iter(shards.iter().map(|(replica, _)| replica.index));
    among.dedup();
    Ok(mesh
        .book(Request {
            count: among.len(),
            among,
            ahead: 0,
            epoch: None,
        })
        .expect("it does not ask for their health"))
}
