//! Training with one graph per replica, so that the backward passes run in parallel.

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::{DType, Tensor};

use super::DataParallel;
use crate::batch::{Gather, Scatter, Shard, Tracking};
use crate::engine::{Done, Loss, Step, Weighting};
use crate::error::Error;
use crate::params::take_gradients;
use crate::runtime::{Graphs, Member, Stage, Transport};
use crate::store::Leaves;

/// What one shard gave.
pub(crate) struct ShardResult<T, O> {
    pub(crate) grads: GradientsParams,
    /// What the gradients count for, before they are divided by the total.
    pub(crate) weight: f64,
    /// Whatever else goes into the total weight.
    pub(crate) tally: T,
    pub(crate) output: O,
}

impl<M: Module> DataParallel<M> {
    /// Splits `batch`, runs `f` and its backward pass on each replica, and combines the losses and
    /// gradients into those that one device would give. This is the fast way to train.
    ///
    /// [`Loss`] says how the shards combine. A [`Shared`](crate::Shared) model is a constant, and
    /// the output is detached. Several threads may call this on one model at once.
    ///
    /// ```
    /// # use burn::{nn::{LinearConfig, loss::CrossEntropyLossConfig}, optim::AdamConfig, prelude::*};
    /// # use burn_data_parallel::{DataParallel, Loss};
    /// # let device = Device::flex().autodiff();
    /// # let mut model = DataParallel::new(LinearConfig::new(3, 2).init(&device), vec![Device::flex(); 2])?;
    /// # let mut optim = AdamConfig::new().init();
    /// # let (x, y) = (Tensor::<2>::ones([5, 3], &device), Tensor::<1, Int>::zeros([5], &device));
    /// let step = model.par_backward((x, y), |net, (x, y)| {
    ///     let logits = net.forward(x);
    ///     let loss = CrossEntropyLossConfig::new().init(&y.device()).forward(logits.clone(), y);
    ///     Loss::mean(loss).with_output(logits)
    /// })?;
    /// assert_eq!(step.output.dims(), [5, 2]);
    /// model = optim.step(1e-3, model, step.grads);
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`par_run`](Self::par_run); and if the module has no trainable parameter, an input
    /// is tracked, or the losses are not single numbers of one kind that depend on the replicas.
    pub fn par_backward<I: Scatter, O: Gather>(
        &self,
        batch: I,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<Step<O>, Error> {
        let transport = &self.mesh().transport;
        let mut total = Total::default();
        let (grads, output) = self.train_replicas(
            batch,
            |net, input, shard, member| differentiate(net, f(net, input), shard, member, transport),
            |terms| {
                total = Total::of(&terms)?;
                Ok(total.weight)
            },
        )?;
        let home = self.placement()?.topology.home().device.clone();
        let loss = Tensor::from_data([total.loss], (&home, total.dtype.unwrap_or(DType::F32)));
        Ok(Step {
            loss,
            grads,
            output,
        })
    }

    /// The machinery of a training call. `learn` gets a replica, its input, and what describes that shard.
    /// `total_weight` gives what the weighted gradients are divided by.
    pub(crate) fn train_replicas<I: Scatter, T: Send, O: Gather>(
        &self,
        batch: I,
        learn: impl Fn(&M, I, &Shard<()>, &Member) -> Result<ShardResult<T, O>, Error> + Sync,
        total_weight: impl FnOnce(Vec<T>) -> Result<f64, Error>,
    ) -> Result<(GradientsParams, O), Error> {
        self.attempt(|| {
            let (mut call, jobs) = self.begin(batch, Graphs::Separate)?;
            let results = call.apply(jobs, |call, replica, member, job| {
                let mut tallies = Vec::new();
                let done = call.each_piece(replica, job, Leaves::Own, |net, x, shard, sums| {
                    let result = learn(net, x, shard, member)?;
                    if result.weight > 0.0 {
                        sums.add(take_gradients(net, result.grads), result.weight);
                    }
                    tallies.push(result.tally);
                    Ok(result.output)
                })?;
                Ok((tallies, done))
            })?;
            let (tallies, done): (Vec<_>, Vec<_>) = results.into_iter().unzip();
            let (tallies, (shards, sums)) =
                (tallies.into_iter().flatten().collect(), Done::unzip(done));
            let total_weight = (self.mesh()).stage(Stage::Reduce, &[], || total_weight(tallies))?;
            let output = call.gather(shards, Tracking::Drop)?;
            let totals = call.reduce(sums, total_weight)?;
            Ok((self.commit(call, totals), output))
        })
    }
}

