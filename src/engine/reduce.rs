//! Adding up the replicas' gradients, always in the same order.

use std::convert::identity;

use crate::collective::{Collective, Summand, Sums, add_within_ranks};
use crate::error::Error;
use crate::params::{Entry, Values};
use crate::runtime::{Group, HOME};

/// Adds the sums of the given replicas, and leaves the totals on the home device.
///
/// They are divided by `total_weight`, and dropped if that is 0.
pub(crate) fn reduce(
    mut sums: Vec<(usize, Sums)>,
    total_weight: f64,
    entries: &[Entry],
    group: Group<'_>,
) -> Result<Values, Error> {
    let Group { mesh, topology, .. } = group;
    for (_, sums) in &mut sums {
        sums.divide(total_weight);
    }
    let all_home = sums
        .iter()
        .all(|(replica, _)| topology.rank_of[*replica] == HOME);
    let mut per_rank = add_within_ranks(sums, all_home, entries, group)?;

    let totals = if all_home {
        per_rank.swap_remove(HOME).into_values()
    } else {
        let collective = Collective::from(group);
        let summands = entries.iter().map(|entry| Summand {
            len: entry.len,
            dtype: entry.dtype,
            owner: HOME,
        });
        collective.reduce_scatter(&mut per_rank, &Vec::from_iter(summands), identity)?
    };
    mesh.transport
        .confirm(topology.home(), totals.iter().flatten().cloned())?;
    Ok(totals)
}
