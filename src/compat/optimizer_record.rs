//! Merging and splitting optimizer records, between parameters and within one.
//!
//! The fields of an `OptimizerRecord` are private, so this file works on its serialized form. There every key begins
//! with the id of its parameter: `{id}.momentum.moment_1`, or `{id}` alone for the parameter's path.

use std::collections::BTreeMap;
use std::ops::Range;

use burn::module::ParamId;
use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::store::burn_pack::{Scalar, Tensor};
use burn::tensor::{Bytes, DType, Device, Shape};
use itertools::Itertools;

use super::burnpack::{Pack, Source};
use super::label::Label;
use super::optimizer_step::ParamName;
use crate::error::Error;
use crate::util::bytes::{concat, with_capacity};
use crate::util::panics::catch;
use crate::util::tensor::Flat;

/// The key of the scalar in an optimizer record that holds a parameter's number of dimensions.
const NDIM: &str = ".__rank";

/// The only state field of SGD, and also of Muon.
pub(super) const VELOCITY: &str = "momentum.velocity";
/// The key of the scalar by which a checkpoint tells SGD's state from Muon's. It is 1 for Muon, which requires a
/// velocity.
const NEEDS_VELOCITY: &str = ".__needs_velocity";

/// The dtype to which burn's `load_record` converts all optimizer state, whatever dtype the state was saved in.
pub(crate) fn loaded_type() -> DType {
    Device::default().settings().float_dtype.into()
}

/// Checks that burn's default device works, since `load_record` puts state there. It may be a card that this machine
/// lacks.
pub(crate) fn check_loading() -> Result<(), Error> {
    let device = Device::default();
    let tried = catch(|| Flat::from_floats([0.0], &device).into_data());
    tried.map(drop).map_err(|message| {
        Error::config(format!(
            "burn loads an optimizer's state onto its default device, {}, and that failed: \
             {message}; set BURN_DEVICE to a back end that works here, such as `flex`",
            Label(&device)
        ))
    })
}

/// Optimizer state in host memory, by parameter.
#[derive(Clone, Default)]
pub(crate) struct SavedState(BTreeMap<u64, Fields>);

/// The optimizer's state for one parameter. Its keys and its tensors' names lack the parameter's id that begins them in
/// burn's record, as in `.momentum.moment_1`.
#[derive(Clone, Default)]
struct Fields {
    tensors: Vec<Tensor>,
    scalars: BTreeMap<String, Scalar>,
    path: Option<String>,
}

impl Fields {
    /// Returns the number by which a checkpoint tells this parameter's optimizer: 1 if `blank`, an optimizer without
    /// state, is Muon, and 0 if it is SGD. Returns `None` if the state lacks a velocity, which both save.
    fn label(&self, id: u64, blank: &ModuleOptimizer) -> Option<Scalar> {
        let velocity = self.tensors.iter().find(|it| it.name.ends_with(VELOCITY))?;
        let (id, path) = (id.into(), self.path.as_deref().unwrap_or_default());
        let (name, ndim) = (ParamName { id, path }, velocity.shape.num_dims());
        Some(usize::from(SavedState::needs_fields(blank, name, ndim)).into())
    }
}

/// Returns a tensor with the name and type of `other`. Its clones share `bytes`.
fn like(other: &Tensor, shape: impl Into<Shape>, bytes: Bytes) -> Tensor {
    Tensor::new(other.name.clone(), other.dtype, shape, None, bytes.shared())
}

fn tiny(name: String, ndim: usize) -> Tensor {
    let zero = Bytes::from_elems(vec![0.0_f32]);
    Tensor::new(name, DType::F32, vec![1_usize; ndim], None, zero)
}

fn bytes_of(tensor: &Tensor) -> Result<Bytes, Error> {
    tensor.to_bytes().map_err(unreadable)
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::format(format!(
        "cannot read the optimizer's state: {error}; restore it from a record or a checkpoint"
    ))
}

impl SavedState {
    /// Adds the optimizer state that `read` returns. A panic in `read`, as from a failed device, becomes an error.
    pub(crate) fn add(&mut self, read: impl FnOnce() -> OptimizerRecord) -> Result<(), Error> {
        let bytes = catch(|| read().into_bytes()).map_err(unreadable)?;
        self.add_bytes(bytes.map_err(unreadable)?)
    }

    /// Adds the optimizer state in `bytes`, a serialized `OptimizerRecord`.
    pub(crate) fn add_bytes(&mut self, bytes: Bytes) -> Result<(), Error> {
        let (pack, _) = Pack::read(&Source::Memory(bytes.into()), 0).map_err(unreadable)?;
        let mut new = Self::default();
        new.add_pack(pack)?;
        new.fetch().map(|new| self.append(new))
    }

    pub(crate) fn add_pack(&mut self, pack: Pack) -> Result<(), Error> {
        for (mut key, value) in pack.scalars {
            self.strip_id(&mut key)?.scalars.insert(key, value);
        }
        for (mut key, path) in pack.metadata {
            self.strip_id(&mut key)?.path = Some(path);
        }
        for mut tensor in pack.tensors {
            self.strip_id(&mut tensor.name)?.tensors.push(tensor);
        }
        Ok(())
    }

