//! What the clones of a wrapper share: workers, options and measurements.

use std::sync::Mutex;

use burn::module::Module;
use burn::tensor::Device;

use super::DataParallelConfig;
use super::balancer::Balancer;
use crate::apply::Workers;
use crate::devices::{Class, check_float_types};
use crate::error::{Error, catch};
use crate::params::Layout;
use crate::report::{Meter, Stage};
use crate::transfer::Wire;

pub(crate) struct Crew {
    pub(super) config: DataParallelConfig,
    pub(crate) workers: Workers,
    pub(crate) wire: Wire,
    pub(super) balancer: Mutex<Balancer>,
}

impl Crew {
    pub(super) fn new<M: Module>(
        config: DataParallelConfig,
        module: &M,
        devices: Vec<Device>,
    ) -> Result<Self, Error> {
        config.check(devices.len())?;
        let home = Layout::home(module)?;
        check_float_types(&[home.as_slice(), &devices].concat())?;
        // The survey also draws the lazy parameters now, in order, and not on racing workers.
        if Layout::of(module).synchronised && config.micro_batch.is_some() {
            return Err(Error::config(
                "`with_micro_batch` cannot be used with SyncBatchNorm, which needs the whole \
                 batch at once; drop the option, or use plain BatchNorm",
            ));
        }
        let shares = config.shares.clone();
        Ok(Self {
            balancer: Mutex::new(Balancer::new(shares.unwrap_or(vec![1.0; devices.len()]))),
            wire: Wire {
                timeout: config.timeout,
                bucket_bytes: config.bucket_bytes,
                meter: match config.report {
                    true => Meter::on(&devices),
                    false => Meter::default(),
                },
            },
            workers: Workers::new(devices)?,
            config,
        })
    }

    /// Runs and times one stage of a call, which queues work on `devices`. A panic becomes an error.
    pub(crate) fn stage<T>(
        &self,
        stage: Stage,
        devices: &[Device],
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let finish = |result: &Result<Result<T, Error>, String>| {
            if matches!(result, Ok(Ok(_))) {
                self.settle(devices);
            }
        };
        let result = self.wire.meter.time(stage, || catch(work), finish);
        let stage = stage.name();
        result
            .unwrap_or_else(|message| Err(Error::Panic { stage, message }))
            .map_err(|error| self.wire.diagnose(error, devices))
    }

    /// Waits for the work that this thread has queued, for the sake of a clock.
    pub(super) fn settle(&self, devices: &[Device]) {
        for device in devices {
            // A device that has failed will say so where its results are needed.
            let _ = self.wire.finish(device, Class::of(device), true);
        }
    }
}
