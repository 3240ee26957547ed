//! Weighted sums of tensors, computed in as few passes over the tensors as possible.

use std::collections::BTreeMap;
use std::ops::Range;

use burn::tensor::DType;
use serde::{Deserialize, Serialize};

use crate::params::Values;
use crate::util::tensor::{AnyTensor, Flat, Tensors, cast, is_half, wide, widen};

/// In a weighted sum, a tensor of weight 0 is replaced by zeros of this weight. It is not 0, because sums are divided
/// by their weights, but is too small to change any weight that it is added to.
const NEGLIGIBLE: f64 = 1e-30;

/// A partial weighted sum. It stands for `scale * tensor`, and the product is computed only when it is needed.
///
/// A `Partial<()>` keeps the scale and the weight of a sum while its tensor travels.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Partial<T = Flat> {
    pub(super) tensor: T,
    pub(super) scale: f64,
    /// The total weight of the terms that have been added so far.
    pub(super) weight: f64,
}

impl<T> Partial<T> {
    /// Returns the same scale and weight with another `tensor`.
    pub(super) fn with<U>(&self, tensor: U) -> Partial<U> {
        Partial {
            tensor,
            scale: self.scale,
            weight: self.weight,
        }
    }
}

impl Partial {
    /// Returns the elements in `range` of the sum.
    pub(super) fn slice(mut self, range: Range<usize>) -> Self {
        self.tensor = AnyTensor::from(self.tensor).slice(range).into_flat();
        self
    }

    pub(super) fn new(tensor: Flat, weight: f64) -> Self {
        Self {
            tensor,
            scale: weight,
            weight,
        }
    }

    /// Returns the term `weight * tensor`. A tensor of weight 0 may contain NaN, so zeros replace it.
    fn weighted(tensor: Flat, weight: f64) -> Self {
        match weight == 0.0 {
            true => Self::new(tensor.zeros_like(), NEGLIGIBLE),
            false => Self::new(tensor, weight),
        }
    }

    pub(super) fn add(self, other: Self) -> Self {
        // The term with the smaller scale is multiplied by the ratio of the scales, which is at most 1 and so cannot
        // overflow.
        let (heavy, light) = if other.scale > self.scale {
            (other, self)
        } else {
            (self, other)
        };
        let dtype = wide(light.tensor.dtype());
        Self {
            scale: heavy.scale,
            weight: heavy.weight + light.weight,
            tensor: widen(heavy.tensor) + light.divide(heavy.scale, dtype),
        }
    }

    /// Returns the sum divided by `divisor`, as `dtype`.
    pub(super) fn divide(self, divisor: f64, dtype: DType) -> Flat {
        match self.scale / divisor {
            1.0 => cast(self.tensor, dtype),
            factor => cast(widen(self.tensor) * factor, dtype),
        }
    }

    /// Multiplies the tensor by its scale, which becomes 1. A half-precision tensor is widened, so that it cannot
    /// overflow.
    fn multiplied_out(self) -> Self {
        let (weight, dtype) = (self.weight, wide(self.tensor.dtype()));
        Self {
            tensor: self.divide(1.0, dtype),
            scale: 1.0,
            weight,
        }
    }

    /// Prepares the sum for a transfer as `dtype`. In half precision the tensor becomes the weighted mean of the terms,
    /// which can neither overflow nor underflow where the terms did not. Other types need no change.
    pub(super) fn narrow(self, dtype: DType) -> Self {
        if !is_half(dtype) {
            return self;
        }
        let weight = self.weight;
        Self::new(self.divide(weight, dtype), weight)
    }
}

/// Some replicas' weighted sums of gradients, in replica order, each with the index of the device that holds them.
pub(crate) type DeviceSums = Vec<(usize, Sums)>;

/// One replica's weighted sums, such as of gradients over micro-batches, by the parameter's index in the module.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sums(pub(super) BTreeMap<usize, Partial>);

impl Sums {
    /// Adds `weight * values`. With a weight of 0 the values may be NaN, and only mark which parameters have a
    /// gradient. That matters because an optimizer decays a parameter whose gradient is zero, but skips a parameter
    /// with no gradient.
    pub(crate) fn add(&mut self, values: Values, weight: f64) {
        for (entry, value) in values.into_iter().enumerate() {
            if let Some(value) = value {
                self.add_term(entry, Partial::weighted(value, weight));
            }
        }
    }

    /// Returns sums that hold only `weight * value`, for the parameter at index `entry`.
    pub(crate) fn of(entry: usize, value: Flat, weight: f64) -> Self {
        Self(BTreeMap::from([(entry, Partial::weighted(value, weight))]))
    }

    pub(super) fn add_term(&mut self, entry: usize, term: Partial) {
        let sum = match self.0.remove(&entry) {
            Some(sum) => sum.add(term),
            None => term,
        };
        self.0.insert(entry, sum);
    }

