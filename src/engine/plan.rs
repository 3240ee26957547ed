//! Which rows of a batch go where.

use std::sync::Mutex;
use std::time::Duration;

use super::balancer::Balancer;
use crate::batch::{Measure, Piece, plan_pieces};
use crate::error::Error;
use crate::runtime::lock;
use crate::store::Placement;

/// The options that decide how batches are split, and the shares as they stand.
pub(crate) struct Planner {
    min_shard: usize,
    pub(super) micro_batch: Option<usize>,
    pub(super) is_adaptive: bool,
    balancer: Mutex<Balancer>,
}

pub(super) struct Plan {
    /// Whether layers will be in training mode.
    pub(super) is_training: bool,
    min_rows: usize,
    /// The rows of each replica.
    pub(super) rows: Vec<usize>,
    /// The pieces of each replica in turn, and how many each replica has.
    pub(super) pieces: Vec<Piece>,
    pub(super) piece_counts: Vec<usize>,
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
    pub(super) fn observe(&self, plan: &Plan, times: &[Duration]) {
        if self.is_adaptive {
            lock(&self.balancer).observe(&plan.rows, times, plan.min_rows);
        }
    }

    pub(super) fn plan(&self, batch: &Measure, placement: &Placement) -> Result<Plan, Error> {
        let (layout, topology) = (&placement.layout, &placement.topology);
        let is_training = layout.autodiff || (layout.flag_on && batch.autodiff);
        // BatchNorm turns one row alone into zeros, without a word.
        let normalises = (is_training && layout.shard_statistics)
            || (batch.shard_statistics && (layout.autodiff || batch.autodiff));
        let floor = if normalises { 2 } else { 1 };
        let limit = self.micro_batch.unwrap_or(usize::MAX);
        if limit < floor {
            return Err(Error::config(
                "`with_micro_batch(1)` cannot train a model with BatchNorm, which turns one row \
                 alone into zeros; give it 2 or more",
            ));
        }

        let floor = batch.rows_to_give_each_part(floor);
        let min_rows = self.min_shard.max(floor);
        let rows = lock(&self.balancer).plan(batch.total(), min_rows);
        let mut pieces = Vec::new();
        let mut piece_counts = Vec::new();
        for (&rows, &rank) in rows.iter().zip(&topology.rank_of) {
            let before = pieces.len();
            pieces.extend(plan_pieces(rows, limit, floor).map(|rows| Piece {
                rows,
                device: topology.ranks[rank].device.clone(),
                endpoint: topology.ranks[rank].clone(),
            }));
            piece_counts.push(pieces.len() - before);
        }
        Ok(Plan {
            is_training,
            min_rows,
            rows,
            pieces,
            piece_counts,
        })
    }
}
