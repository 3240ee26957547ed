//! Where the second copy of the optimizer's state is kept.
//!
//! Each rank but the home has a *keeper* in another process. The keeper gets that rank's gradient
//! totals, and makes the same step on a state of its own. So only gradients travel, and not the state,
//! which is twice as large for Adam.

use super::parts::Part;
use crate::compat::Address;
use crate::runtime::{HOME, Topology};

/// The keeper of each rank, which is that rank itself if it has none.
pub(super) fn keepers(topology: &Topology) -> Vec<usize> {
    let server = |rank: &crate::runtime::Endpoint| Some(Address::of(&rank.device)?.0.authority);
    let servers = Vec::from_iter(topology.ranks.iter().map(server));
    let hosts = (0..servers.len()).filter(|rank| topology.rank_of.contains(rank));
    choose(&servers, &Vec::from_iter(hosts))
}

/// `servers` has the server of each rank, if it is on one, and `hosts` the ranks with replicas.
fn choose<S: PartialEq>(servers: &[Option<S>], hosts: &[usize]) -> Vec<usize> {
    let die_together =
        |a: usize, b: usize| a == b || (servers[a].is_some() && servers[a] == servers[b]);
    // Going past a whole server at once spreads its ranks' copies over the next one's.
    let size = |&rank: &usize| {
        hosts
            .iter()
            .filter(|&&other| die_together(rank, other))
            .count()
    };
    let stride = hosts.iter().map(size).max().unwrap_or(1);
    let mut keepers = Vec::from_iter(0..servers.len());
    for (at, &rank) in hosts.iter().enumerate().filter(|(_, rank)| **rank != HOME) {
        let mut others = hosts.iter().cycle().skip(at + stride).take(hosts.len());
        keepers[rank] = *others
            .find(|&&other| !die_together(rank, other))
            .unwrap_or(&rank);
    }
    keepers
}

/// The spares of those `parts` whose ranks have keepers.
pub(super) fn spares(parts: &[&Part], keepers: &[usize], topology: &Topology) -> Vec<Part> {
    let replicas = Vec::from_iter(keepers.iter().map(|&keeper| topology.replicas_at(keeper)));
    let kept = parts.iter().filter(|part| keepers[part.rank] != part.rank);
    let spare = |(index, part): (usize, &&Part)| Part {
        of: part.of.clone(),
        range: part.range.clone(),
        replica: replicas[part.rank][index % replicas[part.rank].len()],
        rank: keepers[part.rank],
        is_spare: true,
    };
    kept.enumerate().map(spare).collect()
}

#[cfg(test)]
mod tests {
    use super::choose;

    #[test]
    fn a_keeper_is_in_another_process() {
        let [a, b] = [Some('a'), Some('b')];
        assert_eq!(choose(&[None, a, b], &[0, 1, 2]), [0, 2, 0]);
        assert_eq!(choose(&[None, a, a, b, b], &[1, 2, 3, 4]), [0, 3, 4, 1, 2]);
        assert_eq!(choose(&[None, a, a, a], &[0, 1, 2, 3]), [0; 4]);
        assert_eq!(choose(&[None, a, a], &[1, 2]), [0, 1, 2]);
    }
}
