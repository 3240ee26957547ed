//! Checking the replicas' answer against one device's, on the user's own model.
//!
//! A closure runs on the replicas of a throwaway copy of the wrapper, and again on the whole batch on the home device,
//! which is the *oracle*. `answer` records and compares the two results, `judge` tells a real difference from rounding,
//! and `cause` words the likely cause. `means` runs a cheaper check of the loss under `Learner`.

mod answer;
mod cause;
mod judge;
#[cfg(feature = "train")]
mod means;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::{DType, Tensor};

use self::answer::{Answer, Quantity};
use self::cause::{MEAN_AS_SUM, SUM_AS_MEAN};
use self::judge::in_all;
use super::DataParallel;
use super::history::History;
use crate::comm::group::{Call, ProcessGroup};
use crate::compat::isolate;
use crate::device::report::Stage;
use crate::engine::batch::{Gather, Measure, Piece, Scatter, Shard, Split, join_processes};
use crate::engine::{Closure, Loss, Step, Weighting};
use crate::error::Error;
use crate::util::tensor::{cast, widen};

impl<M: Module> DataParallel<M> {
    /// Checks that [`par_run`](Self::par_run) gives the answer of one device, for this model, this
    /// closure and this input.
    ///
    /// Runs `f` on the replicas, and on the whole input on the model's own device. Compares the outputs and the running
    /// state, such as a norm's statistics, each tensor relative to its own size. Pass a batch that has several rows for
    /// each replica and that fits on the model's own device.
    ///
    /// The model is not changed, apart from state behind an `Arc`: `f` runs several times. Of a
    /// [`Rows`](crate::Rows), only the length is compared.
    ///
    /// ```
    /// # use burn::{nn::Relu, prelude::*};
    /// # use burn_data_parallel::DataParallel;
    /// let model = DataParallel::new(Relu::new(), vec![Device::flex(); 2])?;
    /// let x = Tensor::<2>::from_floats([[1.0], [2.0], [3.0], [4.0]], &Device::flex());
    /// model.par_verify(x.clone(), |net, x| net.forward(x))?;
    ///
    /// let error = model.par_verify(x, |_, x| x.clone() - x.mean_dim(0)).unwrap_err();
    /// assert!(error.to_string().contains("rows depend on each other"));
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Differs`] names the first tensor that differs by more than rounding would, says by how much, and gives
    /// the likely cause. The check also fails where `par_run` does, or if `f` panics on the whole input.
    #[track_caller]
    pub fn par_verify<I: Scatter + Clone, O: Gather>(
        &self,
        input: I,
        f: impl Fn(&M, I) -> O + Sync,
    ) -> Result<(), Error> {
        // This check involves no other process and uses no gradients. So it runs on a throwaway copy without the
        // process group, in which `par_run` would refuse a model that trains.
        let twin = self.twin()?.without_group();
        let output = twin.par_run(input.clone(), &f)?;
        let parallel = self.answer(&twin.module, input.clone(), |_| output)?;
        let bare = |net: M| self.answer(&net, input.clone(), |x| f(&net, x));
        self.judge(&ProcessGroup::alone(), None, parallel, bare, |_| None)
    }

    /// Checks that [`par_backward`](Self::par_backward) gives the answer of one device. Compares the loss and each
    /// gradient, and also the outputs and the running state, as [`par_verify`](Self::par_verify) does.
    ///
    /// In a group every process must call this method, and one device's answer is computed on the rows of all
    /// processes. The batch and the output must then consist of tensors whose shapes differ between processes only in
    /// the number of rows.
    ///
    /// # Errors
    ///
    /// Fails where `par_verify` or `par_backward` does.
    pub fn par_verify_backward<I: Scatter + Clone, O: Gather>(
        &self,
        batch: I,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<(), Error> {
        self.verify_path(batch.clone(), &f, None, |f| {
            let twin = self.twin()?;
            let step = twin.differentiate(batch.clone(), None, f)?;
            Ok((twin, step))
        })
    }

    /// Checks a parallel training step against one device's. `path` runs a closure on a throwaway copy of the wrapper,
    /// in `compute_dtype` if one is given, and returns that copy and the step's result.
    pub(crate) fn verify_path<I: Scatter + Clone, O: Gather>(
        &self,
        batch: I,
        f: Closure<'_, M, I, O>,
        compute_dtype: Option<DType>,
        path: impl Fn(Closure<'_, M, I, O>) -> Result<(Self, Step<O>), Error>,
    ) -> Result<(), Error> {
        let transport = &self.mesh().transport;
        let whole = self.of_all_processes(batch.clone())?;
        let in_parallel = |f: Closure<'_, M, I, O>| {
            let (twin, step) = path(f)?;
            self.collectively(|call| {
                let output = self.at_home(batch.clone(), |shard| {
                    let Shard { rows, weight, .. } = shard;
                    join_processes(step.output, rows, weight, call, &shard.endpoint, transport)
                })?;
                let answer = self.at_home(whole.clone(), |shard| {
                    let answer = Answer::new(&twin.module, shard.map(|_| output), transport)?;
                    answer.with_loss(step.loss, step.grads, &twin.module, transport)
                })?;
                call.vote().map(|()| answer)
            })
        };
        let bare = |net: M| {
            self.at_home(whole.clone(), |shard| {
                let (input, shard) = shard.open();
                let Loss { terms, output } = f(&net, input);
                let dtype = widen(terms[0].value.clone()).dtype();
                let mut loss = Tensor::<1>::zeros([1], (&shard.device, dtype));
                let mut are_sums = Vec::new();
                for term in terms {
                    are_sums.push(matches!(term.weighting, Weighting::Sum));
                    if term.count(&shard, transport)?.weight > 0.0 {
                        loss = loss + cast(term.value, dtype);
                    }
                }
                let grads = match loss.is_tracked() {
                    true => GradientsParams::from_grads(loss.backward(), &net),
                    false => GradientsParams::new(),
                };
                let mut answer = Answer::new(&net, shard.map(|()| output), transport)?;
                answer.are_sums = are_sums;
                answer.with_loss(loss, grads, &net, transport)
            })
        };

        // The user declares each term of the loss as a sum or a mean over rows. A declaration is wrong if flipping it
        // makes the replicas' loss agree with that of `oracle`, the single-device reference.
        let misdeclared = |oracle: &Answer| {
            for (at, is_sum) in oracle.are_sums.iter().enumerate() {
                let (other, cause) = match is_sum {
                    true => (Weighting::Shard, MEAN_AS_SUM),
                    false => (Weighting::Sum, SUM_AS_MEAN),
                };
                let flipped = in_parallel(&|net, input| {
                    let mut loss = f(net, input);
                    loss.terms[at].weighting = other.clone();
                    loss
                });
                let first = flipped.map(|it| it.difference(oracle).map(|first| first.quantity));
                let is_mended = first.is_ok_and(|first| first != Some(Quantity::Loss));
                if in_all(self.group(), is_mended).unwrap_or(false) {
                    return Some(cause.to_owned());
                }
            }
            None
        };
        let parallel = in_parallel(f)?;
        self.judge(self.group(), compute_dtype, parallel, bare, misdeclared)
    }

    /// Returns a throwaway copy of this model, on the same replica threads. It has its own running statistics and no
    /// observers (`Watch`), so running it leaves the original untouched.
    pub(crate) fn twin(&self) -> Result<Self, Error> {
        self.enter()?;
        let cache = self.cache.fork(false);
        Ok(self.sibling(isolate(&self.module), cache, History::new()))
    }

    /// Runs `work` on this thread, with all of `input`, unsplit, on the model's own device.
    fn at_home<I: Scatter, T>(
        &self,
        input: I,
        work: impl FnOnce(Shard<I>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.with_rows_of(&Call::default(), input, work)
    }

    /// Runs `work` on this thread, with the `input` of every process in `group` concatenated on the model's own device.
    fn with_rows_of<I: Scatter, T>(
        &self,
        group: &Call,
        input: I,
        work: impl FnOnce(Shard<I>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (mesh, placement) = (self.mesh(), self.placement()?);
        let home = placement.topology.home();
        mesh.stage(Stage::Verify, std::slice::from_ref(home), || {
            let own = Measure::of(&input, true)?.total();
            let rows = group.all_gather("the rows to verify", own)?.iter().sum();
            let whole = [Piece::at(home, rows)];
            let mut split = Split::new(&whole, true, &mesh.transport);
            split.group = group.clone();
            work(split.run(input)?.remove(0))
        })
    }

    /// Joins the batches of all processes into one batch, which every process receives.
    fn of_all_processes<I: Scatter>(&self, own: I) -> Result<I, Error> {
        if self.group().is_alone() {
            return Ok(own);
        }
        self.collectively(|call| {
            self.with_rows_of(call, own, |Shard { value, rows, .. }| {
                if !Measure::of(&value, true).is_ok_and(|batch| batch.total() == rows) {
                    return Err(Error::config(
                        "`par_verify_backward` joins the batches of all processes, and only tensors can \
                         pass between them; verify this batch without a group, on several replicas",
                    ));
                }
                call.vote().map(|()| value)
            })
        })
    }

    /// Runs `f` on all of `input` on the model's own device. Records its output, and the running statistics that `net`
    /// has afterwards, for comparison with another run.
    fn answer<I: Scatter, O: Gather>(
        &self,
        net: &M,
        input: I,
        f: impl FnOnce(I) -> O,
    ) -> Result<Answer, Error> {
        let transport = &self.mesh().transport;
        self.at_home(input, |shard| Answer::new(net, shard.map(f), transport))
    }
}
