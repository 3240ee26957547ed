//! The forward and backward passes of all replicas on one batch.

use std::collections::BTreeMap;

use burn::module::Module;

use super::backward::{Backward, Rules};
use super::overlap::{Pump, Tap};
use super::tally::Tally;
use super::{Job, Loss, PerReplica, Transaction};
use crate::batch::Shard;
use crate::collective::Sums;
use crate::error::Error;
use crate::store::Leaves;

/// What the replicas have made of one batch.
pub(crate) struct Learnt<O> {
    pub(crate) outputs: Vec<Shard<O>>,
    pub(crate) sums: PerReplica<Sums>,
    pub(crate) tallies: Vec<Tally>,
    /// Whether a pump's sink has had all the gradients already.
    pub(crate) is_pumped: bool,
}

impl Transaction<'_> {
    /// Runs `f` and its backward pass on every replica of `module`, and blends their running state.
    /// The gradients are added to the `earlier` sums.
    pub(crate) fn learn<M: Module, I: Send, O: Send>(
        &mut self,
        module: &M,
        (jobs, earlier): (PerReplica<Job<M, I>>, PerReplica<Sums>),
        (rules, pump): (&Rules, Option<Pump<'_>>),
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<Learnt<O>, Error> {
        let mut all_sums = BTreeMap::from_iter(earlier);
        let with_sums = |(replica, job)| (replica, (job, all_sums.remove(&replica)));
        let jobs = Vec::from_iter(jobs.into_iter().map(with_sums));
        let replicas = Vec::from_iter(jobs.iter().map(|(replica, _)| *replica));
        let backward = |taps: Vec<Tap>| {
            let mut taps = taps.into_iter();
            let jobs = jobs
                .into_iter()
                .map(|(replica, job)| (replica, (job, taps.next())));
            let results = self.apply(
                jobs.collect(),
                |call, replica, member, ((job, sums), tap)| {
                    let net = call.instance(&job.template, call.rank_of(replica), Leaves::Own);
                    let mut backward = Backward::new(&net, member, rules, call.weight);
                    backward.sums = sums.unwrap_or_default();
                    (backward.pieces_left, backward.tap) = (job.pieces.len(), tap.as_ref());
                    let closure = |net: &M, input, _: &Shard<()>| f(net, input);
                    let done = call.each_piece(
                        (replica, member),
                        &net,
                        job.pieces,
                        closure,
                        |loss, shard| backward.add(loss.terms, shard).map(|()| loss.output),
                    )?;
                    let (sums, tallies) = backward.finish()?;
                    call.confirm(replica, &sums)?;
                    Ok(((done, (replica, sums), tallies), tap))
                },
            )?;
            let (results, taps): (Vec<_>, Vec<_>) = results.into_iter().unzip();
            Ok((results, taps.into_iter().flatten().collect()))
        };
        // A replica that has earlier sums and no rows now has no backward pass to tap.
        let (results, is_pumped) = match pump.filter(|_| all_sums.is_empty()) {
            Some(pump) => pump.beside(&replicas, backward)?,
            None => (backward(Vec::new())?.0, false),
        };
        let (done, sums, tallies): (_, Vec<_>, Vec<_>) = results.into_iter().collect();
        all_sums.extend(sums);
        Ok(Learnt {
            outputs: self.blend(module, done)?,
            sums: all_sums.into_iter().collect(),
            tallies: tallies.into_iter().flatten().collect(),
            is_pumped,
        })
    }
}
