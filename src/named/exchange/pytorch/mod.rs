//! Converts between a burn module's tensors and a PyTorch `state_dict`.
//!
//! The PyTorch module with the same structure is called the module's *twin*. `names.rs` finds each tensor's name in the
//! twin, and `table.rs` maps each of the twin's tensors to the module's tensors that it is stacked or transposed from.
//! `wrappers.rs` strips prefixes such as `module.`, and `stream.rs` converts a file one tensor at a time.

mod names;
mod stream;
mod table;
mod wrappers;

use burn::module::Module;
use burn::tensor::TensorData;

pub(crate) use self::stream::{export_each, import_each};
use self::table::{Naming, Table, join, split, table_of};
use self::wrappers::{Reading, resolve};
use super::catalog::Catalog;
use super::check::Needs;
use super::{NamedTensors, set};
use crate::device::transport::Transport;
use crate::error::Error;
use crate::params::read;

/// The names of the tensors that [`import_pytorch`](crate::Exchange::import_pytorch) has loaded, skipped or not found.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[must_use = "tensors may have been skipped, or be missing"]
#[non_exhaustive]
pub struct Imported {
    /// The module's tensors that have been set, under the module's names.
    pub loaded: Vec<String>,
    /// The tensors of the `state_dict` that match none of the module's, under their names in the `state_dict`.
    pub skipped: Vec<String>,
    /// The module's tensors that were not in the `state_dict`, and are unchanged.
    pub missing: Vec<String>,
}

impl Imported {
    fn new(catalog: &Catalog, is_given: impl Fn(&str) -> bool, skipped: Vec<String>) -> Self {
        let paths = catalog.paths().map(str::to_owned);
        let (loaded, missing) = paths.partition(|path| is_given(path));
        Self {
            loaded,
            skipped,
            missing,
        }
    }
}

impl NamedTensors {
    /// Converts these parameters, buffers or gradients of `module` to the names and layout of the equivalent PyTorch
    /// module.
    ///
    /// That module has your fields under the same names, and PyTorch's own layer for each of burn's. So linear weights
    /// are transposed, a norm's `gamma` and `beta` become `weight` and `bias`, and gates and attention projections are
    /// stacked. Names that `module` lacks stay as they are.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # use burn_data_parallel::Exchange;
    /// let layer = LinearConfig::new(3, 2).init(&Device::flex());
    /// let theirs = layer.named_parameters()?.to_pytorch(&layer)?;
    /// assert_eq!(theirs["weight"].shape().dims(), [2, 3]);
    /// assert_eq!(theirs.from_pytorch(&layer)?, layer.named_parameters()?);
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If two tensors get the same name, or one of several tensors that PyTorch stacks into one is missing.
    pub fn to_pytorch<M: Module>(&self, module: &M) -> Result<Self, Error> {
        self.to_twin(module, Naming::Layers)
    }

    /// Converts like [`to_pytorch`](Self::to_pytorch), but for a PyTorch module whose attention, transformer and
    /// recurrent layers have the same fields as burn's, such as a separate `query`. No projections or gates are stacked
    /// into one tensor.
    ///
    /// # Errors
    ///
    /// If two tensors get the same name.
    pub fn to_pytorch_by_field<M: Module>(&self, module: &M) -> Result<Self, Error> {
        self.to_twin(module, Naming::Fields)
    }

    /// Converts PyTorch's `state_dict()` or `named_parameters()` to the names and layout of `module`. This is the
    /// inverse of [`to_pytorch`](Self::to_pytorch) and of `to_pytorch_by_field`.
    ///
    /// The prefixes that PyTorch's wrappers add, such as `module.` and `_orig_mod.`, are taken off at any depth, and so
    /// is a leading `model.` or `state_dict.`, unless the module has such a field. `num_batches_tracked` is dropped, as
    /// is all that a checkpoint has beside its `state_dict`.
    ///
    /// # Errors
    ///
    /// If a name is ambiguous, two tensors get the same name, or a stacked tensor has the wrong shape.
    #[allow(clippy::wrong_self_convention, reason = "the mirror of `to_pytorch`")]
    pub fn from_pytorch<M: Module>(&self, module: &M) -> Result<Self, Error> {
        Ok(from_twin(self, module, &Catalog::of(module))?.0)
    }

