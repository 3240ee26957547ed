//! Adding up the replicas' gradients and running statistics, always in the same order.

mod across;
mod partial;
mod within;

pub(crate) use partial::Sums;

use crate::apply::Workers;
use crate::blueprint::Blueprint;
use crate::error::Error;
use crate::params::{Role, Values};
use crate::transfer::{HOME, Wire};

/// Adds the sums of the given replicas, and leaves the totals on the home device.
///
/// Gradients are divided by `total_weight`, and dropped if that is 0.
pub(crate) fn reduce(
    mut sums: Vec<(usize, Sums)>,
    total_weight: f64,
    blueprint: &Blueprint,
    workers: &Workers,
    wire: &Wire,
) -> Result<Values, Error> {
    let entries = &blueprint.layout.entries;
    for (_, Sums(partials)) in &mut sums {
        for (partial, entry) in partials.iter_mut().zip(entries) {
            if entry.role == Role::Trainable {
                partial.take_if(|_| total_weight == 0.0);
                if let Some(partial) = partial {
                    partial.scale /= total_weight;
                    partial.weight /= total_weight;
                }
            }
        }
    }
    let stop_of = &blueprint.topology.stop_of;
    let all_home = sums.iter().all(|(replica, _)| stop_of[*replica] == HOME);
    let mut per_stop = within::add_within_stops(sums, all_home, blueprint, workers)?;
    if all_home {
        let totals = per_stop.swap_remove(HOME).0.into_iter();
        return Ok(totals.map(|total| Some(total?.tensor)).collect());
    }
    let totals = across::add_across_stops(per_stop, blueprint, wire)?;
    wire.confirm(totals.iter().flatten())?;
    Ok(totals)
}
