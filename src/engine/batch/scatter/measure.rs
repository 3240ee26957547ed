//! `Measure`, which finds the row count of a batch and other facts that are needed before it is split.
//!
//! The methods marked `#[doc(hidden)]` are public only for the code that `#[derive(Scatter)]` generates.

use std::fmt::{Display, Write};
use std::hash::{DefaultHasher, Hash, Hasher};

use burn::tensor::{DType, Device};

use super::Scatter;
use crate::engine::batch::KeptShard;
use crate::error::Error;

/// Collects the row counts of an input's tensors and lists in [`Scatter::measure`], before the input is split.
#[derive(Debug)]
pub struct Measure {
    /// The path of the field that is being measured, such as `input.0.mask`, for error messages.
    path: String,
    /// The first row count that was found in the input, which the others must equal, and the path of its field.
    first: Option<(usize, String)>,
    /// The smallest row count among the input's `Apart` fields, whose row counts may differ from the batch's.
    fewest_apart: Option<usize>,
    /// Whether the current value will go to one device unsplit, so that its tensors need not agree in their row counts.
    is_whole: bool,
    pub(crate) dim: usize,
    /// Whether gradients may flow back to the input.
    pub(crate) differentiable: bool,
    /// Whether any tensor is on an autodiff device, which puts layers in training mode.
    pub(crate) autodiff: bool,
    /// Whether a model in the input (`Shared`, such as a teacher) has a layer such as a batch norm that would use each
    /// shard's statistics, and not the whole batch's.
    pub(crate) shard_statistics: bool,
    /// A description, for messages, of the first unsynchronised `BatchNorm` in training mode in a model that is passed
    /// in the input (`Shared`, such as a teacher).
    pub(crate) shared_norm: Option<String>,
    /// Whether something that every replica gets whole (a `Shared` input) is a module other than plain tensors.
    pub(crate) has_modules: bool,
    /// Whether the input has per-row data of arbitrary types, which cannot be cloned: a list (`Rows`), or values that
    /// were left on the replicas (`Kept`).
    pub(crate) is_opaque: bool,
    /// A hash of the shapes of the input's tensors, without the batch dimension, by which processes tell whether their
    /// batches can be concatenated. `None` if the input has per-row lists (`Rows`, `Samples`) or values that were left
    /// on the replicas (`Kept`).
    pub(crate) form: Option<u64>,
    /// A hash of the tensors' paths, types and non-batch dimensions, which must match for two inference requests to be
    /// batched together. `None` if the input has a field that is not split by the batch's rows, such as a `Shared`,
    /// `Apart` or `Kept`.
    pub(crate) signature: Option<u64>,
    /// Whether any tensor is tracked by autodiff.
    pub(crate) is_tracked: bool,
    /// The devices that the input's tensors are on.
    pub(crate) devices: Vec<Device>,
    /// For the input's first `Kept` (values that an earlier call left on the replicas), each value's replica and row
    /// count, and the path of that field. The batch must be split in the same way.
    kept: Option<(Vec<KeptShard>, String)>,
}

impl Measure {
    fn new(differentiable: bool) -> Self {
        Self {
            path: "input".to_owned(),
            first: None,
            fewest_apart: None,
            is_whole: false,
            dim: 0,
            differentiable,
            autodiff: false,
            shard_statistics: false,
            shared_norm: None,
            has_modules: false,
            is_opaque: false,
            form: Some(0),
            signature: Some(0),
            is_tracked: false,
            devices: Vec::new(),
            kept: None,
        }
    }

