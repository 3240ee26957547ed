//! Sharing a machine's cards and cores among the processes on it.
//!
//! Each process tells the others which cards and cores it can see. All processes then divide them by the same rule.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::Hash;

use burn::tensor::Device;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::compat::Kind;
use crate::device::{self, GPU_BACKENDS, backends_of};

/// The host name, cores and GPUs that one process sees, from which the processes on a machine divide its hardware.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Machine {
    pub(super) host: String,
    /// The cores that the process may run on.
    cores: Vec<usize>,
    /// The values of the environment variables that select cards, such as `CUDA_VISIBLE_DEVICES`, where they are set.
    variables: BTreeMap<String, String>,
    /// The cards' device files that the process may open. Slurm can confine each task to different files, and then
    /// every task calls its own card 0.
    files: BTreeSet<String>,
}

impl Machine {
    pub(super) fn here(host: String) -> Self {
        let names = GPU_BACKENDS.iter().flat_map(|backend| backend.visibility);
        let variable = |name: &&str| Some(((*name).to_owned(), std::env::var(name).ok()?));
        Self {
            host,
            cores: allowed_cores().unwrap_or_else(|| (0..device::cores()).collect()),
            variables: names.filter_map(variable).collect(),
            files: card_files(),
        }
    }

    /// Returns the GPUs that environment `variables` such as `CUDA_VISIBLE_DEVICES` make visible, in order, or `None`
    /// if none is set. Each variable picks among the GPUs that the next variable leaves visible.
    fn listed(&self, variables: &[&str]) -> Option<Vec<String>> {
        let list = |name: &&str| {
            let cards = self.variables.get(*name)?.split(',');
            Some(Vec::from_iter(cards.map(|card| card.trim().to_owned())))
        };
        let pick = |picked: Vec<String>, among: Vec<String>| {
            // A number is an index into the next variable's list. A UUID names its card directly.
            let find = |card: String| match card.parse::<usize>() {
                Ok(index) => among.get(index).cloned(),
                Err(_) => Some(card),
            };
            picked.into_iter().map_while(find).collect()
        };
        variables.iter().filter_map(list).reduce(pick)
    }
}

/// Returns the device files of the cards that this process may open.
fn card_files() -> BTreeSet<String> {
    let is_open_card = |path: &String| {
        let stem = path.trim_end_matches(|c: char| c.is_ascii_digit());
        ["/dev/nvidia", "/dev/dri/renderD"].contains(&stem) && fs::File::open(path).is_ok()
    };
    let folders = ["/dev", "/dev/dri"].into_iter().flat_map(fs::read_dir);
    let files = folders.flatten().flatten();
    let paths = files.map(|file| file.path().display().to_string());
    paths.filter(is_open_card).collect()
}

fn allowed_cores() -> Option<Vec<usize>> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status
        .lines()
        .find_map(|line| line.strip_prefix("Cpus_allowed:"))?;
    let digits = mask.chars().rev().filter_map(|digit| digit.to_digit(16));
    let bits = digits.flat_map(|digit| (0..4).map(move |bit| digit >> bit & 1));
    Some(bits.positions(|bit| bit == 1).collect())
}

/// Returns the devices that the process `rank` should use, out of `all` the devices that it sees.
pub(super) fn share(mut all: Vec<Device>, machines: &[Machine], rank: usize) -> Vec<Device> {
    if Kind::of(&all[0]).is_cpu() {
        all.truncate(cores(machines, rank));
        return all;
    }
    let name = format!("{:?}", all[0]);
    let backend = backends_of(&name).next();
    let variables = backend.map_or(&[][..], |backend| backend.visibility);
    let own = cards(all.len(), variables, machines, rank);
    assert!(
        !own.is_empty(),
        "no card is left for the process of rank {rank}, which sees {} on {}; start at most one \
         process per card, or list the devices yourself",
        all.len(),
        machines[rank].host
    );
    own.iter().filter_map(|&at| all.get(at).cloned()).collect()
}

/// Returns the indices of the cards that the process `rank` should use, among the `count` cards that it sees.
fn cards(count: usize, variables: &[&str], machines: &[Machine], rank: usize) -> Vec<usize> {
    let own = &machines[rank];
    let is_near = |other: &Machine| other.host == own.host && other.files == own.files;
    let listed = |other: &Machine| other.listed(variables).filter(|_| is_near(other));
    let bound = BTreeSet::from_iter(machines.iter().filter_map(listed).flatten());
    // A process without a variable such as `CUDA_VISIBLE_DEVICES` asks only for GPUs that no other process lists.
    let all = Vec::from_iter((0..count).map(|card| card.to_string()));
    let free = Vec::from_iter(all.iter().filter(|card| !bound.contains(*card)).cloned());
    let claim = |other| match is_near(other) {
        true => listed(other).unwrap_or_else(|| free.clone()),
        false => Vec::new(),
    };
    let claims = Vec::from_iter(machines.iter().map(claim));
    let won = deal(&claims, rank);
    let seen = listed(own).unwrap_or(all);
    seen.iter().positions(|card| won.contains(&card)).collect()
}

