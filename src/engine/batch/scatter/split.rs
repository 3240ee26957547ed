//! `Split`, which cuts a measured batch into shards.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Tensor};

use super::{Measure, Scatter};
use crate::comm::group::Call;
use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::engine::batch::{Piece, Shard};
use crate::engine::runtime::SharedGraph;
use crate::engine::weights::{ParamStore, SharedStores};
use crate::error::Error;
use crate::util::tensor::AnyTensor;

/// Tells [`Scatter::scatter`] how to split a batch: how many rows each shard gets, and on which device.
#[derive(Debug)]
pub struct Split<'a> {
    pub(crate) pieces: &'a [Piece],
    /// How many rows each shard gets of the field that is being split.
    rows: Arc<[usize]>,
    /// Whether the current value goes unsplit to a single shard, as one image in a list of `Samples` does.
    is_whole: bool,
    /// The caches that keep the device copies of `Shared` inputs, which every replica gets whole, from batch to batch.
    pub(crate) stores: Option<&'a SharedStores>,
    /// How many `Shared` (replicated) inputs of each type have been seen so far, which tells each its own cache.
    shared_counts: HashMap<TypeId, usize>,
    pub(crate) transport: &'a Transport,
    pub(crate) dim: usize,
    pub(crate) differentiable: bool,
    pub(crate) converts_ints: bool,
    /// Whether the value is cloned and not split: there are two shards, and each gets all of the value, unmoved.
    pub(crate) duplicates: bool,
    /// Whether each shard's rows are copied into new memory. A view would keep the whole batch alive as long as the
    /// shard.
    pub(crate) copies: bool,
    /// Whether the input's tensors are taken out of autodiff.
    pub(crate) strips: bool,
    /// Whether the batch's tensors are moved to a device with gradient checkpointing. They must be if the model's
    /// weights are on one, since burn refuses to combine tensors with and without checkpointing.
    pub(crate) checkpoints: bool,
    /// The float type that the parameters of a model in the input (`Shared`, such as a teacher) are cast to, once they
    /// are on the replicas' devices.
    pub(crate) float: Option<DType>,
    pub(crate) graph: SharedGraph,
    /// The process group's current collective call. If it spans several processes, their inputs are all-gathered into a
    /// single shard.
    pub(crate) group: Call,
}

impl<'a> Split<'a> {
    pub(crate) fn new(pieces: &'a [Piece], differentiable: bool, transport: &'a Transport) -> Self {
        Self {
            pieces,
            rows: pieces.iter().map(|piece| piece.rows).collect(),
            is_whole: false,
            stores: None,
            shared_counts: HashMap::new(),
            transport,
            dim: 0,
            differentiable,
            converts_ints: false,
            duplicates: false,
            copies: false,
            strips: false,
            checkpoints: false,
            float: None,
            graph: SharedGraph::default(),
            group: Call::default(),
        }
    }

    /// The row count and the device of each shard, in the order of the rows.
    pub fn shards(&self) -> impl ExactSizeIterator<Item = (usize, &'a Device)> + use<'a> {
        let rows = self.rows.clone();
        (self.pieces.iter().enumerate()).map(move |(at, piece)| (rows[at], &piece.device))
    }

    /// Returns the device that each shard is sent to.
    pub(crate) fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.pieces.iter().map(|piece| &piece.endpoint)
    }

    /// Splits `value`, one field of the input, into exactly one value per shard.
    ///
    /// # Errors
    ///
    /// If splitting `value` fails, or does not yield exactly one value per shard.
    pub fn field<T: Scatter>(&mut self, value: T) -> Result<Vec<T>, Error> {
        let outer = self.rows.clone();
        if self.is_whole {
            self.rows = Arc::from([Measure::first_rows(&value, self.dim)?]);
        }
        let parts = value.scatter(self);
        self.rows = outer;
        let (parts, shards) = (parts?, self.pieces.len());
        if parts.len() != shards {
            let reason = format!(
                "its `Scatter` made {} values for {shards} shards; make one per item of `Split::shards`",
                parts.len()
            );
            return Err(Error::scatter(std::any::type_name::<T>(), reason));
        }
        Ok(parts)
    }

