//! Runs a closure on several replicas in parallel, as PyTorch's `parallel_apply` does.

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Device;

use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::engine::batch::Shard;
use crate::engine::runtime::{Graphs, Member, Rendezvous, ReplicaThreads, SharedGraph};
use crate::error::Error;
use crate::params::visited_tensors;
use crate::util::tensor::AnyTensor;

/// The threads on which [`parallel_apply`] runs its replicas. Dropping this ends them.
///
/// A GPU replica has one thread. CPU replicas divide the cores among them.
#[derive(Debug)]
pub struct Workers(ReplicaThreads);

impl Workers {
    /// Starts the threads of one replica per device. A device may be listed several times.
    ///
    /// # Errors
    ///
    /// Fails if there are no devices or more than 1,024, or if the system refuses to start a thread.
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Result<Self, Error> {
        let devices = crate::device::collect(devices)?;
        let endpoints = devices.iter().map(Endpoint::new).collect();
        ReplicaThreads::new(devices, endpoints, crate::device::cores()).map(Self)
    }

    /// The device of each replica.
    pub fn devices(&self) -> &[Device] {
        &self.0.devices
    }
}

/// Runs `f` on each replica and its shard, the first pair on the first device of `workers` and so on.
///
/// Replicas past the last shard sit idle. `f` may borrow from the caller.
///
/// ```
/// use burn::{nn::LinearConfig, prelude::*};
/// use burn_data_parallel::{Workers, gather, parallel_apply, replicate, scatter};
///
/// let devices = vec![Device::flex(); 2];
/// let workers = Workers::new(devices.clone())?;
/// let layer = LinearConfig::new(3, 2).init(&devices[0]);
/// let x = Tensor::<2>::ones([5, 3], &devices[0]);
///
/// let shards = scatter(x, &devices)?;
/// let replicas = replicate(&layer, &devices)?;
/// let outputs = parallel_apply(&workers, replicas, shards, |layer, x| layer.forward(x))?;
/// assert_eq!(gather(outputs, &devices[0])?.dims(), [5, 2]);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// # Errors
///
/// Fails if there are more shards than replicas or workers, if `f` panics, or if the call is made from inside a
/// replica. The call waits for every replica before it returns an error.
pub fn parallel_apply<M: Module, I: Send, O: Send>(
    workers: &Workers,
    replicas: Vec<M>,
    shards: Vec<Shard<I>>,
    f: impl Fn(&M, I) -> O + Sync,
) -> Result<Vec<Shard<O>>, Error> {
    let devices = workers.devices();
    if shards.len() > replicas.len().min(devices.len()) {
        return Err(Error::config(format!(
            "there are {} shards for {} replicas and {} workers; make all three from one list of \
             devices",
            shards.len(),
            replicas.len(),
            devices.len()
        )));
    }
    let mut graph = SharedGraph::default();
    for (replica, shard) in replicas.iter().zip(&shards) {
        // `replicate` has put all of a replica's parameters in one autodiff graph, so merging one parameter is enough.
        let mut tensors = visited_tensors(replica).into_iter().map(|it| it.tensor);
        if let Some(tracked) = tensors.find(AnyTensor::is_tracked) {
            graph.add(tracked.into_flat());
        }
        graph.extend(shard.graph.clone());
    }
    let transport = Arc::new(Transport::default());
    graph.merge(&transport)?;

    let rendezvous = Rendezvous::new(shards.len(), Graphs::Joined, false, &transport).into();
    let apply = |index: usize, (replica, shard): (M, Shard<I>)| {
        let work = |_: &Member| Ok(shard.map(|x| f(&replica, x)));
        Member::run(&rendezvous, index, &workers.0.endpoints[index], false, work)
    };
    let jobs = replicas.into_iter().zip(shards).enumerate().collect();
    workers.0.run(&transport, None, jobs, apply)
}
