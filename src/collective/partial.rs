//! Weighted sums of tensors, with as few passes over them as may be.

use std::ops::Range;

use burn::tensor::{DType, StreamId};

use crate::devices::Endpoint;
use crate::error::Error;
use crate::params::Values;
use crate::tensor::{AnyTensor, Flat, Tensors, cast, is_half, wide, widen};
use crate::transport::Transport;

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

/// Adds `term` to a sum that may be empty.
pub(super) fn accumulate(sum: &mut Option<Partial>, term: Partial) {
    *sum = Some(match sum.take() {
        Some(sum) => sum.add(term),
        None => term,
    });
}

/// One replica's weighted sum for each entry of a layout.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sums(Vec<Option<Partial>>);

impl Sums {
    /// Adds `weight * values`. With a weight of 0 they may be NaN, and only say which entries have a gradient: an
    /// optimizer decays a parameter whose gradient is zero, and leaves one without a gradient alone.
    pub(crate) fn add(&mut self, mut values: Values, mut weight: f64) {
        if weight == 0.0 {
            values
                .iter_mut()
                .flatten()
                .for_each(|value| *value = value.zeros_like());
            weight = NEGLIGIBLE;
        }
        self.0.resize_with(values.len().max(self.0.len()), || None);
        for (sum, value) in self.0.iter_mut().zip(values) {
            if let Some(value) = value {
                accumulate(sum, Partial::new(value, weight));
            }
        }
    }

    /// Divides the sums by `total`, or drops them if that is 0.
    pub(crate) fn divide(&mut self, total: f64) {
        for sum in &mut self.0 {
            sum.take_if(|_| total == 0.0);
            if let Some(sum) = sum {
                sum.scale /= total;
                sum.weight /= total;
            }
        }
    }

    pub(crate) fn has(&self, entry: usize) -> bool {
        self.0.get(entry).is_some_and(Option::is_some)
    }

    /// The weights of the terms for `entry`, added up.
    pub(super) fn weight(&self, entry: usize) -> f64 {
        self.0
            .get(entry)
            .and_then(Option::as_ref)
            .map_or(0.0, |sum| sum.weight)
    }

    /// The sums of these entries alone.
    pub(crate) fn select(&self, entries: &[usize]) -> Self {
        let mut selected = vec![None; self.0.len()];
        for &entry in entries.iter().filter(|&&entry| entry < self.0.len()) {
            selected[entry].clone_from(&self.0[entry]);
        }
        Self(selected)
    }

    /// Takes the sums from a rank to its background.
    pub(crate) fn pass(
        &mut self,
        transport: &Transport,
        ends: [&Endpoint; 2],
    ) -> Result<(), Error> {
        let mut tensors = self.tensors();
        transport.pass(tensors.iter_mut(), ends)?;
        for (sum, tensor) in self.0.iter_mut().flatten().zip(tensors) {
            sum.tensor = tensor.into_flat();
        }
        Ok(())
    }

    /// Takes the sums from the `stream` that computes them to the current one.
    pub(crate) fn take_from(
        &mut self,
        stream: StreamId,
        transport: &Transport,
        on: &Endpoint,
    ) -> Result<(), Error> {
        let tensors = self
            .0
            .iter()
            .flatten()
            .map(|sum| sum.tensor.clone())
            .collect();
        for (sum, tensor) in self
            .0
            .iter_mut()
            .flatten()
            .zip(transport.take_from(stream, tensors, on)?)
        {
            sum.tensor = tensor;
        }
        Ok(())
    }

    /// These elements of the sum for `entry`.
    pub(super) fn slice(&self, entry: usize, range: Range<usize>) -> Option<Partial> {
        let sum = self.0.get(entry)?.clone()?;
        Some(sum.map(|all| AnyTensor::from(all).slice(range).into_flat()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }
}

/// The terms of one sum, on one device. Whoever needs the total adds them, on its own thread.
#[derive(Clone, Default)]
pub(crate) struct Addends(pub(super) Vec<Partial>);

impl Addends {
    /// The total, in a type that can hold sums. It takes the place of the terms.
    pub(crate) fn total(&mut self) -> Option<Flat> {
        let sum = self.0.drain(..).reduce(Partial::add)?;
        let dtype = wide(sum.tensor.dtype());
        let total = sum.divide(1.0, dtype);
        self.0.push(Partial::new(total.clone(), 1.0));
        Some(total)
    }
}

impl From<Option<Flat>> for Addends {
    fn from(total: Option<Flat>) -> Self {
        Self(Vec::from_iter(total.map(|total| Partial::new(total, 1.0))))
    }
}

impl Tensors for Partial {
    fn tensors(&self) -> Vec<AnyTensor> {
        self.tensor.tensors()
    }
}

impl Tensors for Sums {
    fn tensors(&self) -> Vec<AnyTensor> {
        self.0.tensors()
    }
}