    pub(crate) fn of<I: Scatter>(input: &I, differentiable: bool) -> Result<Self, Error> {
        let mut batch = Self::new(differentiable);
        input.measure(&mut batch)?;
        if let Some((shards, path)) = &batch.kept {
            let kept = shards.iter().map(|(_, rows)| rows).sum();
            let (rows, other) = batch.first.get_or_insert((kept, path.clone()));
            if *rows != kept {
                let reason = format!(
                    "it was kept for {kept} rows but `{other}` has {rows}; pass the same rows in every \
                     call, and mask those that have ended"
                );
                return Err(batch.kept_error(reason));
            }
        }
        match batch.first {
            None => Err(batch.error(
                "nothing in it has rows; pass at least one tensor or `Rows` outside `Shared` and \
                 `Apart`",
            )),
            Some((0, _)) => Err(Error::EmptyBatch),
            Some(_) => Ok(batch),
        }
    }

    pub(crate) fn total(&self) -> usize {
        self.first.as_ref().map_or(0, |(rows, _)| *rows)
    }

    /// Returns the row count of the first tensor or list in `value`, whose tensors have the batch on `dim`. The others
    /// are not compared with it, since the batch that contains `value` has already been checked.
    pub(super) fn first_rows(value: &impl Scatter, dim: usize) -> Result<usize, Error> {
        let mut part = Self::new(true);
        (part.is_whole, part.dim) = (true, dim);
        value.measure(&mut part).map(|()| part.total())
    }

    /// Returns the fewest rows of the batch that a shard or micro-batch needs, so that it has at least `floor` of them
    /// and `floor` rows of each `Apart` field. Such a field has its own row count, and is split in proportion.
    pub(crate) fn rows_to_give_each_part(&self, floor: usize) -> usize {
        let needed = |fewest| (floor * self.total()).div_ceil(fewest);
        self.fewest_apart.map_or(floor, needed).max(floor)
    }

    /// Counts `samples` as one row each, and inspects their tensors. A sample will go to its device unsplit, so its
    /// tensors may have any sizes.
    #[doc(hidden)]
    pub fn samples(&mut self, samples: &[impl Scatter]) -> Result<(), Error> {
        self.form = None;
        self.count(samples.len())?;
        let first = self.first.take();
        let was_whole = std::mem::replace(&mut self.is_whole, true);
        let result = self.along(0, |batch| batch.each(samples));
        (self.first, self.is_whole) = (first, was_whole);
        result
    }

    /// Records and checks the row count of each of `items`, which error messages name by its index.
    pub(super) fn each(&mut self, items: &[impl Scatter]) -> Result<(), Error> {
        let mut items = items.iter().enumerate();
        items.try_for_each(|(index, item)| self.field(index, item))
    }

    /// Records the row count of a field that is split by itself (`Apart`), so that its count may differ from the
    /// batch's.
    #[doc(hidden)]
    pub fn apart(&mut self, value: &impl Scatter) -> Result<(), Error> {
        let outer = self.first.take();
        self.signature = None;
        value.measure(self)?;
        let own = std::mem::replace(&mut self.first, outer);
        if let Some((rows, _)) = own.filter(|_| !self.is_whole) {
            if rows == 0 {
                return Err(self.error("it has no rows; make it an `Option`, and pass `None`"));
            }
            self.fewest_apart = Some(self.fewest_apart.map_or(rows, |other| other.min(rows)));
        }
        Ok(())
    }

    /// Records the row count of `value`, one field of the input. `name` goes into error messages.
    ///
    /// # Errors
    ///
    /// If `value` cannot be split, or its row count differs from that of an earlier field.
    pub fn field<T: Scatter>(&mut self, name: impl Display, value: &T) -> Result<(), Error> {
        self.within(name, |batch| value.measure(batch))
    }

    /// Declares that the current field, which is not a tensor, holds `rows` rows of the batch.
    ///
    /// # Errors
    ///
    /// If an earlier field of the input has a different row count.
    pub fn rows(&mut self, rows: usize) -> Result<(), Error> {
        (self.is_opaque, self.form) = (true, None);
        self.count(rows)
    }

