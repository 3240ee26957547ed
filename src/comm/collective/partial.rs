//! Weighted sums of tensors, with as few passes over them as may be.

use std::collections::BTreeMap;
use std::ops::Range;

use burn::tensor::DType;

use crate::params::Values;
use crate::util::tensor::{AnyTensor, Flat, Tensors, cast, is_half, wide, widen};

/// The weight of zeros. Sums divide by their weights, and this changes no other.
const NEGLIGIBLE: f64 = 1e-30;

/// A part of a weighted sum. It stands for `scale * tensor`, multiplied out only when it must be.
#[derive(Clone, Debug)]
pub(super) struct Partial {
    pub(super) tensor: Flat,
    pub(super) scale: f64,
    /// The weights of the terms so far, added up.
    pub(super) weight: f64,
}

impl Partial {
    pub(super) fn new(tensor: Flat, weight: f64) -> Self {
        Self {
            tensor,
            scale: weight,
            weight,
        }
    }

    /// As `new`. A `tensor` of weight 0 may be NaN, so zeros take its place.
    fn weighted(tensor: Flat, weight: f64) -> Self {
        match weight == 0.0 {
            true => Self::new(tensor.zeros_like(), NEGLIGIBLE),
            false => Self::new(tensor, weight),
        }
    }

    pub(super) fn map(self, f: impl FnOnce(Flat) -> Flat) -> Self {
        Self {
            tensor: f(self.tensor),
            ..self
        }
    }

    pub(super) fn add(self, other: Self) -> Self {
        // Scale the lighter one down, so that nothing grows on the way.
        let (heavy, light) = if other.scale > self.scale {
            (other, self)
        } else {
            (self, other)
        };
        Self {
            scale: heavy.scale,
            weight: heavy.weight + light.weight,
            tensor: widen(heavy.tensor) + times(widen(light.tensor), light.scale / heavy.scale),
        }
    }

    /// The sum divided by `divisor`, as `dtype`.
    pub(super) fn divide(self, divisor: f64, dtype: DType) -> Flat {
        let factor = self.scale / divisor;
        let tensor = if factor == 1.0 {
            self.tensor
        } else {
            widen(self.tensor) * factor
        };
        cast(tensor, dtype)
    }

    /// The same sum with a scale of 1, in a type that can hold sums.
    fn multiplied_out(self) -> Self {
        let (weight, dtype) = (self.weight, wide(self.tensor.dtype()));
        Self {
            tensor: self.divide(1.0, dtype),
            scale: 1.0,
            weight,
        }
    }

    /// The same sum in the model's own type, for a transfer. In half precision it travels as the
    /// mean of its terms, which can neither overflow nor underflow where they did not.
    pub(super) fn narrow(self, dtype: DType) -> Self {
        if !is_half(dtype) {
            return self;
        }
        let weight = self.weight;
        Self::new(self.divide(weight, dtype), weight)
    }
}

fn times(tensor: Flat, factor: f64) -> Flat {
    if factor == 1.0 {
        tensor
    } else {
        tensor * factor
    }
}

/// The sums of some replicas, in their order, each with the rank that it is on.
pub(crate) type RankedSums = Vec<(usize, Sums)>;

/// One replica's weighted sums, by entry.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sums(pub(super) BTreeMap<usize, Partial>);

impl Sums {
    /// Adds `weight * values`. With a weight of 0 they may be NaN, and only say which entries have a gradient: an
    /// optimizer decays a parameter whose gradient is zero, and leaves one without a gradient alone.
    pub(crate) fn add(&mut self, values: Values, weight: f64) {
        for (entry, value) in values.into_iter().enumerate() {
            if let Some(value) = value {
                self.add_term(entry, Partial::weighted(value, weight));
            }
        }
    }

    /// The sums that have one term, `weight * value`.
    pub(crate) fn of(entry: usize, value: Flat, weight: f64) -> Self {
        Self(BTreeMap::from([(entry, Partial::weighted(value, weight))]))
    }

