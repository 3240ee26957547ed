//! Which rows of a batch go where.

use super::Crew;
use crate::blueprint::Blueprint;
use crate::error::Error;
use crate::lock::lock;
use crate::scatter::{Measure, Piece, plan_pieces};

pub(super) struct Plan {
    /// Whether layers will be in training mode.
    pub(super) is_training: bool,
    pub(super) min_rows: usize,
    /// The rows of each replica.
    pub(super) rows: Vec<usize>,
    /// The pieces of each replica in turn, and how many each replica has.
    pub(super) pieces: Vec<Piece>,
    pub(super) piece_counts: Vec<usize>,
}

impl Plan {
    pub(super) fn new(batch: &Measure, blueprint: &Blueprint, crew: &Crew) -> Result<Self, Error> {
        let (layout, topology) = (&blueprint.layout, &blueprint.topology);
        let is_training = layout.autodiff || (layout.flag_on && batch.autodiff);
        // BatchNorm turns one row alone into zeros, without a word.
        let normalises = (is_training && layout.shard_statistics)
            || (batch.shard_statistics && (layout.autodiff || batch.autodiff));
        let floor = if normalises { 2 } else { 1 };
        let limit = crew.config.micro_batch.unwrap_or(usize::MAX);
        if limit < floor {
            return Err(Error::config(
                "`with_micro_batch(1)` cannot train a model with BatchNorm, which turns one row \
                 alone into zeros; give it 2 or more",
            ));
        }

        let min_rows = crew.config.min_shard.max(floor);
        let rows = lock(&crew.balancer).plan(batch.total(), min_rows);
        let mut pieces = Vec::new();
        let mut piece_counts = Vec::new();
        for (&rows, &stop) in rows.iter().zip(&topology.stop_of) {
            let before = pieces.len();
            pieces.extend(plan_pieces(rows, limit, floor).map(|rows| Piece {
                rows,
                device: topology.stops[stop].clone(),
            }));
            piece_counts.push(pieces.len() - before);
        }
        Ok(Self {
            is_training,
            min_rows,
            rows,
            pieces,
            piece_counts,
        })
    }
}