    fn to_twin<M: Module>(&self, module: &M, naming: Naming) -> Result<Self, Error> {
        let catalog = Catalog::of(module);
        let (mut rest, mut converted, mut problems) = (self.clone(), Vec::new(), Vec::new());
        for (name, stack) in table_of(module, &catalog, naming)? {
            let paths = stack.iter().flatten().map(|part| &part.place.path);
            if paths.filter_map(|path| rest.remove(path)).count() > 0 {
                match join(&stack, |path| self.get(path).cloned()) {
                    Ok(data) => converted.push((name, data)),
                    Err(problem) => problems.push(format!("`{name}` {problem}")),
                }
            }
        }
        for (name, data) in converted {
            problems.extend(rest.insert(&name, data).map(|_| twice(&name)));
        }
        Error::unless_empty(problems).map(|()| rest)
    }
}

fn twice(name: &str) -> String {
    format!("`{name}` is there under both its names; remove one")
}

/// Converts one PyTorch tensor into the burn module's tensors that it holds, such as an attention layer's query, key
/// and value weights, each with its path. `meaning` says what the tensor's name has matched in the module. A tensor
/// with an unknown name is passed on unconverted.
fn constituents<'a>(
    meaning: Reading<'a>,
    table: &Table<'a>,
    data: &TensorData,
) -> Result<Vec<(&'a str, TensorData)>, String> {
    match meaning {
        Reading::Known(found) => match &found[..] {
            [only] => split(&table[only], data),
            _ => Err(format!("could be `{}`; rename it", found.join("` or `"))),
        },
        Reading::Own(short) | Reading::Unknown(short) => Ok(vec![(short, data.clone())]),
        Reading::Dropped => Ok(Vec::new()),
    }
}

/// Converts the PyTorch tensors `theirs` to the module's names and layout. Also returns the names in `theirs` that
/// match no tensor of the module.
fn from_twin<M: Module>(
    theirs: &NamedTensors,
    module: &M,
    catalog: &Catalog,
) -> Result<(NamedTensors, Vec<String>), Error> {
    let table = table_of(module, catalog, Naming::Any)?;
    let meanings = resolve(theirs.names().collect(), &table, catalog);
    let (mut ours, mut skipped, mut problems) = (NamedTensors::new(), Vec::new(), Vec::new());
    for ((name, data), meaning) in theirs.iter().zip(meanings) {
        if !meaning.has_place() {
            skipped.push(name.clone());
        }
        match constituents(meaning, &table, data) {
            Err(problem) => problems.push(format!("`{name}` {problem}")),
            Ok(tensors) => {
                for (path, data) in tensors {
                    problems.extend(ours.insert(path, data).map(|_| twice(path)));
                }
            }
        }
    }
    Error::unless_empty(problems).map(|()| (ours, skipped))
}

pub(super) fn export<M: Module>(module: &M) -> Result<NamedTensors, Error> {
    // The equivalent PyTorch module has no place for an adapter such as LoRA, so adapters are merged into their
    // weights.
    let module = &module.valid().materialize();
    let catalog = Catalog::of(module);
    let mut all = catalog.export(read(module, |_| true))?;
    for (place, tensor) in catalog.others {
        all.insert(place.path, Transport::default().read(tensor)?);
    }
    all.to_pytorch(module)
}

pub(super) fn import<M: Module>(module: &mut M, state: &NamedTensors) -> Result<Imported, Error> {
    let catalog = Catalog::of(module);
    let (mut given, skipped) = from_twin(state, module, &catalog)?;
    let imported = Imported::new(&catalog, |path| given.contains(path), skipped);
    if imported.loaded.is_empty() {
        // No name has matched. `Catalog::import` is called only for its error, which suggests the nearest known names.
        catalog.import(&given, Needs::Anything)?;
        let problems = vec!["there is nothing to load; give a `state_dict`".to_owned()];
        return Err(Error::Mismatch { problems });
    }
    let own = catalog.positions();
    given.retain(|path, _| own.contains_key(path));
    set(module, &given, Needs::Anything).map(|()| imported)
}
