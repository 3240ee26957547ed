//! Collectives as plain data: which chunk goes from which device to which, in which round.
//!
//! Every chunk has an *owner*. An all-gather takes each chunk from its owner to all other devices, and
//! a broadcast is an all-gather in which the home owns everything. Run backwards, with each receiver
//! adding its own part, the same moves are a reduce-scatter and a reduce.
//!
//! On a ring each device passes one chunk per round to the next. Here is a broadcast of the chunks `a`, `b` and `c`
//! over four devices:
//!
//! | Round | 0 to 1 | 1 to 2 | 2 to 3 |
//! |---|---|---|---|
//! | 1 | a | | |
//! | 2 | b | a | |
//! | 3 | c | b | a |
//! | 4 | | c | b |
//! | 5 | | | c |
//!
//! With C chunks and N devices a broadcast takes C + N - 2 rounds, so with many chunks it takes about as long as
//! sending the data once, whatever N is. If every device owns K chunks, an all-gather takes K (N - 1) rounds.

use std::collections::VecDeque;

use crate::device::HOME;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Route {
    /// Each device sends to the next, so all links work at once.
    Ring,
    /// Every chunk passes through the model's own device. This route takes the fewest sequential steps, but with N
    /// devices that device's link carries each chunk N - 1 times.
    Star,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Move {
    pub(crate) chunk: usize,
    pub(crate) from: usize,
    pub(crate) to: usize,
}

/// The sends of chunks that make up a collective, grouped in rounds whose sends may all run at once. Adjacent sends of
/// the same chunk by the same device make one transfer.
#[derive(Debug, Default)]
pub(crate) struct Schedule {
    pub(crate) rounds: Vec<Vec<Move>>,
}

impl Schedule {
    /// Returns the schedule that copies each chunk from the device `owners[chunk]` to every other device.
    pub(crate) fn all_gather(owners: &[usize], devices: usize, route: Route) -> Self {
        match route {
            _ if devices == 1 => Self::default(),
            Route::Ring => Self::around_ring(owners, devices),
            Route::Star => Self::through_home(owners, devices),
        }
    }

    /// Returns the schedule that adds up each chunk over all devices, and leaves the sum on the device `owners[chunk]`.
    pub(crate) fn reduce_scatter(owners: &[usize], devices: usize, route: Route) -> Self {
        Self::all_gather(owners, devices, route).reversed()
    }

    /// Returns the schedule that sends each chunk from the model's own device to the device `owners[chunk]`.
    pub(crate) fn scatter(owners: &[usize], devices: usize) -> Self {
        Self::gather(owners, devices).reversed()
    }

    fn reversed(self) -> Self {
        let backwards = |Move { chunk, from, to }| Move {
            chunk,
            from: to,
            to: from,
        };
        let rounds = self.rounds.into_iter();
        let rounds = rounds.map(|round| round.into_iter().rev().map(backwards).collect());
        Self {
            rounds: rounds.rev().collect(),
        }
    }

    /// Returns the schedule that sends each chunk from the device `owners[chunk]` to the model's own device.
    pub(crate) fn gather(owners: &[usize], devices: usize) -> Self {
        let mut schedule = Self::default();
        for (chunk, from, turn) in turns(owners, devices).filter(|&(_, owner, _)| owner != HOME) {
            let to = HOME;
            schedule.add(turn, Move { chunk, from, to });
        }
        schedule
    }

    fn around_ring(owners: &[usize], devices: usize) -> Self {
        let mut queues = vec![VecDeque::new(); devices];
        for (chunk, &owner) in owners.iter().enumerate() {
            queues[owner].push_back(chunk);
        }
        let mut schedule = Self::default();
        loop {
            let next = |from: usize| {
                let (chunk, to) = (queues[from].pop_front()?, (from + 1) % devices);
                Some(Move { chunk, from, to })
            };
            let round: Vec<_> = (0..devices).rev().filter_map(next).collect();
            if round.is_empty() {
                return schedule;
            }
            for &Move { chunk, to, .. } in &round {
                // A received chunk is forwarded before the device's own chunks, so no device holds more than one chunk
                // in transit.
                if (to + 1) % devices != owners[chunk] {
                    queues[to].push_front(chunk);
                }
            }
            schedule.rounds.push(round);
        }
    }

    fn through_home(owners: &[usize], devices: usize) -> Self {
        let mut schedule = Self::gather(owners, devices);
        for (chunk, owner, turn) in turns(owners, devices) {
            for to in (HOME + 1..devices).filter(|&device| device != owner) {
                let (round, from) = (turn + usize::from(owner != HOME), HOME);
                schedule.add(round, Move { chunk, from, to });
            }
        }
        schedule
    }

    fn add(&mut self, round: usize, step: Move) {
        let len = self.rounds.len().max(round + 1);
        self.rounds.resize_with(len, Vec::new);
        self.rounds[round].push(step);
    }
}

/// Returns `(chunk, device, turn)` for each chunk, where the device is `owners[chunk]` and `turn` counts that device's
/// earlier chunks.
fn turns(owners: &[usize], devices: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    let mut counts = vec![0; devices];
    owners.iter().enumerate().map(move |(chunk, &owner)| {
        counts[owner] += 1;
        (chunk, owner, counts[owner] - 1)
    })
}

#[cfg(test)]
mod tests;
