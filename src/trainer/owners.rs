//! Which replica updates which parameter.

use crate::collective::balance;
use crate::params::Role;
use crate::store::Placement;

/// The replica that owns each trainable entry. Each rank gets about as many bytes, and shares them
/// among its replicas.
pub(super) fn assign_owners(placement: &Placement) -> Vec<Option<usize>> {
    let (entries, topology) = (&placement.layout.entries, &placement.topology);
    let mut hosts: Vec<_> = (0..topology.ranks.len())
        .map(|rank| topology.replicas_at(rank))
        .collect();
    hosts.retain(|replicas| !replicas.is_empty());
    let split = |indices: Vec<usize>, bins: usize| {
        let sizes: Vec<_> = indices
            .iter()
            .map(|&index| entries[index].bytes())
            .collect();
        let mut shares = vec![Vec::new(); bins];
        for (index, bin) in indices.into_iter().zip(balance(&sizes, bins)) {
            shares[bin].push(index);
        }
        shares
    };

    let trainable = (0..entries.len()).filter(|&index| entries[index].role == Role::Trainable);
    let mut owners = vec![None; entries.len()];
    for (share, replicas) in split(trainable.collect(), hosts.len())
        .into_iter()
        .zip(&hosts)
    {
        for (share, &replica) in split(share, replicas.len()).into_iter().zip(replicas) {
            share
                .into_iter()
                .for_each(|index| owners[index] = Some(replica));
        }
    }
    owners
}
