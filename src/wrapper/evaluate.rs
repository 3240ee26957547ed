//! Running a training closure for its loss alone.

use burn::module::Module;
use burn::tensor::DType;

use super::DataParallel;
use crate::comm::group::Call;
use crate::device::report::Stage;
use crate::engine::batch::{Gather, Scatter, Tracking};
use crate::engine::weights::WeightCache;
use crate::engine::{Loss, Setup, Tally, Transaction};
use crate::error::Error;
use crate::params::{cast_weights, overwrite};

impl<M: Module> DataParallel<M> {
    /// Returns a copy in validation mode whose weights are cast to `dtype`, the trainer's compute type, if one is
    /// given. The copy reuses the weights in that type that `cache` already holds on the devices.
    pub(crate) fn valid_in(
        &self,
        dtype: Option<DType>,
        cache: &WeightCache<M>,
    ) -> Result<Self, Error> {
        let placement = self.placement()?;
        let devices = &placement.topology.devices;
        self.mesh().stage(Stage::Replicate, devices, || {
            let mut valid = self.valid();
            if let Some(dtype) = dtype {
                let values = cast_weights(&valid.module, &placement.layout, dtype);
                valid.module = overwrite(valid.module, values);
            }
            valid.cache = WeightCache::new(cache.store.clone());
            Ok(valid)
        })
    }

    /// Runs `f` on `batch` without a backward pass, while the other processes in `peers` run their own batches. Returns
    /// the output, the loss of each micro-batch of each replica, and the number of rows.
    pub(crate) fn tally<I: Scatter, O: Gather>(
        &self,
        batch: I,
        setup: Setup,
        peers: &Call,
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<(O, Vec<Tally>, u64), Error> {
        let transport = &self.mesh().transport;
        self.exactly(batch, setup, |input, setup| {
            let (mut call, jobs) =
                Transaction::begin(&self.engine, &self.module, &self.cache, input, setup)?;
            call.meet(peers.clone());
            let all = call.apply(jobs, |replica, job| {
                let mut own = Vec::new();
                let done = replica.each_piece(&job.template, job.pieces, f, |loss, shard| {
                    own.push(Tally::read(&loss.terms, shard, transport)?);
                    Ok(loss.output)
                })?;
                Ok((done, own))
            })?;
            let (done, own): (_, Vec<_>) = all.into_iter().unzip();
            let output = call.gather(&self.module, done, Tracking::Drop)?;
            let tallies = own.into_iter().flatten().collect();
            Ok((output, tallies, call.rows() as u64))
        })
    }
}
