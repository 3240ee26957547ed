//! Working ahead on CUDA cards, where each exchange and each read is a wait for all of them.
//!
//! So a bucket is stepped on before its gradients have been measured, and its new weights go with the next
//! bucket's gradients. All are measured at once, after the last.

use std::collections::HashSet;

use super::{NewWeights, ShardedUpdate};
use crate::collective::{Addends, RankedSums};
use crate::error::Error;
use crate::optim::owners::Owners;
use crate::optim::task::{Stepped, step_all};

#[derive(Default)]
pub(super) struct Ahead<'a> {
    /// Those that have been stepped on.
    pub(super) entries: HashSet<usize>,
    pub(super) unsent: Vec<Stepped<'a>>,
    pub(super) sent: NewWeights<'a>,
}

impl<'a> ShardedUpdate<'_, 'a> {
    pub(super) fn step_unmeasured(&mut self) -> Result<(), Error> {
        let (executor, ahead) = (self.owners.executor, &mut self.ahead);
        if self.clip.steps_early(executor.is_background) {
            let tasks = self.buckets.iter().flat_map(|bucket| &bucket.tasks);
            let left = Vec::from_iter(
                tasks
                    .filter(|task| !ahead.entries.contains(&task.part.of.entry))
                    .cloned(),
            );
            ahead
                .entries
                .extend(left.iter().map(|task| task.part.of.entry));
            ahead.unsent.extend(step_all(executor, left, self.lr, 1.0)?);
        }
        Ok(())
    }

    /// Brings `sums` to `owners`, and takes the new weights that wait to every card.
    pub(super) fn reduce_with_weights(
        &mut self,
        owners: &Owners<'a>,
        sums: RankedSums,
    ) -> Result<Vec<Addends>, Error> {
        let parts = std::mem::take(&mut self.ahead.unsent);
        let (others, values) = (self.owners_of(&parts), self.new_values(&parts, None));
        let (grads, masters) =
            owners.reduce_and_all_gather((sums, self.compute_dtype), &others, values)?;
        self.ahead
            .sent
            .append(self.cast_where_they_are(masters, parts));
        Ok(grads)
    }
}
