//! `Measure`, which finds the row count of a batch and other facts that are needed before it is split.
//!
//! The methods marked `#[doc(hidden)]` are public only for the code that `#[derive(Scatter)]` generates.

use std::fmt::{Display, Write};
use std::hash::{DefaultHasher, Hash, Hasher};

use burn::tensor::{DType, Device};

use super::Scatter;
use crate::engine::batch::KeptShard;
use crate::error::Error;

/// Collects the row counts of an input's parts, in [`Scatter::measure`].
#[derive(Debug)]
pub struct Measure {
    /// The place of the value inside the input, for error messages.
    path: String,
    /// The first row count that was found, and the path of the part that has it.
    first: Option<(usize, String)>,
    /// The smallest row count among the input's `Apart` parts.
    fewest_apart: Option<usize>,
    /// Whether the value will be moved whole, so that its parts need not agree.
    is_whole: bool,
    pub(crate) dim: usize,
    /// Whether gradients may flow back to the input.
    pub(crate) differentiable: bool,
    /// Whether any tensor is on an autodiff device, which puts layers in training mode.
    pub(crate) autodiff: bool,
    /// Whether a `Shared` model would normalise each shard by that shard's statistics, and not by the whole batch's.
    pub(crate) shard_statistics: bool,
    /// A description, for messages, of the first plain `BatchNorm` in a `Shared` model whose training flag is on.
    pub(crate) shared_norm: Option<String>,
    /// Whether the input has a `Shared` module other than plain tensors.
    pub(crate) has_modules: bool,
    /// Whether the input has rows outside tensors, as in `Rows` or `Kept`. Those rows cannot be cloned.
    pub(crate) is_opaque: bool,
    /// A hash of the shapes of the input's tensors, without the batch dimension. `None` if the input has rows that are
    /// not split as tensors, as in `Rows`, `Samples` or `Kept`.
    pub(crate) form: Option<u64>,
    /// A hash of the tensors' paths, types and non-batch dimensions, which must match for two inputs to be
    /// concatenated. `None` if the input has a part that does not follow the batch's rows, such as a `Shared`, `Apart`
    /// or `Kept`.
    pub(crate) signature: Option<u64>,
    /// Whether any tensor is tracked by autodiff.
    pub(crate) is_tracked: bool,
    /// The devices that the input's tensors are on.
    pub(crate) devices: Vec<Device>,
    /// The shards of the first `Kept` in the input, and the path of that `Kept`.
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

    /// Returns the row count of the first part of `value` that has rows. The other parts are not compared with it,
    /// since `value` has already been measured as part of a batch.
    pub(super) fn first_rows(value: &impl Scatter, dim: usize) -> Result<usize, Error> {
        let mut part = Self::new(true);
        (part.is_whole, part.dim) = (true, dim);
        value.measure(&mut part).map(|()| part.total())
    }

    /// Returns how many rows of the batch a piece needs so that it also gets at least `floor` rows of each `Apart`
    /// part.
    pub(crate) fn rows_to_give_each_part(&self, floor: usize) -> usize {
        let needed = |fewest| (floor * self.total()).div_ceil(fewest);
        self.fewest_apart.map_or(floor, needed).max(floor)
    }

    /// Measures the elements of a `Samples`, one per row, each of which will be moved whole.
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

    /// Measures each of `items` as a part that is named by its index.
    pub(super) fn each(&mut self, items: &[impl Scatter]) -> Result<(), Error> {
        let mut items = items.iter().enumerate();
        items.try_for_each(|(index, item)| self.field(index, item))
    }

    /// Measures an `Apart` part, whose row count may differ from the batch's.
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

    /// Measures a part of the value. `name` goes into error messages.
    ///
    /// # Errors
    ///
    /// If `value` cannot be split, or its row count differs from that of an earlier part.
    pub fn field<T: Scatter>(&mut self, name: impl Display, value: &T) -> Result<(), Error> {
        self.within(name, |batch| value.measure(batch))
    }

    /// Declares that the value has `rows` rows.
    ///
    /// # Errors
    ///
    /// If an earlier part of the input has a different row count.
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

    /// Declares that the batch must be split into `shards`, because a `Kept` in it has its values on those replicas.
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

    /// Returns the shards that the batch must be split into, if it contains a `Kept`.
    pub(crate) fn kept(&self) -> Option<&[KeptShard]> {
        self.kept.as_ref().map(|(shards, _)| shards.as_slice())
    }

    /// Returns an [`Error::Scatter`] with the path of the first `Kept` in the input.
    pub(crate) fn kept_error(&self, reason: impl Into<String>) -> Error {
        let path = self.kept.as_ref().map_or(&self.path, |(_, path)| path);
        Error::scatter(path, reason)
    }

    /// Adds one tensor to the hashes `form` and `signature`. The length of the batch's dimension is left out
    /// of both. A tensor inside `Samples` is left out of the signature, since samples may differ in shape.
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

    /// Records that the input has a tensor tracked by autodiff. Fails if this call would lose that tensor's gradient.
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

    /// Runs `f` for the part `name` of the value.
    #[doc(hidden)]
    pub fn within<T>(&mut self, name: impl Display, f: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.path.len();
        // The write fails only if the `Display` of a user's map key does, which merely shortens the path in messages.
        let _ = write!(self.path, ".{name}");
        let result = f(self);
        self.path.truncate(outer);
        result
    }

    /// Runs `f` for tensors that have the batch on `dim`.
    #[doc(hidden)]
    pub fn along<T>(&mut self, dim: usize, f: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.dim, dim);
        let result = f(self);
        self.dim = outer;
        result
    }
}
