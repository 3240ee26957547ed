//! Freeing graphs that will never have a backward pass.
//!
//! burn keeps each tracked operation, with the activations that it has saved, even once no tensor refers to it. It
//! looks for such graphs only at the end of a backward pass. So a pass over one number frees them all.

use burn::tensor::Device;

use super::device_kind::host;
use crate::util::tensor::Flat;

/// Frees unreachable autodiff graphs by running a tiny backward pass: on the CPU, or on `device` in a build without a
/// CPU back end.
pub(crate) fn free_dead_graphs(device: &Device) {
    let device = host().unwrap_or_else(|| device.clone().without_autodiff());
    Flat::zeros([1], &device.autodiff())
        .require_grad()
        .backward();
}
