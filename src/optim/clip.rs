//! The L2 norm of all gradients together, and clipping by it.

use crate::compat::cat;
use crate::devices::Endpoint;
use crate::error::Error;
use crate::tensor::{Flat, cast};
use crate::transport::Transport;

/// What gradients are multiplied by where their squares would overflow: 2⁻⁸⁰.
const SHRINK: f64 = 1.0 / (1_u128 << 80) as f64;

/// By default it clips nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Clip {
    max_norm: Option<f64>,
    /// Whether the latest update was left as it was, as the next one then probably will be.
    was_within: bool,
}

impl Clip {
    pub(crate) fn new(max_norm: Option<f64>) -> Self {
        Self {
            max_norm,
            was_within: false,
        }
    }

    /// What gradients of this `norm` are multiplied by.
    pub(crate) fn factor(self, norm: f64) -> f64 {
        self.max_norm.map_or(1.0, |max| (max / norm).min(1.0))
    }

    /// Learns the norm of an update that has been applied.
    pub(crate) fn observe(&mut self, norm: f64) {
        self.was_within = self.factor(norm) == 1.0;
    }

    pub(super) fn is_on(self) -> bool {
        self.max_norm.is_some()
    }

    /// Whether to step before the norm is known. If the update is then clipped, that step is wasted,
    /// which is worth the risk only in the background.
    pub(super) fn steps_early(self, is_background: bool) -> bool {
        !self.is_on() || (is_background && self.was_within)
    }
}

/// The sum of the squares of each of `grads`, which are on `own`. It reads them all at once.
pub(super) fn squares(
    grads: &[Option<Flat>],
    transport: &Transport,
    own: &Endpoint,
) -> Result<Vec<f64>, Error> {
    let is_counted = |grad: &&Flat| grad.dims() != [0];
    let counted = || grads.iter().flatten().filter(is_counted);
    let Some(widest) = counted().map(Flat::dtype).max_by_key(|dtype| dtype.size()) else {
        return Ok(vec![0.0; grads.len()]);
    };
    let read = |scale: &dyn Fn(Flat) -> Flat| {
        let squares = counted().map(|grad| cast(scale(grad.clone()).square().sum(), widest));
        let squares = transport.read_from(cat(squares.collect()), own)?;
        Ok::<Vec<f64>, Error>(squares.iter().collect())
    };
    let mut squares = read(&|grad| grad)?;
    if squares.contains(&f64::INFINITY) {
        squares = read(&|grad| grad * SHRINK)?;
        squares
            .iter_mut()
            .for_each(|square| *square /= SHRINK * SHRINK);
    }
    let mut squares = squares.into_iter();
    let of = |grad: &Option<Flat>| {
        grad.as_ref()
            .filter(is_counted)
            .and_then(|_| squares.next())
    };
    Ok(grads
        .iter()
        .map(of)
        .map(Option::unwrap_or_default)
        .collect())
}