/// One shard's loss, as numbers.
struct Term {
    loss: f64,
    weight: f64,
    is_sum: bool,
    has_gradients: bool,
    dtype: DType,
}

pub(super) fn check_single(name: &str, tensor: &Tensor<1>) -> Result<(), Error> {
    match tensor.dims() {
        [1] => Ok(()),
        [len] => Err(Error::loss(format!(
            "the {name} has {len} elements; reduce it to one with `mean()` or `sum()`"
        ))),
    }
}

pub(super) fn unconnected() -> Error {
    Error::loss(
        "it depends on no trainable parameter; compute it with the module that the closure \
         receives, and do not detach it",
    )
}

fn differentiate<M: Module, O>(
    replica: &M,
    loss: Loss<O>,
    shard: &Shard<()>,
    member: &Member,
    transport: &Transport,
) -> Result<ShardResult<Term, O>, Error> {
    let Loss {
        value,
        weighting,
        output,
    } = loss;
    check_single("loss", &value)?;
    let weight = || match &weighting {
        Weighting::Shard => Ok(shard.weight),
        Weighting::Count(count) => Ok(*count as f64),
        Weighting::Sum => Ok(1.0),
        Weighting::Tensor(weight) => {
            check_single("weight", weight)?;
            match transport.read_number((**weight).clone(), &shard.endpoint)? {
                weight if weight.is_finite() && weight >= 0.0 => Ok(weight),
                weight => Err(Error::loss(format!(
                    "a shard's weight is {weight}; it must be finite, and 0 or more"
                ))),
            }
        }
    };
    let backward = |root: Tensor<1>| match root.is_tracked() {
        true => GradientsParams::from_grads(root.backward(), replica),
        false => GradientsParams::new(),
    };

    let (grads, weight, counts_for) = match member.last_result() {
        // Reading the weight waits for the device, so the backward pass is queued first.
        None => {
            let grads = backward(value.clone());
            weight().map(|weight| (grads, weight, weight))?
        }
        // Through the shared statistics, the rows of a shard that is left out still have a part in
        // the other shards' losses. It joins the backward pass with no loss of its own.
        Some(shared) => match weight()? {
            0.0 => (backward(shared.sum() * 0.0), 0.0, 1.0),
            weight => {
                member.set_loss_weight(weight);
                (backward(value.clone()), weight, weight)
            }
        },
    };
    let tally = Term {
        dtype: value.dtype(),
        loss: transport.read_number(value.without_autodiff(), &shard.endpoint)?,
        weight,
        is_sum: matches!(weighting, Weighting::Sum),
        has_gradients: !grads.is_empty(),
    };
    Ok(ShardResult {
        grads,
        weight: counts_for,
        tally,
        output,
    })
}

/// The loss of the whole batch.
#[derive(Default)]
struct Total {
    loss: f64,
    weight: f64,
    dtype: Option<DType>,
}

impl Total {
    fn of(terms: &[Term]) -> Result<Self, Error> {
        let is_sum = terms.iter().any(|term| term.is_sum);
        if is_sum && !terms.iter().all(|term| term.is_sum) {
            return Err(Error::loss(
                "one shard returned `Loss::sum` and another a mean; return the same kind from all",
            ));
        }
        let counted: Vec<_> = terms.iter().filter(|term| term.weight > 0.0).collect();
        if !counted.is_empty() && !counted.iter().any(|term| term.has_gradients) {
            return Err(unconnected());
        }
        let weight = match is_sum {
            true => 1.0,
            false => counted.iter().map(|term| term.weight).sum(),
        };
        let add = |loss, term: &&Term| loss + term.loss * (term.weight / weight);
        Ok(Self {
            loss: counted.iter().fold(0.0, add),
            weight,
            dtype: terms.first().map(|term| term.dtype),
        })
    }
}
