//! Small steps on f64 weights, with an optimizer whose state is in f32.
//!
//! burn loads all state in its default device's float type, and cannot convert it. The step then has to be taken in
//! that type, where a change below a ten-millionth of the weight is lost. But nearly every rule's change is
//! proportional to the learning rate. So the step is taken again at larger rates, where rounding takes less of it.

use crate::error::Error;
use crate::util::tensor::Flat;

/// An f32 optimizer's step on f64 weights is repeated at larger learning rates, to recover the digits lost to rounding.
/// Each repeat multiplies the rate by this factor.
const FACTOR: f64 = 4096.0;
/// The relative error of a few f32 roundings.
const ROUNDING: f64 = 4.0 * f32::EPSILON as f64;

/// Restores the digits that `change`, an optimizer's update of `weights`, has lost to f32 rounding. `at_rate_times(k)`
/// returns the update at `k` times the learning rate.
///
/// A finer estimate is used only where it is within rounding error of the coarser one. So an optimizer whose update is
/// not proportional to the learning rate loses nothing.
pub(crate) fn refine_change(
    weights: &Flat,
    mut change: Flat,
    at_rate_times: impl Fn(f64) -> Result<Flat, Error>,
) -> Result<Flat, Error> {
    for coarser in [1.0, FACTOR] {
        let finer = at_rate_times(coarser * FACTOR)? / (coarser * FACTOR);
        let rounding = (weights.clone().abs() / coarser + change.clone().abs()) * ROUNDING;
        let agrees = (finer.clone() - change.clone()).abs().lower_equal(rounding);
        change = change.mask_where(agrees, finer);
    }
    Ok(change)
}
