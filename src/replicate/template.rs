//! A module on each device, and the replicas that are made from it without a transfer.

use burn::module::Module;

use super::spread::spread;
use crate::blueprint::Blueprint;
use crate::error::Error;
use crate::knot::Knot;
use crate::params::{Edit, Layout, Role, Values, edit, isolate, read};
use crate::report::Cargo;
use crate::tensor::Flat;
use crate::transfer::{HOME, Wire};

/// A copy of `module` for each stop but the home. The copies track nothing, so they can be kept
/// from call to call.
pub(crate) fn copy<M: Module>(
    module: &M,
    blueprint: &Blueprint,
    statistics: &[Values],
    wire: &Wire,
) -> Result<Vec<M>, Error> {
    let weights = plain_weights(module, blueprint, wire, true)?;
    if !blueprint.layout.is_tracked() {
        // Inference reads nothing back, and would keep a failed copy for good.
        let mut away = weights.iter().skip(1);
        away.try_for_each(|values| wire.confirm(values.iter().flatten()))?;
    }
    let links = vec![Values::new(); weights.len()];
    assemble(module, blueprint, wire, [&weights, statistics, &links])
}

/// `module` at every stop, the home included, with gradients flowing back to its parameters.
/// All of it is in one graph with `knot`.
pub(crate) fn link<M: Module>(
    module: &M,
    blueprint: &Blueprint,
    statistics: &[Values],
    wire: &Wire,
    mut knot: Knot,
) -> Result<Vec<M>, Error> {
    let entries = &blueprint.layout.entries;
    let tracked = read(module, true, |index| entries[index].is_tracked()).into_iter();
    let tracked = tracked.map(|value| Some(knot.link(value?))).collect();
    knot.tie(wire)?;
    // Unpacked: the gradient of a bucket would give zeros to the parameters that nothing used.
    let links = spread(tracked, false, Cargo::Weights, blueprint, wire)?;
    let weights = plain_weights(module, blueprint, wire, false)?;

    let home = edit(own_statistics(module, &blueprint.layout), |index| {
        links[HOME][index].clone().map_or(Edit::Keep, Edit::Link)
    });
    let mut templates = vec![home];
    let away = assemble(module, blueprint, wire, [&weights, statistics, &links])?;
    templates.extend(away);
    Ok(templates)
}

/// What the parameters of a replica track.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Leaves {
    /// What the template's do.
    AsIs,
    /// The trainable ones are new leaves, so that the replica has a graph to itself.
    Own,
    /// Nothing.
    None,
}

/// A replica of `template`, with running statistics of its own that start at `statistics`.
pub(crate) fn instance<M: Module>(
    template: &M,
    layout: &Layout,
    statistics: &Values,
    leaves: Leaves,
) -> M {
    let replica = own_statistics(template, layout);
    if statistics.is_empty() && leaves == Leaves::AsIs {
        return replica;
    }
    edit(replica, |index| {
        match (layout.entries[index].role, leaves) {
            (Role::Statistic, _) => value(statistics, index).map_or(Edit::Keep, Edit::Set),
            (Role::Constant, _) | (_, Leaves::AsIs) => Edit::Keep,
            (Role::Trainable, Leaves::Own) => Edit::Leaf,
            _ => Edit::Detach,
        }
    })
}

fn value(values: &Values, index: usize) -> Option<Flat> {
    values.get(index)?.clone()
}

fn own_statistics<M: Module>(module: &M, layout: &Layout) -> M {
    if layout.has(Role::Statistic) {
        isolate(module)
    } else {
        module.clone()
    }
}

fn plain_weights<M: Module>(
    module: &M,
    blueprint: &Blueprint,
    wire: &Wire,
    tracked_too: bool,
) -> Result<Vec<Values>, Error> {
    let is_needed = blueprint.topology.stops.len() > 1;
    let weights = read(module, false, |index| {
        let entry = &blueprint.layout.entries[index];
        let is_wanted = entry.role == Role::Constant || (tracked_too && entry.is_tracked());
        is_needed && is_wanted && entry.is_packable()
    });
    spread(weights, true, Cargo::Weights, blueprint, wire)
}

/// The module at each stop but the home, from the tensors that were sent there.
fn assemble<M: Module>(
    module: &M,
    blueprint: &Blueprint,
    wire: &Wire,
    [weights, statistics, links]: [&[Values]; 3],
) -> Result<Vec<M>, Error> {
    let topology = &blueprint.topology;
    let mut templates: Vec<M> = Vec::new();
    for (from, to) in topology.route(topology.stops.len() - 1, |_| true) {
        // From the stop before, so that constant tensors follow the route too.
        let source = from.checked_sub(1).map_or(module, |away| &templates[away]);
        let template = edit(own_statistics(source, &blueprint.layout), |index| {
            let plain = value(&weights[to], index).or_else(|| value(&statistics[to], index));
            let link = value(&links[to], index).map(Edit::Link);
            link.or(plain.map(Edit::Set)).unwrap_or(Edit::Keep)
        });
        templates.push(wire.send_rest(template, &topology.stops[to])?);
    }
    Ok(templates)
}
