//! Adding up the replicas that share a device, such as the cores of a CPU.

use super::partial::{Partial, Sums};
use crate::apply::Workers;
use crate::blueprint::Blueprint;
use crate::error::Error;
use crate::transfer::balance;

/// Fewer elements than this are added faster than workers wake.
const WORTH_A_DISPATCH: usize = 1 << 17;

/// The terms of one entry at one stop, in the order of the replicas.
struct Task {
    stop: usize,
    entry: usize,
    terms: Vec<Partial>,
}

/// One sum per stop. With `finish`, each is multiplied out and has the type of its entry.
pub(super) fn add_within_stops(
    mut sums: Vec<(usize, Sums)>,
    finish: bool,
    blueprint: &Blueprint,
    workers: &Workers,
) -> Result<Vec<Sums>, Error> {
    let (entries, topology) = (&blueprint.layout.entries, &blueprint.topology);
    let mut here = Vec::new();
    let mut jobs = Vec::new();
    for stop in 0..topology.stops.len() {
        let mut peers: Vec<_> = sums.iter_mut().collect();
        peers.retain(|(replica, _)| topology.stop_of[*replica] == stop);
        let task = |entry: usize| {
            let terms = peers
                .iter_mut()
                .filter_map(|(_, s)| s.0.get_mut(entry)?.take());
            let terms: Vec<_> = terms.collect();
            (!terms.is_empty()).then_some(Task { stop, entry, terms })
        };
        let tasks: Vec<_> = (0..entries.len()).filter_map(task).collect();

        let sizes: Vec<_> = tasks.iter().map(|task| entries[task.entry].len).collect();
        let is_large = sizes.iter().sum::<usize>() >= WORTH_A_DISPATCH;
        let replicas = topology.replicas_at(stop);
        if is_large && peers.len() > 1 && topology.classes[stop].is_cpu() {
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
        let add_one = |Task { stop, entry, terms }| {
            let mut sum = terms.into_iter().reduce(Partial::add);
            if finish {
                sum = sum.map(|sum| Partial::new(sum.divide(1.0, entries[entry].dtype), 1.0));
            }
            (stop, entry, sum)
        };
        tasks.into_iter().map(add_one).collect()
    };
    let mut added = vec![add(here)];
    if !jobs.is_empty() {
        added.extend(workers.run(jobs, |_, tasks| Ok(add(tasks)))?);
    }

    let empty = |_| Sums(entries.iter().map(|_| None).collect());
    let mut per_stop: Vec<_> = topology.stops.iter().map(empty).collect();
    for (stop, entry, sum) in added.into_iter().flatten() {
        per_stop[stop].0[entry] = sum;
    }
    Ok(per_stop)
}
