//! Finding the size of a batch.

use std::fmt::Display;

use super::Scatter;
use crate::batch::FieldPath;
use crate::error::Error;

/// Collects the row counts of an input's parts, in [`Scatter::measure`].
#[derive(Debug)]
pub struct Measure {
    path: FieldPath,
    /// The first count, and where it was found.
    first: Option<(usize, FieldPath)>,
    pub(crate) dim: usize,
    /// Whether gradients may flow back to the input.
    pub(crate) differentiable: bool,
    /// Whether any tensor is on an autodiff device, which puts layers in training mode.
    pub(crate) autodiff: bool,
    /// Whether a shared model would normalise each shard by its own statistics.
    pub(crate) shard_statistics: bool,
}

impl Measure {
    pub(crate) fn of<I: Scatter>(input: &I, differentiable: bool) -> Result<Self, Error> {
        let mut batch = Self {
            path: FieldPath::new("input"),
            first: None,
            dim: 0,
            differentiable,
            autodiff: false,
            shard_statistics: false,
        };
        input.measure(&mut batch)?;
        match batch.first {
            None => Err(batch.error(
                "nothing in it has rows; pass at least one tensor or `Rows` outside `Shared`",
            )),
            Some((0, _)) => Err(Error::EmptyBatch),
            Some(_) => Ok(batch),
        }
    }

    pub(crate) fn total(&self) -> usize {
        self.first.as_ref().map_or(0, |(rows, _)| *rows)
    }

    /// Measures a part of the value. `name` goes into error messages.
    ///
    /// # Errors
    ///
    /// Those of the part.
    pub fn field<T: Scatter>(&mut self, name: impl Display, value: &T) -> Result<(), Error> {
        self.within(name, |batch| value.measure(batch))
    }

    /// Declares that the value has `rows` rows.
    ///
    /// # Errors
    ///
    /// If an earlier part has another number.
    pub fn rows(&mut self, rows: usize) -> Result<(), Error> {
        match &self.first {
            None => self.first = Some((rows, self.path.clone())),
            Some((first, path)) if *first != rows => {
                return Err(self.error(format!(
                    "it has {rows} rows but `{}` has {first}; wrap it in `Shared` if every replica \
                     needs all of it, or in `Along` if its batch is on another dimension",
                    path.text()
                )));
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// An [`Error::Scatter`] that names the value being measured.
    pub fn error(&self, reason: impl Into<String>) -> Error {
        Error::Scatter {
            path: self.path.text(),
            reason: reason.into(),
        }
    }

    /// Refuses a tracked tensor where its gradient would be lost.
    pub(crate) fn allow_tracked(&self) -> Result<(), Error> {
        if self.differentiable {
            return Ok(());
        }
        Err(self.error(
            "it is tracked by autodiff, and this call gives gradients for the model's parameters \
             only; call `without_autodiff()` on it, compute it inside the closure, or use `par_run`",
        ))
    }

    pub(crate) fn within<T>(&mut self, name: impl Display, f: impl FnOnce(&mut Self) -> T) -> T {
        let mark = self.path.enter(name);
        let result = f(self);
        self.path.leave(mark);
        result
    }

    pub(crate) fn along<T>(&mut self, dim: usize, f: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.dim, dim);
        let result = f(self);
        self.dim = outer;
        result
    }
}
