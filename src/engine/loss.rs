//! The `Loss` that a training closure returns, and the `Step` that a training call returns.

use std::ops::Add;

use burn::nn::loss::CrossEntropyLoss;
use burn::optim::GradientsParams;
use burn::tensor::{Int, Tensor};

use super::denominators::Count;
use crate::device::transport::Transport;
use crate::engine::batch::Shard;
use crate::error::Error;
use crate::util::tensor::{cast, widen};

/// One shard's loss, and how it combines with the other shards'.
///
/// Saying what the loss is a mean *of* is what makes the result that of one device: a plain mean
/// of the shards' means is wrong as soon as they differ in size, padding or class weights.
///
/// ```
/// # use burn::{nn::{EmbeddingConfig, loss::CrossEntropyLossConfig}, prelude::*};
/// # use burn_data_parallel::{DataParallel, Loss};
/// # let device = Device::flex().autodiff();
/// # let model = DataParallel::new(EmbeddingConfig::new(4, 4).init(&device), vec![Device::flex(); 2])?;
/// const PAD: usize = 0;
/// let tokens = Tensor::<2, Int>::from_ints([[1, 2, 3], [2, 0, 0]], &device);
/// let step = model.par_backward(tokens, |net, tokens| {
///     let logits = net.forward(tokens.clone()).flatten(0, 1);
///     let targets = tokens.flatten::<1>(0, 1);
///     let criterion = CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![PAD]));
///     Loss::cross_entropy(&criterion.init(&targets.device()), logits, targets)
/// })?;
/// # assert_eq!(step.grads.len(), 1);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
///
/// Losses add up, and each term keeps its own denominator: `Loss::mean_over(tokens, n) +
/// Loss::mean(auxiliary)`. Every shard must return the same terms in the same order. A term that does
/// not depend on the rows, such as a regulariser, is a `Loss::mean`, so that it counts once.
#[derive(Clone, Debug)]
#[must_use = "return it from the closure of `par_backward`"]
pub struct Loss<O = ()> {
    pub(crate) terms: Vec<Term>,
    pub(crate) output: O,
}

#[derive(Clone, Debug)]
pub(crate) struct Term {
    pub(crate) value: Tensor<1>,
    pub(crate) weighting: Weighting,
}

#[derive(Clone, Debug)]
pub(crate) enum Weighting {
    /// The loss term is a mean over the shard, so it is weighted by the shard's rows, or by the weight that the batch
    /// declares.
    Shard,
    Count(usize),
    Tensor(Box<Tensor<1>>),
    Sum,
}

impl Loss {
    /// A loss that is the mean over this shard's rows, or over what the batch declares with `#[scatter(weight =
    /// path)]`.
    pub fn mean(loss: Tensor<1>) -> Self {
        Self::new(loss, Weighting::Shard)
    }

    /// A loss that is the mean over `count` items, such as the tokens that are not padding. With a count of 0 the shard
    /// is left out, even if its loss is NaN.
    pub fn mean_over(loss: Tensor<1>, count: usize) -> Self {
        Self::new(loss, Weighting::Count(count))
    }

    /// A loss that is a weighted mean whose weights add up to `weight`, a tensor of one element. Use it for class
    /// weights, or for a count that you would rather not wait for: `weight` is read after the backward pass is queued.
    /// With a weight of 0 the shard is left out.
    pub fn weighted(loss: Tensor<1>, weight: Tensor<1>) -> Self {
        Self::new(loss, Weighting::Tensor(Box::new(weight.without_autodiff())))
    }

