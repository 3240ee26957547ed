//! Packing a module's tensors, so that the number of transfers follows bytes and not layers.

use std::collections::HashMap;

use burn::tensor::{DType, Tensor};

use super::Topology;
use crate::params::{Entry, Role};
use crate::tensor::Flat;

/// Below this size a transfer's fixed cost outweighs any gain from splitting a model further.
const SMALLEST_WORTHWHILE: usize = 1 << 20;

/// Tensors of one role and type that travel together.
#[derive(Debug)]
pub(crate) struct Bucket {
    /// Indices into the module's entries.
    pub(crate) members: Vec<usize>,
    pub(crate) role: Role,
    pub(crate) dtype: DType,
    pub(crate) bytes: usize,
    /// The stop at which its route ends, and where a sharded optimizer updates it. The end of a
    /// route moves half as much as the stops before it, which pays for that optimizer's traffic.
    pub(crate) owner: usize,
}

/// Groups every entry that can be packed. A tensor over the limit gets a bucket to itself.
pub(crate) fn plan_buckets(entries: &[Entry], topology: &Topology, limit: usize) -> Vec<Bucket> {
    let mut owners = topology.stop_of.clone();
    owners.sort_unstable();
    owners.dedup();
    let total: usize = entries.iter().map(Entry::bytes).sum();
    let limit = limit.min((total / owners.len()).max(SMALLEST_WORTHWHILE));

    let mut buckets: Vec<Bucket> = Vec::new();
    let mut open = HashMap::new();
    for (index, entry) in entries.iter().enumerate().filter(|(_, e)| e.is_packable()) {
        let key = (entry.role, entry.dtype);
        let fits = |&at: &usize| buckets[at].bytes + entry.bytes() <= limit;
        let at = open.get(&key).copied().filter(fits).unwrap_or_else(|| {
            buckets.push(Bucket {
                members: Vec::new(),
                role: entry.role,
                dtype: entry.dtype,
                bytes: 0,
                owner: 0,
            });
            buckets.len() - 1
        });
        if entry.bytes() < limit {
            open.insert(key, at);
        }
        buckets[at].members.push(index);
        buckets[at].bytes += entry.bytes();
    }

    let work = |bucket: &Bucket| bucket.bytes * usize::from(bucket.role == Role::Trainable);
    let assigned = balance(&buckets.iter().map(work).collect::<Vec<_>>(), owners.len());
    for (bucket, owner) in buckets.iter_mut().zip(assigned) {
        bucket.owner = owners[owner];
    }
    buckets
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

pub(crate) fn pack(mut tensors: Vec<Flat>) -> Flat {
    match tensors.len() {
        1 => tensors.remove(0),
        _ => Tensor::cat(tensors, 0),
    }
}

/// Undoes [`pack`], and puts each member at its index in `values`.
pub(crate) fn unpack(
    packed: Flat,
    members: &[usize],
    entries: &[Entry],
    values: &mut [Option<Flat>],
) {
    if let [only] = members {
        values[*only] = Some(packed);
        return;
    }
    let mut start = 0;
    for &member in members {
        let len = entries[member].len;
        values[member] = Some(packed.clone().narrow(0, start, len));
        start += len;
    }
}
