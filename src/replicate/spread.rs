//! Taking tensors from the home to every other device.

use burn::module::Module;

use crate::blueprint::Blueprint;
use crate::error::Error;
use crate::params::{Role, Values, read};
use crate::report::Cargo;
use crate::transfer::{HOME, Wire, pack, unpack};

/// `values` at every stop. With `packed`, a bucket is one transfer; otherwise each tensor is.
pub(super) fn spread(
    values: Values,
    packed: bool,
    cargo: Cargo,
    blueprint: &Blueprint,
    wire: &Wire,
) -> Result<Vec<Values>, Error> {
    let stops = &blueprint.topology.stops;
    let mut spread = vec![vec![None; values.len()]; stops.len()];
    for bucket in blueprint.buckets.iter().filter(|_| stops.len() > 1) {
        let route = blueprint.topology.route(bucket.owner, |_| true);
        let mut members = bucket.members.clone();
        members.retain(|&member| values[member].is_some());
        for members in members.chunks(if packed { usize::MAX } else { 1 }) {
            let tensors = members.iter().filter_map(|&member| values[member].clone());
            let mut at = vec![pack(tensors.collect()); stops.len()];
            for &(from, to) in &route {
                at[to] = wire.send(at[from].clone(), &stops[to], cargo)?;
                let entries = &blueprint.layout.entries;
                unpack(at[to].clone(), members, entries, &mut spread[to]);
            }
        }
    }
    spread[HOME] = values;
    Ok(spread)
}

/// The running statistics at every stop. They are read on every call, since the module's clones
/// share them and can change them at any time.
pub(crate) fn statistics<M: Module>(
    module: &M,
    blueprint: &Blueprint,
    wire: &Wire,
) -> Result<Vec<Values>, Error> {
    let Blueprint {
        layout, topology, ..
    } = blueprint;
    if !layout.has(Role::Statistic) {
        return Ok(vec![Values::new(); topology.stops.len()]);
    }
    // `valid` applies the updates that wait in a statistic, which a visitor would miss.
    let is_statistic = |index: usize| layout.entries[index].role == Role::Statistic;
    let values = read(&module.valid(), false, is_statistic).into_iter();
    // A `fork` of a clone takes the shared statistics along.
    let bring_home = |value| wire.send_aside(value, topology.home());
    let values = values.map(|value| value.map(bring_home).transpose());
    let values = values.collect::<Result<_, _>>()?;
    spread(values, true, Cargo::Statistics, blueprint, wire)
}