    pub(super) fn count(&mut self, rows: usize) -> Result<(), Error> {
        match &self.first {
            None => self.first = Some((rows, self.path.clone())),
            Some((first, path)) if *first != rows && !self.is_whole => {
                return Err(self.error(format!(
                    "it has {rows} rows but `{path}` has {first}; wrap it in `Shared` if every replica \
                     needs all of it, in `Along` if its batch is on another dimension, or in `Apart` \
                     to split it by itself"
                )));
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// An [`Error::Scatter`] that names the value being measured.
    pub fn error(&self, reason: impl Into<String>) -> Error {
        Error::scatter(&self.path, reason)
    }

    /// Declares that the batch must be split into `shards`, each a replica and a row count, because it refers to values
    /// that an earlier call left on those replicas (a `Kept`).
    pub(crate) fn keep_to(&mut self, shards: &[KeptShard]) -> Result<(), Error> {
        (self.is_opaque, self.form, self.signature) = (true, None, None);
        match &self.kept {
            None => self.kept = Some((shards.to_vec(), self.path.clone())),
            Some((first, path)) if first != shards => {
                return Err(self.error(format!(
                    "it was kept for other rows or replicas than `{path}`; make both in one call, or \
                     the second in a call that takes the first"
                )));
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// Returns the replica and row count that each shard must have, if the batch refers to values that an earlier call
    /// left on the replicas (a `Kept`).
    pub(crate) fn kept(&self) -> Option<&[KeptShard]> {
        self.kept.as_ref().map(|(shards, _)| shards.as_slice())
    }

    /// Returns an [`Error::Scatter`] that names the input's first `Kept`, a handle on values left on the replicas.
    pub(crate) fn kept_error(&self, reason: impl Into<String>) -> Error {
        let path = self.kept.as_ref().map_or(&self.path, |(_, path)| path);
        Error::scatter(path, reason)
    }

    /// Adds one tensor to the two hashes that tell whether inputs can be concatenated: `form` covers shapes, and
    /// `signature` also paths and types. Both leave out the batch dimension. A tensor of an unsplit sample (`Samples`)
    /// is left out of `signature`, since samples may differ in shape.
    pub(super) fn sign(&mut self, dtype: DType, dims: &[usize]) {
        let mut hasher = DefaultHasher::new();
        let others = dims.iter().enumerate().filter(|(at, _)| *at != self.dim);
        others.for_each(|dim| dim.hash(&mut hasher));
        self.form = self.form.map(|sum| sum.wrapping_add(hasher.finish()));
        (&self.path, dtype).hash(&mut hasher);
        let own = if self.is_whole { 0 } else { hasher.finish() };
        // The hashes are summed so that their order does not matter: a `HashMap` visits its tensors in any order.
        self.signature = self.signature.map(|sum| sum.wrapping_add(own));
    }

    pub(super) fn note_device(&mut self, device: Device) {
        if !self.devices.contains(&device) {
            self.devices.push(device);
        }
    }

    /// Records that the input has a tensor tracked by autodiff. Fails if the running method computes gradients only for
    /// the model's parameters, and so would lose that tensor's.
    pub(crate) fn allow_tracked(&mut self) -> Result<(), Error> {
        self.is_tracked = true;
        if self.differentiable {
            return Ok(());
        }
        Err(self.error(
            "it is tracked by autodiff, and this call gives gradients for the model's parameters \
             only; call `without_autodiff()` on it, compute it inside the closure, or use `par_run`",
        ))
    }

    /// Runs `f` with the field `name` appended to the path that error messages show.
    #[doc(hidden)]
    pub fn within<T>(&mut self, name: impl Display, f: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.path.len();
        // The write fails only if the `Display` of a user's map key does, which merely shortens the path in messages.
        let _ = write!(self.path, ".{name}");
        let result = f(self);
        self.path.truncate(outer);
        result
    }

    /// Runs `f` with `dim` as the batch dimension of the tensors that it measures.
    #[doc(hidden)]
    pub fn along<T>(&mut self, dim: usize, f: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.dim, dim);
        let result = f(self);
        self.dim = outer;
        result
    }
}
