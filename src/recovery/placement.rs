//! Which rank holds whose backups: the next one that is in another process.

use crate::devices::Endpoint;
use crate::optim::Part;
use crate::runtime::{HOME, Topology};

/// For each rank, the one that holds its backups. That is the rank itself if it has none.
pub(super) fn backup_ranks(topology: &Topology) -> Vec<usize> {
    let workers = Vec::from_iter(topology.ranks.iter().map(Endpoint::worker));
    let hosts = (0..workers.len()).filter(|rank| topology.rank_of.contains(rank));
    choose(&workers, &Vec::from_iter(hosts))
}

/// `workers` has the worker of each rank, if it is on one, and `hosts` the ranks with replicas.
fn choose<S: PartialEq>(workers: &[Option<S>], hosts: &[usize]) -> Vec<usize> {
    let die_together =
        |a: usize, b: usize| a == b || (workers[a].is_some() && workers[a] == workers[b]);
    // Going past a whole worker at once spreads its ranks' copies over the next one's.
    let size = |&rank: &usize| {
        hosts
            .iter()
            .filter(|&&other| die_together(rank, other))
            .count()
    };
    let stride = hosts.iter().map(size).max().unwrap_or(1);
    let mut chosen = Vec::from_iter(0..workers.len());
    for (at, &rank) in hosts.iter().enumerate().filter(|(_, rank)| **rank != HOME) {
        let mut others = hosts.iter().cycle().skip(at + stride).take(hosts.len());
        chosen[rank] = *others
            .find(|&&other| !die_together(rank, other))
            .unwrap_or(&rank);
    }
    chosen
}

/// The backups of those `parts` that have any.
pub(super) fn backup_parts(
    parts: &[Part],
    backup_ranks: &[usize],
    topology: &Topology,
) -> Vec<Part> {
    let replicas = Vec::from_iter(backup_ranks.iter().map(|&rank| topology.replicas_at(rank)));
    let backed_up = parts
        .iter()
        .filter(|part| backup_ranks[part.rank] != part.rank);
    let backup = |(index, part): (usize, &Part)| Part {
        of: part.of.clone(),
        range: part.range.clone(),
        replica: replicas[part.rank][index % replicas[part.rank].len()],
        rank: backup_ranks[part.rank],
    };
    backed_up.enumerate().map(backup).collect()
}

#[cfg(test)]
mod tests {
    use super::choose;

    #[test]
    fn a_backup_is_in_another_process() {
        let [a, b] = [Some('a'), Some('b')];
        assert_eq!(choose(&[None, a, b], &[0, 1, 2]), [0, 2, 0]);
        assert_eq!(choose(&[None, a, a, b, b], &[1, 2, 3, 4]), [0, 3, 4, 1, 2]);
        assert_eq!(choose(&[None, a, a, a], &[0, 1, 2, 3]), [0; 4]);
        assert_eq!(choose(&[None, a, a], &[1, 2]), [0, 1, 2]);
    }
}
