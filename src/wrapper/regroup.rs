//! Taking replicas out of a wrapper and putting them back, each with its share.

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Device;

use super::{DataParallel, DataParallelConfig};
use crate::error::Error;
use crate::runtime::Endpoint;

/// The place of one replica.
#[derive(Clone, Debug)]
pub(crate) struct Seat {
    pub(crate) device: Device,
    pub(crate) endpoint: Endpoint,
    share: Option<f64>,
}

impl Seat {
    pub(crate) fn takes_rows(&self) -> bool {
        self.share != Some(0.0)
    }
}

impl<M: Module> DataParallel<M> {
    pub(crate) fn seats(&self) -> Vec<Seat> {
        let replicas = self.replica_devices().iter().zip(self.mesh().endpoints());
        let seat = |(index, (device, endpoint)): (usize, (&Device, &Endpoint))| Seat {
            device: device.clone(),
            endpoint: endpoint.clone(),
            share: self.config.shares.as_ref().map(|shares| shares[index]),
        };
        replicas.enumerate().map(seat).collect()
    }

    /// As `set_devices`. At least one of `seats` takes rows.
    pub(crate) fn regroup(&mut self, seats: &[Seat]) -> Result<(), Error> {
        let mut config = DataParallelConfig::clone(&self.config);
        config.shares = seats.iter().map(|seat| seat.share).collect();
        let replicas = seats
            .iter()
            .map(|seat| (seat.device.clone(), seat.endpoint.clone()));
        let driver = self.mesh().transport.driver.clone();
        self.engine = Arc::new(config.start_on(&self.module, replicas.unzip(), driver)?);
        self.config = Arc::new(config);
        self.replicas = self.replicas.successor(false);
        Ok(())
    }
}
