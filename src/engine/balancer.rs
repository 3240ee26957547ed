//! The replicas' shares of a batch, and learning them from measured times.

use std::time::Duration;

use crate::engine::batch::plan_shards;

/// How many batches are timed before the replicas' shares of a batch may change. The median of this many ignores
/// warm-up and stray stalls.
const WINDOW: usize = 7;

/// New batch shares for the replicas are adopted only if they would shorten a step by this fraction. Without a
/// threshold, noise would keep moving them.
const WORTHWHILE_GAIN: f64 = 0.04;

pub(crate) struct Balancer {
    shares: Vec<f64>,
    /// For each batch since the replicas' shares were last reviewed, each replica's fraction of the total rows per
    /// second.
    window: Vec<Vec<f64>>,
}

impl Balancer {
    pub(crate) fn new(shares: Vec<f64>) -> Self {
        let largest = shares.iter().copied().fold(0.0, f64::max);
        Self {
            shares: shares.iter().map(|share| share / largest).collect(),
            window: Vec::new(),
        }
    }

    pub(super) fn shares(&self) -> &[f64] {
        &self.shares
    }

    /// Records that each replica took `times` for its `rows`, and rebalances the replicas' shares of a batch after
    /// every `WINDOW` batches. `min` is the fewest rows that a shard may have.
    pub(super) fn observe(&mut self, rows: &[usize], times: &[Duration], min: usize) {
        let speed = |(&rows, time): (&usize, &Duration)| rows as f64 / time.as_secs_f64().max(1e-9);
        let speeds: Vec<_> = rows.iter().zip(times).map(speed).collect();
        let total: f64 = speeds.iter().sum();
        // Speeds can be compared only among batches in which the same replicas had rows.
        let same_replicas =
            |seen: &Vec<f64>| seen.iter().zip(rows).all(|(&s, &r)| (s > 0.0) == (r > 0));
        self.window.retain(same_replicas);
        self.window.push(speeds.iter().map(|s| s / total).collect());
        if self.window.len() == WINDOW {
            self.decide(rows, min);
            self.window.clear();
        }
    }

    fn decide(&mut self, rows: &[usize], min: usize) {
        let median = |replica: usize| {
            let mut seen: Vec<_> = self.window.iter().map(|call| call[replica]).collect();
            seen.sort_by(f64::total_cmp);
            seen[WINDOW / 2]
        };
        let speeds: Vec<_> = (0..rows.len()).map(median).collect();
        let active: Vec<_> = (0..rows.len()).filter(|&r| rows[r] > 0).collect();
        let batch: usize = rows.iter().sum();

        // A replica without rows would never be timed again, so each share stays large enough for `min` rows.
        let floor = (min as f64 + 0.25) / batch as f64;
        let at_stake: f64 = active.iter().map(|&replica| self.shares[replica]).sum();
        let mut proposal = self.shares.clone();
        for &replica in &active {
            proposal[replica] = speeds[replica].max(floor) * at_stake;
        }

        let planned = plan_shards(batch, &proposal, min);
        let duration = |sizes: &[usize]| {
            let times = active.iter().map(|&r| sizes[r] as f64 / speeds[r]);
            times.fold(0.0, f64::max)
        };
        if active.iter().all(|&replica| planned[replica] > 0)
            && duration(&planned) < duration(rows) * (1.0 - WORTHWHILE_GAIN)
        {
            self.shares = proposal;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The plan of each of `calls` calls, where `seconds(call, replica, rows)` is the time taken.
    fn simulate(
        balancer: &mut Balancer,
        calls: usize,
        seconds: impl Fn(usize, usize, f64) -> f64,
    ) -> Vec<Vec<usize>> {
        let call = |call| {
            let rows = plan_shards(64, balancer.shares(), 1);
            let time = |(r, &n)| Duration::from_secs_f64(seconds(call, r, n as f64));
            let times: Vec<_> = rows.iter().enumerate().map(time).collect();
            balancer.observe(&rows, &times, 1);
            rows
        };
        (0..calls).map(call).collect()
    }

    #[test]
    fn a_replica_three_times_slower_gets_a_quarter_despite_noise() {
        let noise = |call, replica| 1.0 + 0.004 * ((call * 7 + replica * 3) % 11) as f64;
        let plans = simulate(&mut Balancer::new(vec![1.0; 2]), 200, |call, r, rows| {
            rows * [1.0, 3.0][r] * noise(call, r)
        });
        assert_eq!(plans[0], [32, 32]);
        assert!(plans[WINDOW..].iter().all(|plan| plan == &[48, 16]));
    }

    #[test]
    fn a_fixed_cost_per_call_is_learnt_over_a_few_decisions() {
        let seconds = |r: usize, rows: f64| rows + [0.0, 24.0][r];
        let plans = simulate(&mut Balancer::new(vec![1.0; 2]), 200, |_, r, n| {
            seconds(r, n)
        });
        let last = &plans[199];
        let slowest = seconds(0, last[0] as f64).max(seconds(1, last[1] as f64));
        assert!(slowest <= 44.0 / 0.9, "{last:?}");
        assert!(plans[50..].iter().all(|plan| plan == last));
    }

    #[test]
    fn warm_up_and_stray_stalls_move_nothing() {
        let plans = simulate(&mut Balancer::new(vec![1.0; 2]), 100, |call, r, rows| {
            rows + if r == 1 && call % 5 == 0 { 1e3 } else { 0.0 }
        });
        assert!(plans.iter().all(|plan| plan == &[32, 32]));
    }

    #[test]
    fn a_replica_that_recovers_gets_its_rows_back() {
        let mut balancer = Balancer::new(vec![1.0, 1.0, 0.0]);
        let slow = simulate(&mut balancer, 50, |_, r, rows| rows * [1.0, 1e4, 1.0][r]);
        assert_eq!(slow[49], [63, 1, 0]);
        assert_eq!(simulate(&mut balancer, 50, |_, _, n| n)[49], [32, 32, 0]);
    }
}