    /// Removes the parameter's id from the start of a record's `key`, and returns that parameter's optimizer state.
    fn strip_id(&mut self, key: &mut String) -> Result<&mut Fields, Error> {
        let rest = key.split_off(key.find('.').unwrap_or(key.len()));
        let unnamed = |_| unreadable(format_args!("`{key}{rest}` names no parameter"));
        let id = key.parse().map_err(unnamed)?;
        *key = rest;
        Ok(self.0.entry(id).or_default())
    }

    /// Returns a copy of the optimizer's state, with each tensor replaced by `new(its parameter's id, tensor)`.
    fn map_tensors(
        &self,
        new: impl Fn(u64, &Tensor) -> Result<Tensor, Error>,
    ) -> Result<Self, Error> {
        let mut state = self.clone();
        for (&id, fields) in &mut state.0 {
            for tensor in &mut fields.tensors {
                *tensor = new(id, tensor)?;
            }
        }
        Ok(state)
    }

    /// Records `ndim` as the number of dimensions of each parameter.
    fn with_ndim(mut self, ndim: usize) -> Self {
        for fields in self.0.values_mut() {
            fields.scalars.insert(NDIM.to_owned(), ndim.into());
        }
        self
    }

    /// Reads the optimizer's state tensors, which may still be in a file, into memory, which clones then share.
    pub(crate) fn fetch(self) -> Result<Self, Error> {
        self.map_tensors(|_, tensor| Ok(like(tensor, tensor.shape.clone(), bytes_of(tensor)?)))
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = ParamId> {
        self.0.keys().map(|&id| id.into())
    }

    /// The path in its module, such as `layer.weight`, that a parameter had when the optimizer last updated it.
    pub(crate) fn path_of(&self, id: ParamId) -> Option<&String> {
        self.0.get(&id.val())?.path.as_ref()
    }

    /// Keeps the optimizer's state only for the parameters that `keep` chooses.
    pub(crate) fn retain(&mut self, keep: impl Fn(ParamId) -> bool) {
        self.0.retain(|&id, _| keep(id.into()));
    }

    /// Returns a copy of the optimizer's state for the parameter `id` alone.
    pub(crate) fn get(&self, id: ParamId) -> Option<Self> {
        Some(Self([(id.val(), self.0.get(&id.val())?.clone())].into()))
    }

    /// Removes and returns the optimizer's state for the parameter `id`.
    pub(crate) fn remove(&mut self, id: ParamId) -> Option<Self> {
        Some(Self([self.0.remove_entry(&id.val())?].into()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn has_tensors(&self) -> bool {
        self.0.values().any(|fields| !fields.tensors.is_empty())
    }

    pub(crate) fn append(&mut self, other: Self) {
        // `BTreeMap::append` would build the whole map anew.
        self.0.extend(other.0);
    }

    /// Moves each parameter's optimizer state to the id that `new_id` returns for it, or drops it if that is `None`.
    pub(crate) fn rename(self, new_id: impl Fn(u64) -> Option<ParamId>) -> Self {
        let rename = |(old, fields)| Some((new_id(old)?.val(), fields));
        Self(self.0.into_iter().filter_map(rename).collect())
    }

    /// Splits one parameter's optimizer state into a flat slice for each of the element `ranges`. Returns `None` unless
    /// all state tensors have the parameter's `shape`. A single range is the whole parameter, so nothing changes.
    pub(crate) fn cut(self, shape: &Shape, ranges: &[Range<usize>]) -> Option<Vec<Self>> {
        if ranges.len() == 1 {
            return Some(vec![self]);
        }
        let cut = |range: &Range<usize>| {
            let part = self.map_tensors(|_, tensor| {
                let (bytes, width) = (bytes_of(tensor)?, tensor.dtype.size());
                match bytes.get(range.start * width..range.end * width) {
                    Some(bytes) if tensor.shape == *shape => {
                        Ok(like(tensor, [range.len()], concat(&[bytes])))
                    }
                    _ => Err(unreadable("it has another shape than its parameter")),
                }
            });
            Some(part.ok()?.with_ndim(1))
        };
        ranges.iter().map(cut).collect()
    }

    /// Concatenates `parts`, the optimizer states of a parameter's flat slices, into the state of the whole parameter
    /// of this `shape`.
    pub(crate) fn join(parts: &[Self], shape: &Shape) -> Result<Self, Error> {
        let [first, _, ..] = parts else {
            return Ok(parts.first().cloned().unwrap_or_default());
        };
        let whole = first.map_tensors(|id, tensor| {
            let mut bytes = with_capacity(shape.num_elements() * tensor.dtype.size());
            for fields in parts.iter().filter_map(|part| part.0.get(&id)) {
                if let Some(part) = fields.tensors.iter().find(|it| it.name == tensor.name) {
                    bytes.extend_from_byte_slice(&bytes_of(part)?);
                }
            }
            Ok(like(tensor, shape.clone(), bytes))
        })?;
        Ok(whole.with_ndim(shape.num_dims()))
    }

    /// Makes up an optimizer state of zeros, with the fields `keys`, for a parameter of one element and `ndim`
    /// dimensions. Loading it shows which fields an optimizer keeps.
    pub(super) fn with_fields(name: ParamName<'_>, ndim: usize, keys: &[&str]) -> Self {
        let mut fields = Fields {
            path: Some(name.path.to_owned()),
            ..Fields::default()
        };
        for key in keys.iter().map(|key| format!(".{key}")) {
            match key.ends_with(".time") {
                true => _ = fields.scalars.insert(key, 0_usize.into()),
                false => fields.tensors.push(tiny(key, ndim)),
            }
        }
        Self([(name.id.val(), fields)].into()).with_ndim(ndim)
    }

    /// The sorted field names, such as `momentum.moment_1`, of the optimizer's state for the parameter `id`, if any.
    pub(super) fn fields_of(&self, id: ParamId) -> Option<Vec<String>> {
        let fields = self.0.get(&id.val())?;
        let tensors = fields.tensors.iter().map(|tensor| &tensor.name);
        let keys = tensors.chain(fields.scalars.keys().filter(|key| *key != NDIM));
        let names = keys.filter_map(|key| key.strip_prefix('.'));
        Some(names.map(str::to_owned).sorted().collect())
    }

    /// Loads this optimizer state, shrunk to one element per tensor, into `blank`, an optimizer without state, and
    /// returns what that keeps. An optimizer drops the fields that it does not use.
    pub(super) fn as_loaded_by(&self, blank: &ModuleOptimizer) -> Result<Self, Error> {
        let small = self.map_tensors(|_, it| Ok(tiny(it.name.clone(), it.shape.num_dims())))?;
        let (record, mut kept) = (small.into_record()?, Self::default());
        kept.add(|| blank.clone().load_record(record).to_record())?;
        Ok(kept)
    }

    /// Whether this state is of another kind of optimizer than `blank`, which would silently drop some of it on
    /// loading. This loads a trial record, so call it on the state of only a few parameters.
    pub(crate) fn is_foreign_to(&self, blank: &ModuleOptimizer) -> Result<bool, Error> {
        let kept = self.as_loaded_by(blank);
        let kept = kept.map_err(|error| check_loading().err().unwrap_or(error))?;
        let is_changed = |id| kept.fields_of(id) != self.fields_of(id);
        Ok(self.ids().any(is_changed))
    }

    /// Whether the optimizer `blank`, on loading a record, drops a parameter's state that holds no tensor or scalar.
    /// Muon does and SGD does not, which tells their otherwise equal records apart.
    pub(super) fn needs_fields(blank: &ModuleOptimizer, name: ParamName<'_>, ndim: usize) -> bool {
        let kept = Self::with_fields(name, ndim, &[]).as_loaded_by(blank);
        kept.is_ok_and(|kept| kept.is_empty())
    }

    /// Adds a scalar that says whether the optimizer `blank` is SGD or Muon to each parameter's state that has a
    /// velocity. The two save the same fields, so a checkpoint could not tell them apart otherwise.
    pub(crate) fn labelled(mut self, blank: &ModuleOptimizer) -> Self {
        for (&id, fields) in &mut self.0 {
            if let Some(label) = fields.label(id, blank) {
                fields.scalars.insert(NEEDS_VELOCITY.to_owned(), label);
            }
        }
        self
    }

    /// Removes the scalars that say whether SGD or Muon saved this state, and returns whether they all match the
    /// optimizer `blank`. State without them, as in older checkpoints, matches.
    pub(crate) fn take_labels(&mut self, blank: &ModuleOptimizer) -> bool {
        self.0.iter_mut().all(|(&id, fields)| {
            let saved = fields.scalars.remove(NEEDS_VELOCITY);
            saved.is_none() || saved == fields.label(id, blank)
        })
    }

    pub(crate) fn into_pack(self) -> Pack {
        let mut pack = Pack::default();
        for (id, fields) in self.0 {
            for mut tensor in fields.tensors {
                (tensor.name, tensor.param_id) = (format!("{id}{}", tensor.name), Some(id));
                pack.tensors.push(tensor);
            }
            for (key, value) in fields.scalars {
                pack.scalars.insert(format!("{id}{key}"), value);
            }
            let path = fields.path.map(|path| (id.to_string(), path));
            pack.metadata.extend(path);
        }
        pack
    }

    pub(crate) fn into_record(self) -> Result<OptimizerRecord, Error> {
        OptimizerRecord::from_bytes(self.into_bytes()?).map_err(unreadable)
    }

    pub(crate) fn into_bytes(self) -> Result<Bytes, Error> {
        let mut bytes = Vec::new();
        self.into_pack().write(&mut bytes).map_err(unreadable)?;
        Ok(Bytes::from_bytes_vec(bytes))
    }
}
