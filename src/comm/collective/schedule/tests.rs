//! The schedules, played through without devices.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// For each chunk and device, the devices whose parts it holds, in the order in which they were added.
type Held = Vec<Vec<Vec<usize>>>;

/// With `adds`, a move hands its parts over to be added. Otherwise it copies them.
fn play(schedule: &Schedule, mut held: Held, adds: bool) -> Held {
    for round in &schedule.rounds {
        let send = |&Move { chunk, from, .. }: &Move| match adds {
            true => std::mem::take(&mut held[chunk][from]),
            false => held[chunk][from].clone(),
        };
        let sent: Vec<_> = round.iter().map(send).collect();
        for (step, parts) in round.iter().zip(sent) {
            assert!(!parts.is_empty(), "{step:?} sends what has not arrived");
            held[step.chunk][step.to].extend(parts);
        }
    }
    held
}

fn held_by(holders: impl Iterator<Item = usize>, devices: usize) -> Held {
    let only = |holder| {
        (0..devices)
            .map(|device| Vec::from_iter((device == holder).then_some(device)))
            .collect()
    };
    holders.map(only).collect()
}

fn devices_and_owners() -> impl Strategy<Value = (usize, Vec<usize>)> {
    (1..=64_usize)
        .prop_flat_map(|devices| (Just(devices), prop::collection::vec(0..devices, 1..40)))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_chunk_reaches_every_device_once((devices, owners) in devices_and_owners()) {
        for route in [Route::Ring, Route::Star] {
            let schedule = Schedule::all_gather(&owners, devices, route);
            let held = play(&schedule, held_by(owners.iter().copied(), devices), false);
            for (copies, &owner) in held.iter().zip(&owners) {
                prop_assert_eq!(copies, &vec![vec![owner]; devices]);
            }
        }
    }

    #[test]
    fn every_device_is_counted_once_in_every_sum((devices, owners) in devices_and_owners()) {
        for route in [Route::Ring, Route::Star] {
            let own = vec![(0..devices).map(|device| vec![device]).collect(); owners.len()];
            let held = play(&Schedule::reduce_scatter(&owners, devices, route), own, true);
            for (mut sums, &owner) in held.into_iter().zip(&owners) {
                sums[owner].sort_unstable();
                prop_assert!(sums[owner].iter().copied().eq(0..devices));
            }
        }
    }


    #[test]
    fn a_scatter_reaches_the_owners_alone((devices, owners) in devices_and_owners()) {
        let at_home = held_by(owners.iter().map(|_| HOME), devices);
        let held = play(&Schedule::scatter(&owners, devices), at_home, false);
        for (copies, &owner) in held.iter().zip(&owners) {
            let expected = (0..devices).map(|device| usize::from(device == HOME || device == owner));
            prop_assert!(copies.iter().map(Vec::len).eq(expected));
        }
    }

    #[test]
    fn a_ring_uses_each_link_once_per_round_and_never_stalls((devices, owners) in devices_and_owners()) {
        let schedule = Schedule::all_gather(&owners, devices, Route::Ring);
        prop_assert!(schedule.rounds.len() <= (owners.len() + devices).saturating_sub(2));
        for round in &schedule.rounds {
            prop_assert!(round.iter().all(|m| m.to == (m.from + 1) % devices));
            prop_assert!(round.windows(2).all(|pair| pair[0].from > pair[1].from));
        }
    }
}

#[test]
fn the_critical_paths_are_as_documented() {
    for devices in 2..=64 {
        for collective in [Schedule::all_gather, Schedule::reduce_scatter] {
            let rounds = |owners: &[usize], route| collective(owners, devices, route).rounds.len();
            for count in [1, 3, 10] {
                assert_eq!(rounds(&vec![HOME; count], Route::Ring), count + devices - 2);
                assert_eq!(rounds(&vec![HOME; count], Route::Star), count);
            }
            let even: Vec<_> = (0..2 * devices).map(|chunk| chunk % devices).collect();
            assert_eq!(rounds(&even, Route::Ring), 2 * (devices - 1));
            assert!(rounds(&even[..devices], Route::Star) <= 2);
        }
    }
}
