//! Adding up the gradients of a CPU's replicas, on those replicas' threads.

use crate::comm::collective::{DeviceSums, OwnerCount, Partition, Sums};
use crate::engine::runtime::Mesh;
use crate::engine::weights::Placement;
use crate::error::Error;

/// Gradients with fewer elements than this take less time to add than the replicas' threads take to wake.
const WORTH_A_DISPATCH: usize = 1 << 17;

/// Adds up the gradients of the replicas that share a CPU, in parallel on those replicas' threads. The result has the
/// same total as `sums`, but only one addend per parameter for each CPU.
///
/// Pending scale factors are applied only if `is_final`. Deferring them makes the sum round as it does when gradients
/// are sent during the backward pass.
pub(super) fn add_on_cpu_replicas(
    mesh: &Mesh,
    placement: &Placement,
    mut sums: DeviceSums,
    is_final: bool,
) -> Result<DeviceSums, Error> {
    let lens = placement.layout.trainable_lens();
    if lens.iter().flatten().sum::<usize>() < WORTH_A_DISPATCH {
        return Ok(sums);
    }
    for device in placement.topology.all() {
        let adders = placement.topology.owners_at(device);
        if adders.len() < 2 {
            continue;
        }
        let owners = OwnerCount {
            count: adders.len(),
            share_memory: true,
            ..OwnerCount::default()
        };
        let partition = Partition::new(&lens, &[owners], |_| false);
        let mut entries = vec![Vec::new(); adders.len()];
        for slice in partition.slices() {
            entries[slice.owner].push(slice.entry);
        }
        let mut terms = Vec::from_iter(sums.extract_if(.., |(on, _)| *on == device));
        let take = |entries: &Vec<usize>| {
            Vec::from_iter(terms.iter_mut().map(|(_, sums)| sums.take(entries)))
        };
        let jobs = adders.into_iter().zip(entries.iter().map(take));
        let add_up = |terms| Sums::total(terms, is_final);
        let totals = mesh.on_owners(jobs, |_, own| Ok(own.into_iter().map(add_up).collect()))?;
        sums.extend(totals.into_iter().map(|total| (device, total)));
    }
    Ok(sums)
}