    /// Adds up `all`, parameter by parameter. If `is_final`, each tensor is also multiplied by its pending scale
    /// factor, so that no later multiplication is needed.
    pub(crate) fn total(all: Vec<Self>, is_final: bool) -> Self {
        let mut total = Self::default();
        for (entry, term) in all.into_iter().flat_map(|sums| sums.0) {
            total.add_term(entry, term);
        }
        let finish =
            |(entry, sum): (_, Partial)| (entry, if is_final { sum.multiplied_out() } else { sum });
        Self(total.0.into_iter().map(finish).collect())
    }

    /// Divides the sums by `total`, or drops them if `total` is 0.
    pub(crate) fn divide(&mut self, total: f64) {
        self.0.retain(|_, _| total != 0.0);
        for sum in self.0.values_mut() {
            sum.scale /= total;
            sum.weight /= total;
        }
    }

    /// The indices of the parameters that have a sum.
    pub(super) fn entries(&self) -> impl Iterator<Item = usize> {
        self.0.keys().copied()
    }

    /// Returns a copy of the sums of the parameters at the indices `entries`.
    pub(crate) fn select(&self, entries: &[usize]) -> Self {
        let copy = |entry: &usize| Some((*entry, self.0.get(entry)?.clone()));
        Self(entries.iter().filter_map(copy).collect())
    }

    /// Removes and returns the sums of the parameters at the indices `entries`, so that their memory is freed as soon
    /// as the caller has used them.
    pub(crate) fn take(&mut self, entries: &[usize]) -> Self {
        let remove = |entry| self.0.remove_entry(entry);
        Self(entries.iter().filter_map(remove).collect())
    }

    /// Returns the size in bytes of the largest of the summed tensors.
    pub(crate) fn largest_bytes(&self) -> usize {
        let bytes = |sum: &Partial| sum.tensor.dims()[0] * sum.tensor.dtype().size();
        self.0.values().map(bytes).max().unwrap_or(0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The contributions to one gradient, on one device, not yet added up. The thread that needs the total adds them.
#[derive(Clone, Default)]
pub(crate) struct Addends {
    pub(super) terms: Vec<Partial>,
    /// The cached sum of the squared elements of the total's tensor, before scaling. `add_up` sets it.
    squares: Option<Flat>,
}

/// A squared L2 norm, whose value is `scale * scale * squares`.
pub(crate) struct Squares {
    pub(crate) squares: Flat,
    pub(crate) scale: f64,
}

impl Addends {
    pub(super) fn new(terms: impl IntoIterator<Item = Partial>) -> Self {
        Self {
            terms: Vec::from_iter(terms),
            squares: None,
        }
    }

    /// Adds `other` to the total.
    pub(crate) fn absorb(&mut self, other: Self) {
        let terms = std::mem::take(&mut self.terms);
        *self = match terms.is_empty() {
            true => other,
            false => Self::new(terms.into_iter().chain(other.terms).reduce(Partial::add)),
        };
    }

    /// Divides the total by `divisor`, which is not 0.
    pub(crate) fn divide(&mut self, divisor: f64) {
        for term in &mut self.terms {
            term.scale /= divisor;
            term.weight /= divisor;
        }
    }

    /// Replaces the terms by their total, and returns its squared norm, or `None` if there are no terms. The norm is
    /// computed now because a CPU still has the total in its cache.
    pub(crate) fn add_up(&mut self) -> Option<Squares> {
        let known = self.squares.take();
        let mut total = std::mem::take(self).sum()?;
        total.tensor = widen(total.tensor);
        let squares = known.unwrap_or_else(|| total.tensor.clone().square().sum());
        let scale = total.scale;
        self.terms.push(total);
        self.squares = Some(squares.clone());
        Some(Squares { squares, scale })
    }

    /// Returns the squared norm of the total, multiplying the elements by `shrink` first so that their squares do not
    /// overflow.
    pub(crate) fn shrunk_squares(&self, shrink: f64) -> Option<Squares> {
        let total = self.clone().sum()?;
        Some(Squares {
            squares: (widen(total.tensor) * shrink).square().sum(),
            scale: total.scale / shrink,
        })
    }

    /// Returns the total times `factor`, widened if it is in half precision. No other handle to the tensor is left, so
    /// an optimizer can work in its memory and then free it.
    pub(crate) fn into_total(self, factor: f64) -> Option<Flat> {
        let mut total = self.sum()?;
        total.scale *= factor;
        Some(total.multiplied_out().tensor)
    }

    pub(super) fn sum(self) -> Option<Partial> {
        self.terms.into_iter().reduce(Partial::add)
    }
}

impl From<Flat> for Addends {
    fn from(total: Flat) -> Self {
        Self::new([Partial::new(total, 1.0)])
    }
}

impl Tensors for Sums {
    fn tensors(&self) -> Vec<AnyTensor> {
        self.0
            .values()
            .map(|sum| sum.tensor.clone().into())
            .collect()
    }
}
