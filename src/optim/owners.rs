//! Which replica updates which parameter, and getting tensors there and back.

use crate::blueprint::Blueprint;
use crate::error::Error;
use crate::params::{Role, Values};
use crate::report::Cargo;
use crate::transfer::{HOME, Wire, balance, pack, unpack};

/// The replica that owns each trainable entry: one of those on the device that owns its bucket.
pub(super) fn assign_owners(blueprint: &Blueprint) -> Vec<Option<usize>> {
    let (entries, topology) = (&blueprint.layout.entries, &blueprint.topology);
    let mut owners = vec![None; entries.len()];
    for stop in 0..topology.stops.len() {
        let buckets = blueprint.buckets.iter();
        let buckets = buckets.filter(|b| b.owner == stop && b.role == Role::Trainable);
        let members: Vec<_> = buckets.flat_map(|bucket| &bucket.members).collect();
        let sizes: Vec<_> = members.iter().map(|&&member| entries[member].len).collect();
        let replicas = topology.replicas_at(stop);
        for (&member, share) in members.into_iter().zip(balance(&sizes, replicas.len())) {
            owners[member] = Some(replicas[share]);
        }
    }
    owners
}

/// Sends gradients from the home to the owners of their buckets, or weights the other way.
pub(super) fn exchange(
    values: &mut Values,
    cargo: Cargo,
    blueprint: &Blueprint,
    wire: &Wire,
) -> Result<(), Error> {
    let away = blueprint.buckets.iter();
    for bucket in away.filter(|bucket| bucket.owner != HOME && bucket.role == Role::Trainable) {
        let take = |&member: &usize| Some((member, values[member].take()?));
        let (members, tensors): (Vec<_>, _) = bucket.members.iter().filter_map(take).unzip();
        if !members.is_empty() {
            let stop = match cargo {
                Cargo::Gradients => bucket.owner,
                _ => HOME,
            };
            let packed = wire.send(pack(tensors), &blueprint.topology.stops[stop], cargo)?;
            unpack(packed, &members, &blueprint.layout.entries, values);
        }
    }
    Ok(())
}
