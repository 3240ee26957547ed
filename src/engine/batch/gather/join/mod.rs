//! `Join`, the state of one gather.
//!
//! A `Join` knows the shards and the path of the value that is being joined. It moves each shard's tensors to the home
//! device, and keeps, drops or cuts their autodiff graphs as `Tracking` says. In a process group, it first all-gathers
//! each tensor or number. `start.rs` has the entry points.

mod start;

use std::any::type_name;
use std::fmt::{Display, Write};

use burn::backend::Scalar;
use burn::tensor::kind::Autodiff;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use itertools::{AllEqualValueError, Itertools};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::start::{join_processes, leaves};
use super::Gather;
use crate::comm::group::Call;
use crate::device::Endpoint;
use crate::device::report::Content;
use crate::device::transport::{Transport, convert_ints, default_int};
use crate::engine::batch::Shard;
use crate::error::Error;
use crate::util::tensor::{AnyTensor, Flat, flatten, rename_kind, tracked, with_context};

/// What a gather does with the autodiff graphs of the shards' outputs.
#[derive(Debug)]
pub(crate) enum Tracking<'a> {
    /// The joined output stays connected to the shards' autodiff graphs. The flag is set if any output is tracked.
    Keep(&'a mut bool),
    /// The autodiff graphs are dropped, and the joined output is untracked.
    Drop,
    /// Each tracked output is detached, and becomes a new autodiff leaf on the model's own device. The list pairs them,
    /// so that each leaf's gradient can later be backpropagated on its replica.
    Cut(&'a mut Vec<Cut>),
    /// The autodiff graphs are dropped, and each tensor and number of the output is read into host memory and added to
    /// the list, so that outputs can be compared.
    List(&'a mut Vec<OutputLeaf>),
}

/// How the replicas' values for one output are combined: concatenated by rows, summed or averaged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Meaning {
    Rows,
    Sum,
    Mean,
}

/// One tensor or number of an output, read into host memory so that outputs can be compared.
#[derive(Debug)]
pub(crate) struct OutputLeaf {
    pub(crate) path: String,
    pub(crate) meaning: Meaning,
    pub(crate) data: TensorData,
}

/// A replica's output that needs a gradient, and its detached copy on the model's own device, which is a new autodiff
/// leaf. The leaf's gradient is later backpropagated from `output`.
#[derive(Debug)]
pub(crate) struct Cut {
    /// The index of the replica that computed the output.
    pub(crate) replica: Option<usize>,
    pub(crate) output: Flat,
    pub(crate) endpoint: Endpoint,
    pub(crate) leaf: Flat,
}

/// Tells [`Gather::gather`] which shards the outputs came from, and on which device to join them.
#[derive(Debug)]
pub struct Join<'a> {
    shards: Vec<Shard<()>>,
    home: &'a Device,
    endpoint: Endpoint,
    /// The first element of each tensor that was joined on a device which reports failures only when a result is read.
    /// Reading these at the end of the gather reveals any failure.
    joined: Vec<Flat>,
    transport: &'a Transport,
    tracking: Tracking<'a>,
    /// If autodiff was turned off for the replicas' inputs, the device whose autodiff settings are restored on the
    /// outputs.
    pub(crate) context: Option<&'a Device>,
    /// The path of the field that is being joined, such as `output.0.logits`, for error messages.
    path: String,
    pub(crate) converts_ints: bool,
    /// The process group's current collective call. If it spans several processes, `shards` has one element per
    /// process, but `Gather::gather` receives only this process's output, and the others are all-gathered.
    pub(super) group: Call,
    /// How many fields, tensors and numbers the gather has visited. A `Gather` implementation that does not raise this
    /// count has bypassed `Join`, so its value cannot be exchanged between processes.
    reached: usize,
    /// Whether the current value, such as one sample, is only moved, and not concatenated with other shards' values.
    pub(crate) is_whole: bool,
    /// The batch dimension of the current tensors, if the output's type states it. Otherwise it is 0.
    pub(super) dim: Option<usize>,
    /// The value that tensors are padded with, if they may differ in shape.
    pub(crate) pad: Option<Scalar>,
}

