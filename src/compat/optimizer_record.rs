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

use super::burnpack::{Pack, Source};
use super::label::Label;
use crate::error::Error;
use crate::util::bytes::{concat, with_capacity};
use crate::util::panics::catch;
use crate::util::tensor::Flat;

/// The key of the scalar in an optimizer record that holds a parameter's number of dimensions.
const RANK: &str = "__rank";

/// The only state field of SGD, and also of Muon.
pub(super) const VELOCITY: &str = "momentum.velocity";
/// The key of the scalar by which a checkpoint tells SGD's state from Muon's. It is 1 for Muon, which requires a
/// velocity.
const NEEDS_VELOCITY: &str = "__needs_velocity";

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

#[derive(Clone, Default)]
struct Fields {
    tensors: Vec<Tensor>,
    scalars: Vec<(String, Scalar)>,
    paths: Vec<(String, String)>,
}

impl Fields {
    /// Returns the `NEEDS_VELOCITY` value for this parameter under the optimizer `blank`: 1 for Muon and 0 for SGD.
    /// Returns `None` if the parameter's state has no velocity.
    fn label(&self, id: u64, blank: &ModuleOptimizer) -> Option<Scalar> {
        let velocity = self.tensors.iter().find(|it| it.name.ends_with(VELOCITY))?;
        let path = self.paths.first().map_or("", |(_, path)| path);
        let rank = velocity.shape.num_dims();
        Some(usize::from(SavedState::needs_fields(blank, (id.into(), path), rank)).into())
    }

    /// Copies this state's scalars and path but not its tensors, and records `rank` as the number of dimensions.
    fn without_tensors(&self, rank: usize) -> Self {
        let mut scalars = self.scalars.clone();
        for (_, value) in scalars.iter_mut().filter(|(key, _)| key.ends_with(RANK)) {
            *value = rank.into();
        }
        Self {
            tensors: Vec::new(),
            scalars,
            paths: self.paths.clone(),
        }
    }
}

fn like(other: &Tensor, shape: impl Into<Shape>, bytes: Bytes) -> Tensor {
    let bytes = bytes.shared();
    Tensor::new(
        other.name.clone(),
        other.dtype,
        shape,
        other.param_id,
        bytes,
    )
}

fn tiny(name: String, id: u64, rank: usize) -> Tensor {
    let zero = Bytes::from_elems(vec![0.0_f32]);
    Tensor::new(name, DType::F32, vec![1_usize; rank], Some(id), zero)
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::format(format!(
        "cannot read the optimizer's state: {error}; restore it from a record or a checkpoint"
    ))
}

impl SavedState {
    /// Adds the state in the record that `read` returns. A panic in `read`, as from a failed device, becomes an error.
    pub(crate) fn add(&mut self, read: impl FnOnce() -> OptimizerRecord) -> Result<(), Error> {
        let bytes = catch(|| read().into_bytes()).map_err(unreadable)?;
        self.add_bytes(bytes.map_err(unreadable)?)
    }

    /// Adds the state in the bytes of a record.
    pub(crate) fn add_bytes(&mut self, bytes: Bytes) -> Result<(), Error> {
        let (pack, _) = Pack::read(&Source::Memory(bytes.into()), 0).map_err(unreadable)?;
        let mut new = Self::default();
        new.add_pack(pack)?;
        new.fetch().map(|new| self.append(new))
    }

    pub(crate) fn add_pack(&mut self, pack: Pack) -> Result<(), Error> {
        for (key, value) in pack.scalars {
            self.fields(&key)?.scalars.push((key, value));
        }
        for (key, path) in pack.metadata {
            self.fields(&key)?.paths.push((key, path));
        }
        for tensor in pack.tensors {
            self.fields(&tensor.name)?.tensors.push(tensor);
        }
        Ok(())
    }