    fn add_term(&mut self, entry: usize, term: Partial) {
        let sum = match self.0.remove(&entry) {
            Some(sum) => sum.add(term),
            None => term,
        };
        self.0.insert(entry, sum);
    }

    /// The total of `all`. If it `is_final`, its factors are multiplied out, so that no pass over it is left.
    pub(crate) fn total(all: Vec<Self>, is_final: bool) -> Self {
        let mut total = Self::default();
        for (entry, term) in all.into_iter().flat_map(|sums| sums.0) {
            total.add_term(entry, term);
        }
        let finish =
            |(entry, sum): (_, Partial)| (entry, if is_final { sum.multiplied_out() } else { sum });
        Self(total.0.into_iter().map(finish).collect())
    }

    /// Divides the sums by `total`, or drops them if that is 0.
    pub(crate) fn divide(&mut self, total: f64) {
        self.0.retain(|_, _| total != 0.0);
        for sum in self.0.values_mut() {
            sum.scale /= total;
            sum.weight /= total;
        }
    }

    /// The entries that have a sum.
    pub(super) fn entries(&self) -> impl Iterator<Item = usize> {
        self.0.keys().copied()
    }

    /// The sums of these entries alone.
    pub(crate) fn select(&self, entries: &[usize]) -> Self {
        let copy = |entry: &usize| Some((*entry, self.0.get(entry)?.clone()));
        Self(entries.iter().filter_map(copy).collect())
    }

    /// As `select`, and takes them out, so that their memory is freed as soon as they have been used.
    pub(crate) fn take(&mut self, entries: &[usize]) -> Self {
        Self(
            entries
                .iter()
                .filter_map(|entry| self.0.remove_entry(entry))
                .collect(),
        )
    }

    /// These elements of the sum for `entry`.
    pub(super) fn slice(&self, entry: usize, range: Range<usize>) -> Option<Partial> {
        let sum = self.0.get(&entry)?.clone();
        Some(sum.map(|all| AnyTensor::from(all).slice(range).into_flat()))
    }

    /// The size of the largest sum.
    pub(crate) fn largest_bytes(&self) -> usize {
        let bytes = |sum: &Partial| sum.tensor.dims()[0] * sum.tensor.dtype().size();
        self.0.values().map(bytes).max().unwrap_or(0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The terms of one sum, on one device. Whoever needs the total adds them, on its own thread.
#[derive(Clone, Default)]
pub(crate) struct Addends {
    pub(super) terms: Vec<Partial>,
    /// The sum of the squares of the only term's tensor, once the terms have been added up.
    squares: Option<Flat>,
}

/// The square of a norm is `scale * scale * squares`.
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

    /// Adds up the terms, and takes the squares of the total while a CPU still has that in its cache.
    pub(crate) fn add_up(&mut self) -> Option<Squares> {
        let known = self.squares.take();
        let total = std::mem::take(self).sum()?.map(widen);
        let squares = known.unwrap_or_else(|| total.tensor.clone().square().sum());
        let scale = total.scale;
        self.terms.push(total);
        self.squares = Some(squares.clone());
        Some(Squares { squares, scale })
    }

    /// As `add_up`, for a total whose squares overflow unless it is multiplied by `shrink` first.
    pub(crate) fn shrunk_squares(&self, shrink: f64) -> Option<Squares> {
        let total = self.clone().sum()?;
        Some(Squares {
            squares: (widen(total.tensor) * shrink).square().sum(),
            scale: total.scale / shrink,
        })
    }

    /// The total times `factor`, in a type that can hold sums. No other handle to it is left, so an optimizer can
    /// work in its memory and then free it.
    pub(crate) fn into_total(self, factor: f64) -> Option<Flat> {
        let total = self.sum()?;
        Some(times(widen(total.tensor), total.scale * factor))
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
