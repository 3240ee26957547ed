//! Decides which replicas run a batch, and how many rows each of them gets.

use std::time::Duration;

use parking_lot::Mutex;

use super::balancer::Balancer;
use crate::engine::batch::{KeptShard, Measure, Piece, by_share, plan_pieces, plan_shards};
use crate::engine::runtime::{Booking, BookingRequest, Mesh};
use crate::engine::weights::Placement;
use crate::error::Error;

/// The options that decide how batches are split, and each replica's current share of the rows.
pub(crate) struct Planner {
    pub(crate) min_shard: usize,
    pub(crate) micro_batch: Option<usize>,
    pub(crate) is_adaptive: bool,
    pub(crate) balancer: Mutex<Balancer>,
}

/// How many replicas a batch goes to, unless it contains a `Kept`, a value that already lies on certain replicas.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Spread {
    /// The batch is split among as many replicas as it has rows for.
    Split,
    /// The batch goes whole to one replica, which may still be running the previous batch.
    Whole,
}

pub(super) struct ShardPlan {
    /// Whether layers will be in training mode.
    pub(super) is_training: bool,
    min_rows: usize,
    /// Whether the rows are split in proportion to the replicas' shares. Only then can this batch's timings be used to
    /// rebalance the shares.
    follows_shares: bool,
    /// The number of rows that each replica gets.
    pub(super) rows: Vec<usize>,
    /// The batch's shards, or their micro-batches, in the order of the rows. Those of one replica are next to each
    /// other.
    pub(super) pieces: Vec<Piece>,
}

impl Planner {
    /// Rebalances the replicas' shares of future batches from the time that each took for its rows of `plan`, if
    /// adaptive shares are on.
    pub(super) fn observe(&self, plan: &ShardPlan, times: &[Duration]) {
        if self.is_adaptive && plan.follows_shares {
            let mut balancer = self.balancer.lock();
            balancer.observe(&plan.rows, times, plan.min_rows);
        }
    }

    /// Plans the split of `batch` and reserves replicas for it, which may mean waiting until other threads' calls free
    /// some.
    pub(super) fn plan<'a>(
        &self,
        batch: &Measure,
        spread: Spread,
        placement: &Placement,
        mesh: &'a Mesh,
    ) -> Result<(ShardPlan, Booking<'a>), Error> {
        let (layout, topology) = (&placement.layout, &placement.topology);
        let is_training = layout.autodiff || (layout.flag_on && batch.autodiff);
        // BatchNorm silently turns a single row into zeros, so training one needs at least two rows per shard or
        // micro-batch.
        let normalises = (is_training && layout.has_shard_statistics())
            || (batch.shard_statistics && (layout.autodiff || batch.autodiff));
        let limit = self.micro_batch.unwrap_or(usize::MAX);
        if normalises && limit == 1 && batch.shard_statistics {
            return Err(Error::config(
                "`with_micro_batch(1)` cannot train with a BatchNorm in a shared model, which turns one row \
                 alone into zeros; give it 2 or more",
            ));
        }
        // A micro-batch limit of 1 is allowed, since one image has many values per channel. The replica checks
        // afterwards that BatchNorm saw more than one.
        let floor = if normalises { limit.min(2) } else { 1 };
        let floor = batch.rows_to_give_each_part(floor);
        let min_rows = self.min_shard.max(floor);
        let (shards, booking) = match batch.kept() {
            Some(shards) => (shards.to_vec(), book_kept(batch, floor, mesh)?),
            None => loop {
                let booked = self.book(batch.total(), spread, min_rows, mesh, placement.epoch);
                let pieces = |(replica, rows)| {
                    plan_pieces(rows, limit, floor).map(move |rows| (mesh.replica(replica), rows))
                };
                if let Some((sizes, booking)) = booked {
                    break (sizes.into_iter().flat_map(pieces).collect(), booking);
                }
            },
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

    /// Reserves replicas for a batch of `rows`, and returns `(replica, rows)` for each, sorted by replica. Returns
    /// `None` if too many devices failed while it waited for free replicas.
    fn book<'a>(
        &self,
        rows: usize,
        spread: Spread,
        min_rows: usize,
        mesh: &'a Mesh,
        epoch: Option<u64>,
    ) -> Option<(Vec<(usize, usize)>, Booking<'a>)> {
        let all = self.balancer.lock().shares().to_vec();
        let is_whole = spread == Spread::Whole;
        let is_usable =
            |replica| epoch.is_none_or(|epoch| mesh.transport.health.is_usable(replica, epoch));
        let share_left = |(replica, &share)| if is_usable(replica) { share } else { 0.0 };
        let left = Vec::from_iter(all.iter().enumerate().map(share_left));
        // If every replica is lost, all are tried: the call then reports a device's fault, or succeeds if it has
        // recovered.
        let (shares, epoch) = if left.iter().any(|&share| share > 0.0) {
            (left, epoch)
        } else {
            (all, None)
        };
        let mut among = by_share(&shares);
        let planned = plan_shards(rows, &shares, if is_whole { rows } else { min_rows });
        let sizes = among.iter().map(|&replica| planned[replica]);
        let sizes = Vec::from_iter(sizes.filter(|&rows| rows > 0));
        if !is_whole && sizes[0] / 2 >= min_rows {
            // The replicas without rows were left out because their shares of a batch are small, so they must not be
            // picked in place of busy replicas for shards this large.
            among.truncate(sizes.len());
        }
        let booking = mesh.book(BookingRequest {
            count: sizes.len(),
            among,
            ahead: is_whole.into(),
            epoch,
        })?;
        let mut sizes = Vec::from_iter(booking.replicas.iter().copied().zip(sizes));
        sizes.sort_unstable();
        Some((sizes, booking))
    }

    /// Whether a large batch is split at all, among replicas or into micro-batches.
    #[cfg(feature = "train")]
    pub(crate) fn splits(&self) -> bool {
        self.micro_batch.is_some() || self.replicas_at_work() > 1
    }

    /// How many replicas have a nonzero share of a batch's rows.
    pub(crate) fn replicas_at_work(&self) -> usize {
        self.by_share().len()
    }

    /// The indices of the replicas that have a nonzero share of a batch's rows, with the largest share first.
    pub(crate) fn by_share(&self) -> Vec<usize> {
        by_share(self.balancer.lock().shares())
    }
}

/// Reserves the replicas on which an earlier call left the batch's `Kept` value. Fails if those are not this model's
/// current replicas, or if the value is split into shards of fewer than `floor` rows.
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
    let booking = mesh.book(BookingRequest {
        count: among.len(),
        among,
        ahead: 0,
        epoch: None,
    });
    Ok(booking.expect("it does not ask for their health"))
}
