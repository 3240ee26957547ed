//! Putting a module on several devices.

use burn::module::Module;
use burn::tensor::Device;

use super::param_store::ParamStore;
use super::placement::Placement;
use super::template::Leaves;
use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::engine::runtime::SharedGraph;
use crate::error::Error;

/// Returns one replica of `module` per device. Gradients flow from the replicas back to `module`.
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
/// Fails if there are no devices, if `module` is spread over several devices, or if it holds a trainable parameter
/// twice.
pub fn replicate<M: Module>(module: &M, devices: &[Device]) -> Result<Vec<M>, Error> {
    let devices = crate::device::collect(devices.iter().cloned())?;
    let endpoints: Vec<_> = devices.iter().map(Endpoint::new).collect();
    let transport = Transport::default();
    let placement = Placement::new(module, &endpoints, &transport)?;
    placement.layout.check_untied(module)?;
    let (store, graph) = (ParamStore::default(), SharedGraph::default());
    let templates = placement.link(module, &store, &transport, graph)?;
    Ok(placement.instances(&templates, Leaves::AsIs))
}