/// Returns how many cores the process `rank` gets when its machine's cores are divided among the processes, and at
/// least 1.
pub(super) fn cores(machines: &[Machine], rank: usize) -> usize {
    let own = &machines[rank];
    let claim = |other: &Machine| match other.host == own.host {
        true => other.cores.clone(),
        false => Vec::new(),
    };
    let claims = Vec::from_iter(machines.iter().map(claim));
    // The number of cores is scaled down, because a container's CPU quota may be less than the cores it may run on.
    (deal(&claims, rank).len() * device::cores().min(own.cores.len()) / own.cores.len()).max(1)
}

/// Divides the cards or cores that each process `claims`, and returns those that the process `rank` gets.
///
/// Each thing goes to the claimant that has the fewest so far, starting with the things that have the fewest claimants.
/// Among things that the same processes claim, each process gets neighbours, which have the fastest links to each
/// other.
fn deal<T: Eq + Hash>(claims: &[Vec<T>], rank: usize) -> Vec<&T> {
    let claimants = |thing| Vec::from_iter(claims.iter().positions(|own| own.contains(thing)));
    let things = claims.iter().flatten().unique();
    let mut things = Vec::from_iter(things.map(|thing| (thing, claimants(thing))));
    things.sort_by_key(|(_, claimants)| claimants.len());
    let (mut counts, mut dealt) = (vec![0; claims.len()], Vec::new());
    for alike in things.chunk_by(|a, b| a.1 == b.1) {
        let mut winners = Vec::new();
        for (_, claimants) in alike {
            let need = |rank: &&usize| (counts[**rank], claims[**rank].len());
            let winner = *claimants.iter().min_by_key(need).expect("it was claimed");
            counts[winner] += 1;
            winners.push(winner);
        }
        winners.sort_unstable();
        let won = winners.iter().positions(|&winner| winner == rank);
        dealt.extend(won.map(|at| alike[at].0));
    }
    dealt
}

#[cfg(test)]
mod tests {
    use super::*;

    const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

    /// Each process has a host, the cards that it is bound to, and a device file.
    fn dealt(count: usize, processes: &[(&str, Option<&str>, &str)]) -> Vec<Vec<usize>> {
        let machine = |&(host, list, file): &(&str, Option<&str>, &str)| Machine {
            host: host.to_owned(),
            variables: list
                .map(|list| (VISIBLE.to_owned(), list.to_owned()))
                .into_iter()
                .collect(),
            files: [file.to_owned()].into(),
            cores: Vec::new(),
        };
        let all = Vec::from_iter(processes.iter().map(machine));
        Vec::from_iter((0..all.len()).map(|rank| cards(count, &[VISIBLE], &all, rank)))
    }

    #[test]
    fn no_card_goes_to_two_processes_and_a_bound_one_stays() {
        let [free, other] = [("a", None, ""), ("b", None, "")];
        assert_eq!(
            dealt(4, &[free, other, free]),
            [vec![0, 1], vec![0, 1, 2, 3], vec![2, 3]]
        );
        assert_eq!(dealt(16, &[free, free]), [0..8, 8..16].map(Vec::from_iter));
        assert_eq!(dealt(1, &[free, free]), [vec![0], vec![]]);
        let bound = |list| ("a", Some(list), "");
        assert_eq!(dealt(2, &[bound("3,1"), bound("3,1")]), [[0], [1]]);
        assert_eq!(dealt(2, &[bound("0,1"), bound("2,3")]), [[0, 1], [0, 1]]);
        assert_eq!(dealt(2, &[bound("0,1"), bound("0")]), [[1], [0]]);
        assert_eq!(dealt(2, &[free, bound("0")]), [[1], [0]]);
        assert_eq!(
            dealt(1, &[("a", Some("0"), "x"), ("a", Some("0"), "y")]),
            [[0], [0]]
        );
    }

    #[test]
    fn hip_picks_among_the_cards_that_rocr_leaves() {
        let variables = ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
        let dealt = |count, lists: [[&str; 2]; 2]| {
            let machines = lists.map(|lists| Machine {
                variables: BTreeMap::from_iter(
                    variables
                        .map(String::from)
                        .into_iter()
                        .zip(lists.map(String::from)),
                ),
                ..Machine::default()
            });
            [0, 1].map(|rank| cards(count, &variables, &machines, rank))
        };
        assert_eq!(dealt(1, [["0", "2"], ["0", "3"]]), [[0], [0]]);
        assert_eq!(dealt(1, [["0", "3,2"], ["1", "2,3"]]), [vec![0], vec![]]);
        assert_eq!(dealt(2, [["0,1", "4,5"], ["0", "4"]]), [[1], [0]]);
    }

    #[test]
    fn cores_are_dealt_within_what_each_process_may_run_on() {
        let claims = [
            vec![0, 1, 2, 3, 4],
            vec![0, 1, 2, 3, 4],
            vec![4],
            vec![7, 8],
        ];
        let dealt =
            [0, 1, 2, 3].map(|rank| Vec::from_iter(deal(&claims, rank).into_iter().copied()));
        assert_eq!(dealt, [vec![0, 1], vec![2, 3], vec![4], vec![7, 8]]);
        assert!(Machine::here(String::new()).cores.len() >= device::cores());
    }
}
