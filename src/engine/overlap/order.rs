//! The order in which a backward pass finishes the gradients, and the buckets that follow from it.

use serde::{Deserialize, Serialize};

use crate::params::{Entry, Role};

/// The order in which the backward passes of one call finished the gradients.
#[derive(Clone, Debug, Default, Hash, Serialize, Deserialize)]
pub(crate) struct GradientOrder {
    /// For each of the module's float tensors, how many times the backward pass added to its gradient, and the position
    /// of the last of those additions among the additions to all gradients.
    pub(super) additions: Vec<(u32, usize)>,
}

impl GradientOrder {
    pub(super) fn new(entries: usize) -> Self {
        let additions = vec![(0, 0); entries];
        Self { additions }
    }

    /// Returns the order in which gradients finish if the forward pass uses each of the module's `entries` tensors
    /// once, in the order of its fields.
    pub(crate) fn backwards(entries: usize) -> Self {
        let additions = (0..entries).map(|entry| (1, entries - entry)).collect();
        Self { additions }
    }

    /// Records that the backward pass's addition number `position` went to the gradient of the parameter at index
    /// `entry`. Returns how many additions that gradient has had.
    pub(super) fn add(&mut self, entry: usize, position: usize) -> u32 {
        self.additions[entry] = (self.additions[entry].0 + 1, position);
        self.additions[entry].0
    }

    /// Merges in the order in which another replica finished its gradients. If the replicas took different branches,
    /// each parameter keeps the record in which its gradient was added to more often.
    pub(super) fn merge(&mut self, other: Self) {
        for (own, other) in self.additions.iter_mut().zip(other.additions) {
            *own = other.max(*own);
        }
    }

    /// Divides the trainable parameters, by index, into up to `count` buckets, in the order in which their gradients
    /// finish. Parameters that had no gradient go in the last bucket.
    pub(crate) fn buckets(&self, entries: &[Entry], count: usize) -> Vec<Vec<usize>> {
        let trainable = (0..entries.len()).filter(|&entry| entries[entry].role == Role::Trainable);
        let (mut used, unused): (Vec<_>, Vec<_>) =
            trainable.partition(|&entry| self.additions[entry].0 > 0);
        used.sort_by_key(|&entry| self.additions[entry].1);
        let mut buckets = into_buckets(used, |&entry| entries[entry].len, count);
        match buckets.last_mut() {
            Some(last) => last.extend(unused),
            None => buckets.push(unused),
        }
        buckets
    }
}

/// Cuts `items` into up to `count` consecutive buckets of about equal size. The first bucket is half as large, so that
/// sending starts early.
fn into_buckets<T>(items: Vec<T>, size: impl Fn(&T) -> usize, count: usize) -> Vec<Vec<T>> {
    let total = items.iter().map(&size).sum::<usize>().max(1);
    let bucket_at = |place: usize| ((place * (2 * count - 1) + total) / (2 * total)).min(count - 1);
    let (mut buckets, mut end, mut least) = (Vec::from_iter((0..count).map(|_| Vec::new())), 0, 0);
    for item in items {
        let half = size(&item) / 2;
        end += size(&item);
        least = least.max(bucket_at(end - half));
        buckets[least].push(item);
        // A large item closes a bucket that is nearly full, since the small items after it may be ready far later.
        least = least.max(bucket_at(end + half.min(total / count / 4)));
    }
    buckets.retain(|bucket| !bucket.is_empty());
    buckets
}

#[cfg(test)]
mod tests {
    #[test]
    fn late_biases_do_not_hold_up_the_layer_before_them() {
        let sizes = [vec![65_536; 15], vec![256; 16], vec![65_536]].concat();
        let buckets = super::into_buckets(sizes, |size| *size, 16);
        assert_eq!(
            Vec::from_iter(buckets.iter().map(Vec::len)),
            [vec![1; 15], vec![17]].concat()
        );
    }
}
