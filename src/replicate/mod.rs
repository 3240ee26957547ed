//! Putting a module on several devices.

mod spread;
mod template;

use burn::module::Module;
use burn::tensor::Device;

pub(crate) use spread::statistics;
pub(crate) use template::{Leaves, copy, instance, link};

use crate::blueprint::Blueprint;
use crate::error::Error;
use crate::knot::Knot;
use crate::params::Values;
use crate::transfer::Wire;

/// One replica of `module` per device. Gradients flow from the replicas back to `module`.
///
/// Each replica has running statistics of its own, so neither this call nor training a replica
/// changes the original's. Make new replicas for every backward pass.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// let layer = LinearConfig::new(3, 2).init(&Device::flex());
/// let replicas = burn_data_parallel::replicate(&layer, &vec![Device::flex(); 2])?;
/// assert_eq!(replicas[1].weight.to_data(), layer.weight.to_data());
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// # Errors
///
/// If there are no devices, `module` is spread over several, or it holds a trainable parameter
/// twice.
pub fn replicate<M: Module>(module: &M, devices: &[Device]) -> Result<Vec<M>, Error> {
    let devices = crate::devices::collect(devices.iter().cloned())?;
    let wire = Wire::default();
    let blueprint = Blueprint::new(module, &devices, &wire)?;
    blueprint.layout.check_untied(module)?;
    let statistics = statistics(module, &blueprint, &wire)?;
    let templates = link(module, &blueprint, &statistics, &wire, Knot::default())?;
    Ok(instances(&templates, &blueprint, &statistics, Leaves::AsIs))
}

/// One replica per device of the blueprint, none of which receives a gradient.
pub(crate) fn constant_replicas<M: Module>(
    module: &M,
    blueprint: &Blueprint,
    wire: &Wire,
) -> Result<Vec<M>, Error> {
    let statistics = statistics(module, blueprint, wire)?;
    let mut templates = vec![module.clone()];
    templates.extend(copy(module, blueprint, &statistics, wire)?);
    Ok(instances(&templates, blueprint, &statistics, Leaves::None))
}

fn instances<M: Module>(
    templates: &[M],
    blueprint: &Blueprint,
    statistics: &[Values],
    leaves: Leaves,
) -> Vec<M> {
    let layout = &blueprint.layout;
    let make = |&stop: &usize| instance(&templates[stop], layout, &statistics[stop], leaves);
    blueprint.topology.stop_of.iter().map(make).collect()
}
