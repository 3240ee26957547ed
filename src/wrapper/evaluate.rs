//! Running a training closure for its loss alone.

use burn::module::Module;
use burn::tensor::DType;

use super::DataParallel;
use crate::batch::{Gather, Scatter, Tracking};
use crate::engine::{ClosureId, Loss, Setup, Spread, Tally, Transaction};
use crate::error::Error;
use crate::params::{Role, cast_values, overwrite};
use crate::report::Stage;
use crate::runtime::Graphs;
use crate::weights::WeightCache;

impl<M: Module> DataParallel<M> {
    /// As `valid`, with the weights in a trainer's compute type. `cache` has what the ranks hold of those.
    pub(crate) fn valid_in(
        &self,
        dtype: Option<DType>,
        cache: &WeightCache<M>,
    ) -> Result<Self, Error> {
        let placement = self.placement()?;
        let module = self
            .mesh()
            .stage(Stage::Replicate, &placement.topology.ranks, || {
                let cast = |module: M, dtype| {
                    let values = cast_values(&module, &placement.layout, dtype, |entry| {
                        entry.role != Role::Statistic
                    });
                    overwrite(module, values)
                };
                Ok(dtype.into_iter().fold(self.module.valid(), cast))
            })?;
        Ok(self.sibling(
            module,
            WeightCache::new(cache.store.clone()),
            self.history.untrained(),
        ))
    }

    /// Runs `f` on `batch` in this process, adds the loss of each piece to `tallies`, and gives the output.
    pub(crate) fn tally<I: Scatter, O: Gather>(
        &self,
        batch: I,
        (closure, compute_dtype): (ClosureId, Option<DType>),
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
        tallies: &mut Vec<Tally>,
    ) -> Result<O, Error> {
        let (setup, transport) = (
            Setup {
                closure,
                graphs: Graphs::Joined,
                compute_dtype,
            },
            &self.mesh().transport,
        );
        self.exactly(closure, (batch, Spread::Split), |input| {
            let (mut call, jobs) =
                Transaction::begin(&self.engine, (&self.module, &self.cache), input, setup)?;
            let all = call.apply(jobs, |replica, job| {
                let mut own = Vec::new();
                let done = replica.each_piece(
                    &job.template,
                    job.pieces,
                    |net, x, _| f(net, x),
                    |loss, shard| {
                        own.push(Tally::read(&loss.terms, shard, transport)?);
                        Ok(loss.output)
                    },
                )?;
                Ok((done, own))
            })?;
            let (done, own): (_, Vec<_>) = all.into_iter().unzip();
            let shards = call.blend(&self.module, done)?;
            let output = call.gather(shards, Tracking::Drop)?;
            tallies.extend(own.into_iter().flatten());
            Ok(output)
        })
    }
}