    /// Computes the cross-entropy with `criterion`, in f32 or wider. Shards are weighted as the criterion weights rows:
    /// by the targets that are not padding, each with the weight of its class.
    pub fn cross_entropy(
        criterion: &CrossEntropyLoss,
        logits: Tensor<2>,
        targets: Tensor<1, Int>,
    ) -> Self {
        let (logits, mut criterion) = (widen(logits), criterion.clone());
        let (device, dtype) = (logits.device(), logits.dtype());
        let pads = criterion.pad_tokens.clone().unwrap_or_default();
        // The class weights are copied through the host, since a captured criterion may be on another replica's device.
        let beside_logits = |weights: Tensor<1>| match weights.device() == device {
            true => cast(weights, dtype),
            false => Tensor::from_data(weights.into_data(), (&device, dtype)),
        };
        criterion.weights = criterion.weights.map(beside_logits);
        let loss = criterion.forward(logits, targets.clone());
        let each = match criterion.weights {
            None if pads.is_empty() => return Self::mean_over(loss, targets.dims()[0]),
            None => Tensor::ones(targets.dims(), (&device, dtype)),
            Some(weights) => weights.gather(0, targets.clone()),
        };
        let unpad = |each: Tensor<1>, pad: usize| {
            each.mask_fill(targets.clone().equal_elem(pad as i64), 0.0)
        };
        Self::weighted(loss, pads.into_iter().fold(each, unpad).sum())
    }

    /// A loss that is the sum over this shard's rows. The shards' losses are added, and not averaged.
    pub fn sum(loss: Tensor<1>) -> Self {
        Self::new(loss, Weighting::Sum)
    }

    /// Attaches an `output` to gather as well, such as logits. The gathered value arrives in [`Step::output`].
    pub fn with_output<O>(self, output: O) -> Loss<O> {
        Loss {
            terms: self.terms,
            output,
        }
    }

    fn new(value: Tensor<1>, weighting: Weighting) -> Self {
        Self {
            terms: vec![Term { value, weighting }],
            output: (),
        }
    }
}

impl<O> Add<Loss> for Loss<O> {
    type Output = Self;

    fn add(mut self, other: Loss) -> Self {
        self.terms.extend(other.terms);
        self
    }
}

impl Term {
    /// Returns how many items of `shard` this loss term is a mean over. If that number is a tensor, reading it waits
    /// for the device.
    pub(crate) fn count(&self, shard: &Shard<()>, transport: &Transport) -> Result<Count, Error> {
        let weight = match &self.weighting {
            Weighting::Shard => shard.weight,
            Weighting::Count(count) => *count as f64,
            Weighting::Sum => 1.0,
            Weighting::Tensor(weight) => {
                check_single("weight", weight)?;
                transport.read_number((**weight).clone(), &shard.endpoint)?
            }
        };
        if !(weight.is_finite() && weight >= 0.0) {
            return Err(Error::loss(format!(
                "a shard's weight is {weight}; it must be finite, and 0 or more"
            )));
        }
        let is_sum = matches!(self.weighting, Weighting::Sum);
        Ok(Count { weight, is_sum })
    }

    /// Returns this loss term's number of items in the whole batch (1 for a sum), or `None` if that is known only once
    /// the other shards have computed their losses.
    pub(super) fn denominator(&self, batch_weight: f64) -> Option<f64> {
        match self.weighting {
            Weighting::Shard => Some(batch_weight),
            Weighting::Sum => Some(1.0),
            Weighting::Count(_) | Weighting::Tensor(_) => None,
        }
    }
}

pub(crate) fn check_single(name: &str, tensor: &Tensor<1>) -> Result<(), Error> {
    match tensor.dims() {
        [1] => Ok(()),
        [len] => Err(Error::loss(format!(
            "the {name} has {len} elements; reduce it to one with `mean()` or `sum()`"
        ))),
    }
}

/// The result of a training call, on the model's own device and detached from autodiff. Only the elements of a
/// [`Rows`](crate::Rows) arrive as the replicas left them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Step<O = ()> {
    /// The loss of the whole batch.
    pub loss: Tensor<1>,
    /// The gradients of the loss, for any optimizer. A parameter that no shard used has no gradient.
    pub grads: GradientsParams,
    /// What the closure passed to [`Loss::with_output`], gathered.
    pub output: O,
}

/// A borrowed training closure, which computes the loss of one shard from a replica and its input.
pub(crate) type Closure<'a, M, I, O> = &'a (dyn Fn(&M, I) -> Loss<O> + Sync);

/// Tells training closures apart: by their type, and by where they are passed in.
pub(crate) type ClosureId = (&'static str, &'static std::panic::Location<'static>);

#[track_caller]
pub(crate) fn closure_id<F>(_: &F) -> ClosureId {
    (std::any::type_name::<F>(), std::panic::Location::caller())
}
