//! Decides how many rows each replica gets. burn's `Tensor::chunk` cannot be used: it panics on 5 rows in 4 parts.

/// Divides `rows` among the replicas in proportion to `shares`, as nearly as whole rows allow. A replica that would get
/// fewer than `min` rows gets none, unless it is the only one left. At least one share must be positive.
pub(crate) fn plan_shards(rows: usize, shares: &[f64], min: usize) -> Vec<usize> {
    let mut active = by_share(shares);
    active.truncate((rows / min).max(1));
    loop {
        let sizes = apportion(rows, shares, &active);
        if active.len() == 1 || active.iter().all(|&replica| sizes[replica] >= min) {
            return sizes;
        }
        active.pop();
    }
}

/// Returns the indices of the replicas with a positive share of the batch, the largest share first.
pub(crate) fn by_share(shares: &[f64]) -> Vec<usize> {
    let mut active: Vec<_> = (0..shares.len()).filter(|&r| shares[r] > 0.0).collect();
    active.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
    active
}

/// Divides `rows` among the `active` replicas by the method of largest remainders. Ties go to the replica that is first
/// in `active`.
fn apportion(rows: usize, shares: &[f64], active: &[usize]) -> Vec<usize> {
    // Shares are divided by the largest share, so that their sum cannot overflow.
    let share = |replica: usize| shares[replica] / shares[active[0]];
    let total: f64 = active.iter().map(|&replica| share(replica)).sum();
    let quota = |replica: usize| rows as f64 * share(replica) / total;

    let mut sizes = vec![0; shares.len()];
    for &replica in active {
        sizes[replica] = quota(replica) as usize;
    }
    let mut by_remainder = active.to_vec();
    by_remainder.sort_by(|&a, &b| quota(b).fract().total_cmp(&quota(a).fract()));
    let left = rows - sizes.iter().sum::<usize>();
    for &replica in by_remainder.iter().cycle().take(left) {
        sizes[replica] += 1;
    }
    sizes
}

/// Returns the sizes of a shard's micro-batches, which are balanced and have at most `limit` rows. They exceed `limit`
/// only where that is needed to give each at least `min` rows.
pub(crate) fn plan_pieces(rows: usize, limit: usize, min: usize) -> impl Iterator<Item = usize> {
    let count = rows.div_ceil(limit).min((rows / min).max(1));
    (0..count).map(move |piece| rows / count + usize::from(piece < rows % count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_shares_are_balanced_with_the_larger_first() {
        assert_eq!(plan_shards(5, &[1.0; 4], 1), [2, 1, 1, 1]);
        assert_eq!(plan_shards(9, &[1.0; 4], 1), [3, 2, 2, 2]);
        assert_eq!(plan_shards(10, &[1.0; 4], 1), [3, 3, 2, 2]);
    }

    #[test]
    fn replicas_sit_out_rather_than_go_under_the_minimum() {
        assert_eq!(plan_shards(5, &[1.0; 4], 2), [3, 2, 0, 0]);
        assert_eq!(plan_shards(1, &[1.0; 4], 2), [1, 0, 0, 0]);
        assert_eq!(plan_shards(8, &[1.0, 7.0], 2), [0, 8]);
    }

    #[test]
    fn extreme_shares_still_place_every_row() {
        assert_eq!(plan_shards(8, &[f64::MAX, f64::MAX], 1), [4, 4]);
        assert_eq!(plan_shards(8, &[1e-320, 0.0, 1.0], 1), [0, 0, 8]);
    }

    #[test]
    fn pieces_respect_the_limit_and_then_the_minimum() {
        assert!(plan_pieces(7, 3, 1).eq([3, 2, 2]));
        assert!(plan_pieces(5, 2, 2).eq([3, 2]));
        assert!(plan_pieces(5, usize::MAX, 1).eq([5]));
        assert_eq!(plan_pieces(0, 3, 1).count(), 0);
    }
}
