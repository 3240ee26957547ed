//! The L2 norm of all gradients together.

use crate::comm::collective::{Addends, Squares};
use crate::compat::cat;
use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::error::Error;
use crate::util::tensor::cast;

/// The factor 2⁻⁸⁰, by which gradients are scaled down to compute their norm if their squares would overflow.
const SHRINK: f64 = 1.0 / (1_u128 << 80) as f64;

/// Returns the sum of the squares of each of `grads`, which are on the device `own`. All sums are read from the device
/// in one transfer.
pub(super) fn squares(
    mut grads: Vec<&mut Addends>,
    transport: &Transport,
    own: &Endpoint,
) -> Result<Vec<f64>, Error> {
    let all = grads.iter_mut().filter_map(|grad| grad.add_up());
    let squares = read(all.collect(), transport, own)?;
    if !squares.contains(&f64::INFINITY) {
        return Ok(squares);
    }
    let shrunk = grads.iter().filter_map(|grad| grad.shrunk_squares(SHRINK));
    read(shrunk.collect(), transport, own)
}

fn read(all: Vec<Squares>, transport: &Transport, own: &Endpoint) -> Result<Vec<f64>, Error> {
    let types = all.iter().map(|it| it.squares.dtype());
    let Some(widest) = types.max_by_key(|dtype| dtype.size()) else {
        return Ok(Vec::new());
    };
    let squares = all.iter().map(|it| cast(it.squares.clone(), widest));
    let squares = transport.read_from(cat(squares.collect()), own)?;
    let scaled = |(squares, it): (f64, &Squares)| squares * it.scale * it.scale;
    Ok(squares.iter().zip(&all).map(scaled).collect())
}