    /// Loads the bytes of all the state's tensors into memory. Clones of the result share those bytes.
    pub(crate) fn fetch(mut self) -> Result<Self, Error> {
        for tensor in self.0.values_mut().flat_map(|fields| &mut fields.tensors) {
            *tensor = like(
                tensor,
                tensor.shape.clone(),
                tensor.to_bytes().map_err(unreadable)?,
            );
        }
        Ok(self)
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = ParamId> {
        self.0.keys().map(|&id| id.into())
    }

    /// The path that a parameter had when it last stepped.
    pub(crate) fn path_of(&self, id: ParamId) -> Option<&String> {
        Some(&self.0.get(&id.val())?.paths.first()?.1)
    }

    /// Keeps the state of the parameters that `keep` chooses.
    pub(crate) fn retain(&mut self, keep: impl Fn(ParamId) -> bool) {
        self.0.retain(|&id, _| keep(id.into()));
    }

    /// The state of one parameter.
    pub(crate) fn get(&self, id: ParamId) -> Option<Self> {
        Some(Self([(id.val(), self.0.get(&id.val())?.clone())].into()))
    }

    /// Removes and returns the state of one parameter.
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

    /// Moves each parameter's state to the id that `new_id` returns for it, and drops the state where that is `None`.
    pub(crate) fn rename(self, new_id: impl Fn(u64) -> Option<ParamId>) -> Self {
        let rename = |(old, mut fields): (u64, Fields)| {
            let new = new_id(old)?.val();
            fields
                .tensors
                .iter_mut()
                .for_each(|tensor| tensor.param_id = Some(new));
            let names = (fields.tensors.iter_mut().map(|tensor| &mut tensor.name))
                .chain(fields.scalars.iter_mut().map(|(key, _)| key))
                .chain(fields.paths.iter_mut().map(|(key, _)| key));
            for name in names {
                name.replace_range(..name.find('.').unwrap_or(name.len()), &new.to_string());
            }
            Some((new, fields))
        };
        Self(self.0.into_iter().filter_map(rename).collect())
    }

    /// Splits the state into one flat state for each of the element `ranges`. Returns `None` unless all state tensors
    /// have the parameter's `shape`. A single range is the whole parameter, so its state is returned unchanged.
    pub(crate) fn cut(self, shape: &Shape, ranges: &[Range<usize>]) -> Option<Vec<Self>> {
        if ranges.len() == 1 {
            return Some(vec![self]);
        }
        let mut parts = vec![Self::default(); ranges.len()];
        for (&id, fields) in &self.0 {
            let mut cut = vec![fields.without_tensors(1); ranges.len()];
            for tensor in &fields.tensors {
                let bytes = tensor.to_bytes().ok().filter(|_| tensor.shape == *shape)?;
                let width = tensor.dtype.size();
                for (part, range) in cut.iter_mut().zip(ranges) {
                    let bytes = bytes.get(range.start * width..range.end * width)?;
                    part.tensors
                        .push(like(tensor, [range.len()], concat(&[bytes])));
                }
            }
            for (part, fields) in parts.iter_mut().zip(cut) {
                part.0.insert(id, fields);
            }
        }
        Some(parts)
    }

    /// Joins the flat `parts` that `cut` has made into the state of a whole parameter of this `shape`.
    pub(crate) fn join(parts: &[Self], shape: &Shape) -> Result<Self, Error> {
        if let [whole] = parts {
            return Ok(whole.clone());
        }
        let mut whole = Self::default();
        for (&id, first) in parts.iter().take(1).flat_map(|first| &first.0) {
            let mut fields = first.without_tensors(shape.num_dims());
            for tensor in &first.tensors {
                let all = parts
                    .iter()
                    .flat_map(|part| part.0.get(&id))
                    .flat_map(|f| &f.tensors);
                let mut bytes = with_capacity(shape.num_elements() * tensor.dtype.size());
                for part in all.filter(|part| part.name == tensor.name) {
                    bytes.extend_from_byte_slice(&part.to_bytes().map_err(unreadable)?);
                }
                fields.tensors.push(like(tensor, shape.clone(), bytes));
            }
            whole.0.insert(id, fields);
        }
        Ok(whole)
    }

    /// Makes up a state of zeros, with the fields `names`, for a parameter of one element and `rank` dimensions.
    pub(super) fn with_fields((id, path): (ParamId, &str), rank: usize, names: &[&str]) -> Self {
        let id = id.val();
        let mut fields = Fields {
            scalars: vec![(format!("{id}.{RANK}"), rank.into())],
            paths: vec![(id.to_string(), path.to_owned())],
            tensors: Vec::new(),
        };
        for name in names.iter().map(|name| format!("{id}.{name}")) {
            match name.ends_with(".time") {
                true => fields.scalars.push((name, 0_usize.into())),
                false => fields.tensors.push(tiny(name, id, rank)),
            }
        }
        Self([(id, fields)].into())
    }

    /// The sorted names of a parameter's fields, if it has a state.
    pub(super) fn fields_of(&self, id: ParamId) -> Option<Vec<String>> {
        let fields = self.0.get(&id.val())?;
        let keys = (fields.tensors.iter().map(|tensor| &tensor.name))
            .chain(fields.scalars.iter().map(|(key, _)| key));
        let names = keys.filter_map(|key| Some(key.split_once('.')?.1.to_owned()));
        let mut names = Vec::from_iter(names.filter(|name| name != RANK));
        names.sort_unstable();
        Some(names)
    }

    /// Loads this state, shrunk to one element per tensor, into the optimizer `blank`, and returns what that keeps. An
    /// optimizer drops the fields that it does not use.
    pub(super) fn as_loaded_by(&self, blank: &ModuleOptimizer) -> Result<Self, Error> {
        let (mut small, mut kept) = (self.clone(), Self::default());
        for (&id, fields) in &mut small.0 {
            for tensor in &mut fields.tensors {
                *tensor = tiny(tensor.name.clone(), id, tensor.shape.num_dims());
            }
        }
        let record = small.into_record()?;
        kept.add(|| blank.clone().load_record(record).to_record())?;
        Ok(kept)
    }

    /// Whether the optimizer `blank` would silently drop any of this state on loading it. This loads a trial record, so
    /// call it on the state of only a few parameters.
    pub(crate) fn is_foreign_to(&self, blank: &ModuleOptimizer) -> Result<bool, Error> {
        let kept = self
            .as_loaded_by(blank)
            .map_err(|error| check_loading().err().unwrap_or(error))?;
        Ok(self
            .ids()
            .any(|id| kept.fields_of(id) != self.fields_of(id)))
    }

    /// Whether the optimizer `blank`, on loading a record, drops a parameter's state that holds no tensor or scalar.
    /// Muon does and SGD does not, which tells their otherwise equal records apart.
    pub(super) fn needs_fields(
        blank: &ModuleOptimizer,
        name: (ParamId, &str),
        rank: usize,
    ) -> bool {
        let kept = Self::with_fields(name, rank, &[]).as_loaded_by(blank);
        kept.is_ok_and(|kept| kept.is_empty())
    }

    /// Adds a `NEEDS_VELOCITY` label to each state with a velocity, so that a checkpoint can tell SGD's state from
    /// Muon's.
    pub(crate) fn labelled(mut self, blank: &ModuleOptimizer) -> Self {
        for (&id, fields) in &mut self.0 {
            if let Some(label) = fields.label(id, blank) {
                let key = format!("{id}.{NEEDS_VELOCITY}");
                fields.scalars.push((key, label));
            }
        }
        self
    }

    /// Removes the labels that `labelled` has added, and returns whether they all match the optimizer `blank`. State
    /// without labels, as in older checkpoints, matches.
    pub(crate) fn take_labels(&mut self, blank: &ModuleOptimizer) -> bool {
        self.0.iter_mut().all(|(&id, fields)| {
            let is_label = |(key, _): &mut (String, Scalar)| key.ends_with(NEEDS_VELOCITY);
            let saved = fields.scalars.extract_if(.., is_label).last();
            saved.is_none_or(|(_, saved)| Some(saved) == fields.label(id, blank))
        })
    }

    pub(crate) fn into_pack(self) -> Pack {
        let mut pack = Pack::default();
        for fields in self.0.into_values() {
            pack.tensors.extend(fields.tensors);
            pack.scalars.extend(fields.scalars);
            pack.metadata.extend(fields.paths);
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

    fn fields(&mut self, key: &str) -> Result<&mut Fields, Error> {
        let id = key.split('.').next().and_then(|id| id.parse().ok());
        let id = id.ok_or_else(|| unreadable(format_args!("`{key}` names no parameter")))?;
        Ok(self.0.entry(id).or_default())
    }
}
