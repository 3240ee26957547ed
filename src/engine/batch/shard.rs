//! One replica's part of a batch.

use burn::tensor::Device;

use crate::device::Endpoint;
use crate::engine::runtime::{ReplicaId, SharedGraph};

/// A part of a batch, or what a replica computed from it.
///
/// [`scatter`](crate::scatter) makes shards, [`parallel_apply`](crate::parallel_apply) maps them
/// and [`gather`](crate::gather) joins them.
#[derive(Clone, Debug)]
pub struct Shard<T> {
    /// The shard's rows of the input, or the output that was computed from them.
    pub value: T,
    /// How many rows of the batch the shard covers.
    pub rows: usize,
    /// The shard's weight in a [`Mean`](crate::Mean): its row count, unless the batch declares another weight.
    pub weight: f64,
    /// The device that the shard was sent to.
    pub device: Device,
    pub(crate) endpoint: Endpoint,
    /// The replica that computes the shard. `None` if `DataParallel` did not assign it one, as after a plain `scatter`.
    pub(crate) replica: Option<ReplicaId>,
    /// The autodiff graph that all shards of the batch share, if the batch requires gradients.
    pub(crate) graph: SharedGraph,
}

/// The plan for a shard, without its value: how many rows it has, and where they go.
pub(crate) type Piece = Shard<()>;

impl Piece {
    /// Returns the plan for a shard of `rows` rows on the device `endpoint`, assigned to no replica.
    pub(crate) fn at(endpoint: &Endpoint, rows: usize) -> Self {
        Self {
            value: (),
            rows,
            weight: rows as f64,
            device: endpoint.device.clone(),
            endpoint: endpoint.clone(),
            replica: None,
            graph: SharedGraph::default(),
        }
    }
}

impl<T> Shard<T> {
    /// Applies `f` to the value, and keeps the shard's rows, weight and device.
    pub fn map<U>(self, f: impl FnOnce(T) -> U) -> Shard<U> {
        Shard {
            value: f(self.value),
            rows: self.rows,
            weight: self.weight,
            device: self.device,
            endpoint: self.endpoint,
            replica: self.replica,
            graph: self.graph,
        }
    }

    /// Separates the shard into its value and its metadata.
    pub(crate) fn open(self) -> (T, Shard<()>) {
        let mut value = None;
        let empty = self.map(|taken| value = Some(taken));
        (value.expect("`map` has been given it"), empty)
    }
}
