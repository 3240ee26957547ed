//! Adding up the replicas that share a device, such as the cores of a CPU.

use super::partial::{Partial, Sums};
use crate::error::Error;
use crate::params::Entry;
use crate::runtime::Group;

/// Fewer elements than this are added faster than workers wake.
const WORTH_A_DISPATCH: usize = 1 << 17;

/// The terms of one entry at one rank, in the order of the replicas.
struct Task {
    rank: usize,
    entry: usize,
    terms: Vec<Partial>,
}

/// One sum per rank. With `finish`, each is multiplied out and has the type of its entry.
pub(crate) fn add_within_ranks(
    mut sums: Vec<(usize, Sums)>,
    finish: bool,
    entries: &[Entry],
    group: Group<'_>,
) -> Result<Vec<Sums>, Error> {
    let topology = group.topology;
    let mut here = Vec::new();
    let mut jobs = Vec::new();
    for rank in 0..topology.ranks.len() {
        let mut peers: Vec<_> = sums.iter_mut().collect();
        peers.retain(|(replica, _)| topology.rank_of[*replica] == rank);
        let task = |entry: usize| {
            let terms = peers
                .iter_mut()
                .filter_map(|(_, s)| s.0.get_mut(entry)?.take());
            let terms: Vec<_> = terms.collect();
            (!terms.is_empty()).then_some(Task { rank, entry, terms })
        };
        let tasks: Vec<_> = (0..entries.len()).filter_map(task).collect();

        let sizes: Vec<_> = tasks.iter().map(|task| entries[task.entry].len).collect();
        let is_large = sizes.iter().sum::<usize>() >= WORTH_A_DISPATCH;
        let replicas = topology.replicas_at(rank);
        if is_large && peers.len() > 1 && topology.ranks[rank].kind.is_cpu() {
            let mut shares: Vec<_> = replicas.iter().map(|&r| (r, Vec::new())).collect();
            for (task, share) in tasks.into_iter().zip(balance(&sizes, replicas.len())) {
                shares[share].1.push(task);
            }
            jobs.extend(shares);
        } else {
            here.extend(tasks);
        }
    }

    let add = |tasks: Vec<Task>| -> Vec<_> {
        let add_one = |Task { rank, entry, terms }| {
            let mut sum = terms.into_iter().reduce(Partial::add);
            if finish {
                sum = sum.map(|sum| Partial::new(sum.divide(1.0, entries[entry].dtype), 1.0));
            }
            (rank, entry, sum)
        };
        tasks.into_iter().map(add_one).collect()
    };
    let mut added = vec![add(here)];
    if !jobs.is_empty() {
        added.extend(group.run(jobs, |_, tasks| Ok(add(tasks)))?);
    }

    let empty = |_| Sums(entries.iter().map(|_| None).collect());
    let mut per_rank: Vec<_> = topology.ranks.iter().map(empty).collect();
    for (rank, entry, sum) in added.into_iter().flatten() {
        per_rank[rank].0[entry] = sum;
    }
    Ok(per_rank)
}

/// Gives each item to one of `bins`, largest first and each to the emptiest.
pub(crate) fn balance(sizes: &[usize], bins: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..sizes.len()).collect();
    order.sort_by_key(|&item| std::cmp::Reverse(sizes[item]));
    let mut loads = vec![0; bins];
    let mut assigned = vec![0; sizes.len()];
    for item in order {
        assigned[item] = (0..bins).min_by_key(|&bin| loads[bin]).unwrap_or(0);
        loads[assigned[item]] += sizes[item];
    }
    assigned
}
