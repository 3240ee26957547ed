//! Joining tracked tensors into one autodiff graph before threads extend it.
//!
//! burn looks up an operation's graph and then records the operation there, under two locks. If
//! another thread merges that graph away in between, the operation is lost, and the backward pass
//! panics with "tape has already been consumed". Merges keep the oldest graph, so there is no such
//! race once everything that the replicas can reach is in one graph.

use burn::tensor::{DType, Tensor};

use crate::device::transport::Transport;
use crate::error::Error;
use crate::util::tensor::{Flat, cast, flatten};

/// Tensors that autodiff tracks, whose graphs are to be merged into one before several threads extend it.
#[derive(Clone, Debug, Default)]
pub(crate) struct SharedGraph(Vec<Flat>);

impl SharedGraph {
    pub(crate) fn add<const D: usize>(&mut self, tracked: Tensor<D>) {
        if tracked.shape().num_elements() > 0 {
            let first = tracked.slice([0; D].map(|start| start..1));
            self.0.push(cast(flatten(first), DType::F32));
        }
    }

    /// Adds `tracked` to the tensors whose autodiff graphs will be merged, and returns the tensor that replicas are to
    /// use in its place.
    ///
    /// A leaf belongs to no graph once a backward pass has reached it, and each operation on the leaf then starts a new
    /// graph. The result of an operation always belongs to a graph, so this returns `tracked` moved to its own device.
    pub(crate) fn link<const D: usize>(&mut self, tracked: Tensor<D>) -> Tensor<D> {
        let device = tracked.device();
        let link = tracked.to_device(&device);
        self.add(link.clone());
        link
    }

    pub(crate) fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Merges the graphs of all added tensors with one operation over them all, and keeps only the result of that
    /// operation.
    pub(crate) fn merge(&mut self, transport: &Transport) -> Result<(), Error> {
        if self.0.len() > 1 {
            let device = transport.locate(&self.0[0].device());
            let ends = self.0.drain(..).map(|end| {
                // burn requires operands to agree on checkpointing. Any strategy will do, since the merge is never
                // differentiated.
                let end = end.with_gradient_checkpointing_strategy(Default::default());
                transport.send(end, &device, None)
            });
            let merged = Tensor::cat(ends.collect::<Result<_, _>>()?, 0);
            self.add(merged);
        }
        Ok(())
    }
}