impl Join<'_> {
    /// The rows, the weight and the device of each shard, in order.
    pub fn shards(&self) -> &[Shard<()>] {
        &self.shards
    }

    /// The device on which the outputs are joined, which is normally the model's own.
    pub fn home(&self) -> &Device {
        self.home
    }

    /// Joins one field of the output, from that field's value in each shard. `name` goes into error messages.
    ///
    /// # Errors
    ///
    /// If `parts` cannot be joined, or does not have exactly one value per shard.
    pub fn field<T: Gather>(&mut self, name: impl Display, parts: Vec<T>) -> Result<T, Error> {
        let outer = self.path.len();
        // The write fails only if the `Display` of a user's map key does, which merely shortens the path in messages.
        let _ = write!(self.path, ".{name}");
        let count = parts.len();
        let shards = self.shards.len() / self.group.size();
        let joined = if count == shards {
            self.join(parts)
        } else {
            Err(self.error(format!(
                "there are {count} values for {shards} shards; pass one per shard"
            )))
        };
        self.path.truncate(outer);
        joined
    }

    fn join<T: Gather>(&mut self, parts: Vec<T>) -> Result<T, Error> {
        self.reached += 1;
        let before = self.reached;
        let joined = T::gather(parts, self)?;
        // If `T::gather` visited no field, tensor or number, nothing was exchanged with the other processes, so the
        // result would cover this process alone, and is refused. Containers of the standard library are exempt, because
        // they may simply be empty.
        let starts_with = |start| type_name::<T>().starts_with(start);
        let is_std = || ["core::", "alloc::", "std::", "["].iter().any(starts_with);
        if self.reached == before && size_of::<T>() > 0 && !self.group.is_alone() && !is_std() {
            self.refuse_group()?;
        }
        Ok(joined)
    }

    /// Fails if the gather spans several processes. Call it for a value that cannot be sent between processes.
    pub(super) fn refuse_group(&self) -> Result<(), Error> {
        if self.group.is_alone() {
            return Ok(());
        }
        Err(self.error(
            "this call joins the outputs of all processes, and only tensors, `Sum` and `Mean` can \
             pass between them; make it a tensor, or leave it out",
        ))
    }

    /// Returns the tensor of every shard: `parts` itself in a single process, and in a group the all-gathered tensors
    /// of all processes.
    pub(super) fn all_tensors<const D: usize, K: Autodiff>(
        &mut self,
        parts: impl IntoIterator<Item = Tensor<D, K>>,
    ) -> Result<Vec<Tensor<D, K>>, Error> {
        let mut parts = Vec::from_iter(parts);
        let Some(topic) = self.topic() else {
            return Ok(parts);
        };
        let own = parts.remove(0);
        self.group.all_gather_tensors(&topic, own, self.transport)
    }

    /// Returns the number of every shard: `parts` itself in a single process, and in a group the all-gathered numbers
    /// of all processes.
    pub(super) fn all_numbers<T: Serialize + DeserializeOwned>(
        &mut self,
        parts: impl IntoIterator<Item = T>,
    ) -> Result<Vec<T>, Error> {
        let mut parts = Vec::from_iter(parts);
        match self.topic() {
            None => Ok(parts),
            Some(topic) => self.group.all_gather(&topic, parts.remove(0)),
        }
    }

    fn topic(&mut self) -> Option<String> {
        self.reached += 1;
        (!self.group.is_alone()).then(|| format!("`{}`", self.path))
    }

    /// An [`Error::Gather`] that names the value being joined.
    pub fn error(&self, reason: impl Into<String>) -> Error {
        Error::Gather {
            path: self.path.clone(),
            reason: reason.into(),
        }
    }

    /// Runs `f` with `dim` as the batch dimension, along which tensors are concatenated.
    pub(crate) fn along<T>(&mut self, dim: usize, f: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.dim.replace(dim);
        let result = f(self);
        self.dim = outer;
        result
    }

    /// Moves `value`, the output for the batch's sample number `index`, from the shard `shard` to the result's device,
    /// without concatenating it with anything.
    pub(super) fn sample<T: Gather>(
        &mut self,
        shard: usize,
        index: usize,
        value: T,
    ) -> Result<T, Error> {
        let mut alone = self.shards[shard].clone();
        alone.weight = 1.0;
        let shards = std::mem::replace(&mut self.shards, vec![alone]);
        let was_whole = std::mem::replace(&mut self.is_whole, true);
        let moved = self.field(index, vec![value]);
        (self.shards, self.is_whole) = (shards, was_whole);
        moved
    }

    /// Whether this gather only records the output's tensors and numbers for a comparison, and its joined result is
    /// discarded.
    pub(crate) fn is_listing(&self) -> bool {
        matches!(self.tracking, Tracking::List(_))
    }

    /// Records the output's current tensor or number, with its path and how it was joined, if this gather collects them
    /// for comparing outputs (`Tracking::List`). Otherwise does nothing.
    pub(super) fn list(&mut self, meaning: Meaning, data: impl FnOnce() -> TensorData) {
        if let Tracking::List(leaves) = &mut self.tracking {
            leaves.push(OutputLeaf {
                path: self.path.clone(),
                meaning,
                data: data(),
            });
        }
    }

    /// Registers the joined `tensor`, so that the gather fails at its end if its asynchronous device could not compute
    /// it. Returns `tensor` with the autodiff settings of `context`, if that is set.
    pub(super) fn checked<const D: usize, K: Autodiff>(
        &mut self,
        meaning: Meaning,
        tensor: Tensor<D, K>,
    ) -> Result<Tensor<D, K>, Error> {
        if self.is_listing() {
            let data = self.transport.read(tensor.clone())?;
            self.list(meaning, || data);
        } else if self.endpoint.kind.has_streams() {
            self.joined.extend(AnyTensor::from(tensor.clone()).corner());
        }
        Ok(self.context.into_iter().fold(tensor, with_context))
    }

    /// Moves `parts`, each given with the index of its shard, to the result's device, and gives these tensors one
    /// dtype. If `converts_ints` is set and each has its own device's default int type, they get the default of the
    /// result's device.
    pub(super) fn bring_all<const D: usize, K: Autodiff>(
        &mut self,
        parts: Vec<(usize, Tensor<D, K>)>,
    ) -> Result<Vec<Tensor<D, K>>, Error> {
        let is_default = |part: &Tensor<D, K>| part.dtype() == default_int(&part.device());
        let converts = self.converts_ints && parts.iter().all(|(_, part)| is_default(part));
        let mut at_home = Vec::new();
        for (shard, part) in parts {
            let source = part.device();
            let mut part = self.bring(shard, part)?;
            // On a CubeCL device, concatenation can hide that one shard's tensor failed, so one element of each is
            // kept, and read at the end of the gather to reveal a failure.
            if self.endpoint.kind.is_cube() {
                self.joined.extend(AnyTensor::from(part.clone()).corner());
            }
            if converts {
                part = convert_ints(part.into(), &source, self.home, self.transport)?.into_typed();
            }
            at_home.push(part);
        }
        self.unify_types(at_home)
    }

    /// Casts ints of different types to a common type. Any other difference in type is an error.
    fn unify_types<const D: usize, K: Autodiff>(
        &self,
        parts: Vec<Tensor<D, K>>,
    ) -> Result<Vec<Tensor<D, K>>, Error> {
        let mut types = parts.iter().map(Tensor::dtype);
        let Err(AllEqualValueError(Some([first, other]))) = types.all_equal_value() else {
            return Ok(parts);
        };
        if !(other.is_int() || other.is_uint()) {
            return Err(self.error(format!(
                "one shard has type {first:?} and another {other:?}; cast them to one type"
            )));
        }
        // Back ends differ in their default int type, through no fault of the model.
        let home = default_int(self.home);
        let all_fit = parts.iter().all(|part| part.dtype().size() <= home.size());
        let dtype = if all_fit { home } else { DType::I64 };
        let cast = |part| rename_kind(rename_kind::<D, K, Int>(part).cast(dtype));
        Ok(parts.into_iter().map(cast).collect())
    }

    /// Moves one shard's tensor to the result's device. As `tracking` says, it stays in its autodiff graph, leaves
    /// autodiff, or becomes a new leaf whose gradient is later passed back to the replica.
    fn bring<const D: usize, K: Autodiff>(
        &mut self,
        shard: usize,
        tensor: Tensor<D, K>,
    ) -> Result<Tensor<D, K>, Error> {
        let (transport, home, shard) = (self.transport, &self.endpoint, &self.shards[shard]);
        let source = transport.locate_near(&tensor.device(), &shard.endpoint);
        let content = Some(Content::Batch);
        match (&mut self.tracking, tracked(&tensor)) {
            (Tracking::Drop | Tracking::List(_), _) => {
                return transport.send_from(tensor.without_autodiff(), &source, home, content);
            }
            (Tracking::Cut(cuts), Some(output)) => {
                let (shape, output) = (output.shape(), flatten(output));
                let value = output.clone().without_autodiff();
                let value = transport.send_from(value, &source, home, content)?;
                let leaf = with_context(value, &output.device()).require_grad();
                cuts.push(Cut {
                    replica: shard.replica.as_ref().map(|replica| replica.index),
                    output,
                    endpoint: source,
                    leaf: leaf.clone(),
                });
                return Ok(rename_kind(leaf.reshape::<D, _>(shape)));
            }
            (Tracking::Keep(is_tracked), Some(_)) => **is_tracked = true,
            (_, None) => {}
        }
        transport.send_from(tensor, &source, home, content)
    }
}
