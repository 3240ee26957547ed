//! Taking replicas out of a wrapper and putting them back, each with its share.

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Device;

use super::DataParallel;
use super::config::DataParallelConfig;
use crate::device::Endpoint;
use crate::error::Error;

/// One replica's device and its relative share of each batch's rows, from which the replica can be started again.
#[derive(Clone, Debug)]
pub(crate) struct ReplicaSpec {
    pub(crate) device: Device,
    pub(crate) endpoint: Endpoint,
    share: Option<f64>,
}

impl ReplicaSpec {
    pub(crate) fn takes_rows(&self) -> bool {
        self.share != Some(0.0)
    }
}

impl<M: Module> DataParallel<M> {
    pub(crate) fn specs(&self) -> Vec<ReplicaSpec> {
        let replicas = self.replica_devices().iter().zip(self.mesh().endpoints());
        let spec = |(index, (device, endpoint)): (usize, (&Device, &Endpoint))| ReplicaSpec {
            device: device.clone(),
            endpoint: endpoint.clone(),
            share: self.config.shares.as_ref().map(|shares| shares[index]),
        };
        replicas.enumerate().map(spec).collect()
    }

    /// Restarts the replicas on the devices in `specs`, keeping the existing device drivers and connections to remote
    /// workers. At least one replica must have a share of the batch above 0.
    pub(crate) fn regroup(&mut self, specs: &[ReplicaSpec]) -> Result<(), Error> {
        let mut config = DataParallelConfig::clone(&self.config);
        config.shares = specs.iter().map(|spec| spec.share).collect();
        let devices = specs.iter().map(|spec| spec.device.clone()).collect();
        let endpoints = specs.iter().map(|spec| spec.endpoint.clone()).collect();
        let drivers = self.mesh().transport.drivers.clone();
        self.engine = Arc::new(config.start(&self.module, devices, endpoints, drivers)?);
        self.config = Arc::new(config);
        self.cache = self.cache.fork(false);
        Ok(())
    }
}
