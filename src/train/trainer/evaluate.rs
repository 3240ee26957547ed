//! Evaluation and inference with a trainer's model, and access to the moving average of its weights.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use burn::module::Module;
use itertools::concat;

use super::Trainer;
use crate::comm::group::Call;
use crate::engine::batch::{Gather, Scatter};
use crate::engine::runtime::Graphs;
use crate::engine::{ClosureId, Loss, Setup, Total, closure_id};
use crate::error::Error;
use crate::params::overwrite;
use crate::train::sharded_weights::{ShardedPass, attached};
use crate::wrapper::DataParallel;

/// The result of [`Trainer::evaluate`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Evaluation<O = ()> {
    /// The loss of all batches of all processes, as if they were one batch.
    pub loss: f64,
    /// The number of rows in all those batches.
    pub rows: u64,
    /// What the closure passed to [`Loss::with_output`], for each of this process's batches.
    pub output: Vec<O>,
}

impl<M: Module, W> Trainer<M, W> {
    /// Returns the loss of a whole data set, computed by the same closure that trains. The model runs in validation
    /// mode and in the compute type, and nothing changes. The batches run one at a time, and no graph is kept.
    ///
    /// In a group every process must call this method, with any number of batches. The processes' batches with the same
    /// index count as one batch for [`all_reduce`](crate::all_reduce).
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*};
    /// # use burn_data_parallel::{DataParallel, Loss, TrainerConfig};
    /// # let device = Device::flex().autodiff();
    /// # let model = DataParallel::new(LinearConfig::new(3, 1).init(&device), vec![Device::flex(); 2])?;
    /// # let trainer = TrainerConfig::new().init(model, AdamConfig::new().init())?;
    /// let batches = [8, 8, 3].map(|rows| Tensor::<2>::ones([rows, 3], &device));
    /// let found = trainer.evaluate(batches, |net, x| Loss::mean(net.forward(x).square().mean()))?;
    /// println!("the mean over 19 rows is {}", found.loss);
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The errors of [`par_run`](crate::DataParallel::par_run), and if the losses cannot be combined or no process has
    /// a batch.
    #[track_caller]
    pub fn evaluate<I: Scatter, O: Gather>(
        &self,
        batches: impl IntoIterator<Item = I>,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Evaluation<O>, Error> {
        let model = self.state.model();
        let copy = |batch| model.duplicate(batch);
        match self.validate("`evaluate`", batches, copy, closure_id(&f), &f)? {
            Evaluation { rows: 0, .. } => Err(Error::NoBatch),
            found => Ok(found),
        }
    }

    /// Runs `f` on each of `inputs` and returns the outputs, with the model in validation mode and in the compute type.
    /// Use this method to sample or to score during training, also with sharded weights.
    ///
    /// In a group every process must call this method, with any number of inputs, or none. Each process gets the
    /// outputs of its own inputs.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*};
    /// # use burn_data_parallel::{ProcessGroup, TrainerConfig};
    /// # let (group, device) = (ProcessGroup::from_env()?, Device::flex().autodiff());
    /// # let net = LinearConfig::new(64, 64).init(&device);
    /// let trainer = TrainerConfig::new().init_sharded(net, &group, &device, AdamConfig::new().init())?;
    /// let prompt = group.is_main().then(|| Tensor::<2>::ones([1, 64], &device));
    /// for output in trainer.infer(prompt, |net, x| net.forward(x))? {
    ///     assert_eq!(output.dims(), [1, 64]);
    /// }
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The errors of [`par_run`](crate::DataParallel::par_run).
    #[track_caller]
    pub fn infer<I: Scatter + Clone, O: Gather>(
        &self,
        inputs: impl IntoIterator<Item = I>,
        f: impl Fn(&M, I) -> O + Sync,
    ) -> Result<Vec<O>, Error> {
        let without_loss = |net: &M, input| Loss {
            terms: Vec::new(),
            output: f(net, input),
        };
        // The inputs are read before the collective call begins, since the iterator may make collective calls itself.
        let inputs = Vec::from_iter(inputs);
        let copy = |input| Ok(vec![input; 2]);
        let found = self.validate("`infer`", inputs, copy, closure_id(&f), &without_loss)?;
        Ok(found.output)
    }

    /// Runs `f` on `batches` in validation mode, together with all other processes. `name` is the public method's name.
    /// `copy` returns two copies of a batch, or only the batch itself if it cannot be copied.
    fn validate<I: Scatter, O: Gather>(
        &self,
        name: &str,
        batches: impl IntoIterator<Item = I>,
        copy: impl Fn(I) -> Result<Vec<I>, Error>,
        closure: ClosureId,
        f: &(impl Fn(&M, I) -> Loss<O> + Sync),
    ) -> Result<Evaluation<O>, Error> {
        let (state, model) = (&self.state, self.state.model());
        let mut output = Vec::new();
        let all = model.collectively(|call| {
            model.open(call, name, || Ok(self.config.facts()), ())?;
            model.check_same(call)?;
            let mut valid = model.valid_in(state.precision.dtype, state.precision.cache(model))?;
            let setup = Setup::new(closure, Graphs::Joined, state.precision.dtype);
            let (mut tallies, mut rows) = (Vec::new(), 0);
            let run = |pass: Option<&Arc<ShardedPass>>| {
                if pass.is_some() {
                    valid.replace(state.make_whole_if_needed(M::clone(&valid), pass)?);
                }
                let (mut batches, f) = (batches.into_iter(), attached(pass, f));
                loop {
                    let batch = batches.next();
                    let have_batch = call.all_gather("its next batch", batch.is_some())?;
                    if !have_batch.contains(&true) {
                        return call.all_gather("its losses", (tallies, rows));
                    }
                    let peers = call.among(|process| have_batch[process]);
                    let tally =
                        |valid: &DataParallel<M>, batch| valid.tally(batch, setup, &peers, &f);
                    let done = self.run_or_repeat(call, pass, &mut valid, batch, &copy, tally)?;
                    if let Some((own, pieces, own_rows)) = done {
                        output.push(own);
                        tallies.extend(pieces);
                        rows += own_rows;
                    }
                }
            };
            let (all, _) = state.with_pass(call, run)?;
            if state.sharded.is_some() {
                call.vote()?;
            }
            Ok(all)
        })?;
        let (tallies, rows): (Vec<_>, Vec<u64>) = all.into_iter().unzip();
        let (loss, rows) = (Total::of(&concat(tallies))?.loss, rows.iter().sum());
        Ok(Evaluation { loss, rows, output })
    }

    /// Calls `run` on the model `valid` and on `batch`, if this process has one. If that shows in any process that the
    /// user's closure needs all sharded weights at once, gathers them into `valid`, and runs a `copy` of the batch.
    fn run_or_repeat<I, T>(
        &self,
        call: &Call,
        pass: Option<&Arc<ShardedPass>>,
        valid: &mut DataParallel<M>,
        batch: Option<I>,
        copy: impl Fn(I) -> Result<Vec<I>, Error>,
        run: impl Fn(&DataParallel<M>, I) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let Some(on_demand) = pass.filter(|_| !self.state.needs_whole_weights()) else {
            return batch.map(|batch| run(valid, batch)).transpose();
        };
        let mut copies = batch.map_or(Ok(Vec::new()), copy)?;
        let first = copies.pop().map(|batch| run(valid, batch)).transpose()?;
        if call.all("its visits", !on_demand.was_visited.load(Relaxed))? {
            return Ok(first);
        }
        valid.engine.awaits_weights.store(true, Relaxed);
        valid.replace(self.state.make_whole_if_needed(M::clone(valid), pass)?);
        let repeat = |_| run(valid, copies.pop().ok_or_else(cannot_repeat)?);
        first.map(repeat).transpose()
    }
}

fn cannot_repeat() -> Error {
    Error::config(
        "the closure runs a visitor or a mapper, so it has to run again on whole weights, and this batch cannot be \
         copied for that, as `Rows` cannot; call `evaluate` again, or make the trainer `with_gather_once(true)`",
    )
}

impl<M: Module> Trainer<M> {
    /// Returns the unwrapped model, in validation mode, with the moving average that
    /// [`with_ema`](crate::TrainerConfig::with_ema) keeps as its weights. Returns `None` without that option. In a
    /// group, one process may call this method alone.
    ///
    /// # Panics
    ///
    /// If a device that holds a part of the average has failed.
    pub fn ema(&self) -> Option<M> {
        let values = self.state.average_values();
        let values = values.unwrap_or_else(|error| panic!("{error}"))?;
        Some(overwrite(M::valid(self.model()), values))
    }
}