    /// Returns `tensor` with the autodiff settings that the replicas need: autodiff off, gradient checkpointing on, or
    /// unchanged.
    pub(super) fn adapted<const D: usize, K: Basic>(&self, tensor: Tensor<D, K>) -> Tensor<D, K> {
        let device = tensor.device();
        match AnyTensor::from(tensor) {
            any if self.strips => any.without_autodiff(),
            any if self.checkpoints && device.is_autodiff() => {
                any.with_context(&device.gradient_checkpointing())
            }
            any => any,
        }
        .into_typed()
    }

    /// All-gathers `own` over the group, and concatenates the processes' rows in rank order. Returns `own` unchanged in
    /// a single process, or if `own` belongs to one sample that is not split by rows.
    pub(super) fn of_all<const D: usize, K: Basic>(
        &self,
        own: Tensor<D, K>,
    ) -> Result<Tensor<D, K>, Error> {
        if self.group.is_alone() || self.is_whole {
            return Ok(own);
        }
        let mut dims = own.dims().map(|len| len.to_string());
        dims[self.dim] = "rows".to_owned();
        let topic = format!("an input of shape [{}]", dims.join(", "));
        let all = self.group.all_gather_tensors(&topic, own, self.transport)?;
        Ok(Tensor::cat(all, self.dim))
    }

    /// Returns the cache of device copies for the next `Shared` input of type `T`, which every replica gets whole.
    /// Inputs of one type are told apart by their order in the batch.
    pub(super) fn store_for<T: 'static>(&mut self) -> Arc<ParamStore> {
        let kind = TypeId::of::<T>();
        let count = self.shared_counts.entry(kind).or_default();
        let ordinal = std::mem::replace(count, *count + 1);
        let kept = self.stores.map(|stores| stores.get(kind, ordinal));
        kept.unwrap_or_default()
    }

    pub(crate) fn along<T: Scatter>(&mut self, dim: usize, value: T) -> Result<Vec<T>, Error> {
        let outer = std::mem::replace(&mut self.dim, dim);
        let parts = self.field(value);
        self.dim = outer;
        parts
    }

    /// Splits `list`, which has one element per row, into one list per shard.
    pub(super) fn deal<T>(&self, list: Vec<T>) -> Vec<Vec<T>> {
        if self.is_whole {
            return vec![list];
        }
        let mut elements = list.into_iter();
        let take = |&rows: &usize| elements.by_ref().take(rows).collect();
        self.rows.iter().map(take).collect()
    }

    /// Moves `value`, unsplit, to the device of the shard with the index `shard`.
    pub(super) fn sample<T: Scatter>(&mut self, shard: usize, value: T) -> Result<T, Error> {
        let outer = (self.pieces, self.is_whole);
        (self.pieces, self.is_whole) = (&outer.0[shard..=shard], true);
        let moved = self.along(0, value);
        (self.pieces, self.is_whole) = outer;
        Ok(moved?.remove(0))
    }

    /// Splits `value`, which has its own row count, in the same proportions as the batch.
    pub(super) fn apart<T: Scatter>(&mut self, value: T) -> Result<Vec<T>, Error> {
        let own = Measure::first_rows(&value, self.dim)?;
        let batch: usize = self.pieces.iter().map(|piece| piece.rows).sum();
        let mut end = 0;
        let share = |piece: &Piece| {
            end += piece.rows;
            end * own / batch - (end - piece.rows) * own / batch
        };
        let outer = std::mem::replace(&mut self.rows, self.pieces.iter().map(share).collect());
        let parts = self.field(value);
        self.rows = outer;
        parts
    }

    /// Splits a whole input into shards, and checks that each shard's weight in means is finite and not negative.
    pub(crate) fn run<I: Scatter>(mut self, input: I) -> Result<Vec<Shard<I>>, Error> {
        let values = self.field(input)?;
        self.graph.merge(self.transport)?;
        let shard = |(value, piece): (I, &Piece)| {
            let weight = value.weight().unwrap_or(piece.rows as f64);
            if !(weight.is_finite() && weight >= 0.0) {
                let reason =
                    format!("a shard's weight is {weight}; it must be finite, and 0 or more");
                return Err(Error::scatter("input", reason));
            }
            Ok(Shard {
                weight,
                graph: self.graph.clone(),
                ..piece.clone().map(|()| value)
            })
        };
        values.into_iter().zip(self.pieces).map(shard).collect()
    }
}
