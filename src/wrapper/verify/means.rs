//! Checking that the loss of a `Learner`'s model is a mean over what its batch declares.
//!
//! The model's own `step` computes the gradients, so the wrapper cannot see what the loss is divided by. But if the
//! shards' losses combine to the whole batch's loss, so do their gradients. Comparing the losses needs only forward
//! passes, in validation mode.

use std::any::Any;
use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;

use burn::module::Module;

use crate::comm::group::{Call, ProcessGroup};
use crate::device::transport::Drivers;
use crate::engine::batch::{Gather, Measure, Scatter};
use crate::error::Error;
use crate::wrapper::{DataParallel, DataParallelConfig};

/// Under `Learner`, the replicas' combined loss is checked against the whole batch's on this many first steps, and
/// afterwards on each step whose number is a power of two.
const FIRST_STEPS: u64 = 4;

/// How many times the whole batch is run again to see whether a mismatch in the loss comes from randomness. Two random
/// runs may agree by chance, but this many do not.
const REPEATS: usize = 5;

const CURE: &str = "under `Learner` the loss must be a mean over the rows, or over what the batch declares \
    with `#[scatter(weight = …)]`: for padding the number of real tokens, and for class weights the sum of \
    the targets' weights; train any other loss with a `Trainer` or `par_backward`";

impl<M: Module> DataParallel<M> {
    /// Returns `batch` unchanged. On the steps that are due for a check, first runs `infer` on copies of the batch, and
    /// fails if the shards' losses do not combine to the whole batch's loss.
    pub(in crate::wrapper) fn check_means<T: Scatter + 'static, I: Scatter + 'static, O: Gather>(
        &self,
        batch: T,
        infer: impl Fn(&M, I) -> O + Sync,
    ) -> Result<T, Error> {
        let step = self.engine.learner_steps.fetch_add(1, Relaxed) + 1;
        let placement = self.placement()?;
        let runs_whole =
            !self.engine.coupling.is_accepted && placement.layout.training_batch_norm.is_some();
        let is_split = !self.group().is_alone() || (self.engine.planner.splits() && !runs_whole);
        if !(is_split && (step <= FIRST_STEPS || step.is_power_of_two())) {
            return Ok(batch);
        }
        self.collectively(|call| {
            let mut copies = self.duplicate(batch)?;
            let batch = copies.remove(0);
            let as_input = |copy: T| Some(*(Box::new(copy) as Box<dyn Any>).downcast::<I>().ok()?);
            let found = match self.with_neighbour(call, copies.pop().and_then(as_input))? {
                Some(copy) => self.compare_means(copy, &infer),
                None => Err(Error::config(
                    "its batch holds `Rows`, or is not of the type that its `InferenceStep` takes",
                )),
            };
            match found {
                Ok(None) => {}
                Ok(Some(difference)) => return Err(Error::loss(format!("{difference}; {CURE}"))),
                Err(why) => self.mesh().transport.meter.alert(&format!(
                    "the model's loss cannot be checked, since {why}; {CURE}"
                )),
            }
            call.vote().map(|()| batch)
        })
    }

    /// Concatenates the batch `own` with one neighbouring process's batch, if their shapes are compatible, so that the
    /// loss can be checked on rows from two processes. The batches of all processes would not fit in memory.
    fn with_neighbour<I: Scatter>(&self, call: &Call, own: Option<I>) -> Result<Option<I>, Error> {
        let batch = own.as_ref().map(|own| Measure::of(own, true)).transpose()?;
        let form = batch.and_then(|batch| batch.form);
        let forms = call.all_gather("a step of `Learner`", form)?;
        let pair = call.among(|process| {
            process / 2 == call.rank() / 2 && form.is_some() && forms[process] == form
        });
        own.map(|own| self.with_rows_of(&pair, own, |shard| Ok(shard.value)))
            .transpose()
    }

    /// Describes how the shards' combined loss differs from the whole `batch`'s loss, or returns `None` if they agree.
    fn compare_means<I: Scatter, O: Gather>(
        &self,
        batch: I,
        infer: &(impl Fn(&M, I) -> O + Sync),
    ) -> Result<Option<String>, Error> {
        let home = self.placement()?.topology.home().clone();
        let spare = RefCell::new(vec![batch]);
        let copy = || {
            let mut spare = spare.borrow_mut();
            *spare = self.duplicate(spare.remove(0))?;
            Ok::<_, Error>(spare.remove(0))
        };
        let twin = match self.engine.planner.splits() {
            true => self.valid().twin()?,
            false => {
                let config = DataParallelConfig::new().with_shard_statistics(true);
                let devices = vec![home.device.clone(); 2];
                config.init_with(self.module.valid(), devices, Drivers::default())?
            }
        };
        let output = twin.par_run(copy()?, infer)?;
        let split = self.answer(&twin.module, copy()?, |_| output)?;
        let whole = |net: M| {
            let net = net.valid();
            self.answer(&net, copy()?, |x| infer(&net, x))
        };
        let mut oracle = whole(self.module.clone())?;
        if split.loss_difference(&oracle).is_none() {
            return Ok(None);
        }
        for _ in 0..REPEATS {
            let again = whole(self.module.clone())?;
            if again.loss_difference(&oracle).is_some() {
                return Err(Error::config(
                    "it draws random numbers in validation mode too",
                ));
            }
        }
        // A small loss is a difference of larger numbers, whose rounding can move it by much of its own size. So the
        // effect of rounding on the whole batch's loss (`oracle`) is measured before a mismatch is reported.
        let product_type = self.product_type(&ProcessGroup::alone())?;
        self.measure_rounding(&mut oracle, &whole, product_type)?;
        Ok(split.loss_difference(&oracle))
    }
}
