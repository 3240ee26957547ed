//! PyTorch's names and layout.

use std::collections::HashMap;

use burn::module::Module;
use burn::store::{
    BurnToPyTorchAdapter, ModuleAdapter, ModuleContext, PyTorchToBurnAdapter, bridge,
};
use burn::tensor::TensorData;

use super::NamedTensors;
use super::catalog::{Catalog, Item};
use crate::error::Error;

/// What PyTorch's wrappers put before every name.
const WRAPPER_LEVELS: [&str; 2] = ["module.", "_orig_mod."];

impl NamedTensors {
    /// These parameters, buffers or gradients of `module`, as its PyTorch twin has them: linear
    /// weights are transposed, and a norm's `gamma` and `beta` become `weight` and `bias`.
    ///
    /// The twin's fields must have the same names. Names that `module` lacks stay as they are.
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
    /// If two names become one.
    pub fn to_pytorch<M: Module>(&self, module: &M) -> Result<Self, Error> {
        let catalog = Catalog::of(module);
        let table = catalog.items.iter();
        let table = table.map(|item| (item.place.path.clone(), (pytorch_name(item), item)));
        convert(self.iter().map(|(n, d)| (n.as_str(), d)), &table.collect())
    }

    /// Undoes [`to_pytorch`](Self::to_pytorch), for a `state_dict` or for `named_parameters()`.
    ///
    /// The `module.` and `_orig_mod.` levels that PyTorch's wrappers add are taken off, though not
    /// a field that is really called `module`, and `num_batches_tracked` is dropped.
    ///
    /// # Errors
    ///
    /// If two names become one.
    #[allow(clippy::wrong_self_convention, reason = "the mirror of `to_pytorch`")]
    pub fn from_pytorch<M: Module>(&self, module: &M) -> Result<Self, Error> {
        let catalog = Catalog::of(module);
        let table = catalog.items.iter();
        let table = table.map(|item| (pytorch_name(item), (item.place.path.clone(), item)));
        let table: HashMap<_, _> = table.collect();

        let is_counter = |name: &str| name.rsplit('.').next() == Some("num_batches_tracked");
        let kept = self.iter().map(|(name, data)| (name.as_str(), data));
        let kept = kept.filter(|(name, _)| table.contains_key(*name) || !is_counter(name));
        let (names, values): (Vec<_>, Vec<_>) = kept.unzip();

        // A wrapper adds its level to every name. Take off as many as make the most names known.
        let depths = std::iter::successors(Some(names), |names| strip_level(names));
        let unknown = |names: &Vec<&str>| names.iter().filter(|n| !table.contains_key(**n)).count();
        let names = depths.min_by_key(unknown).unwrap_or_default();
        convert(names.into_iter().zip(values), &table)
    }
}

/// The names without their first level, if that is a wrapper's in all of them.
fn strip_level<'a>(names: &[&'a str]) -> Option<Vec<&'a str>> {
    let first = names.first()?;
    let level = WRAPPER_LEVELS
        .iter()
        .find(|level| first.starts_with(**level))?;
    names.iter().map(|name| name.strip_prefix(level)).collect()
}

fn pytorch_name(item: &Item) -> String {
    let path = &item.place.path;
    let (parents, field) = path.split_at(path.rfind('.').map_or(0, |dot| dot + 1));
    let layer = item.place.containers.last().map_or("", String::as_str);
    let renamed = match (layer, field) {
        // burn-store's adapter does not know these.
        ("Struct:InstanceNorm", "gamma") | ("Struct:PRelu", "alpha") => Some("weight".to_owned()),
        ("Struct:InstanceNorm", "beta") => Some("bias".to_owned()),
        _ => PyTorchToBurnAdapter.get_alternative_param_name(field, layer),
    };
    format!("{parents}{}", renamed.as_deref().unwrap_or(field))
}

/// `data` in the other framework's layout. The change is its own inverse.
fn other_layout(item: &Item, data: &TensorData) -> Result<TensorData, Error> {
    // A column-major `Linear` is saved as PyTorch has it already.
    let is_linear = item
        .place
        .containers
        .last()
        .is_some_and(|c| c == "Struct:Linear");
    if !is_linear || data.rank() != 2 || item.form.saves_transposed() {
        return Ok(data.clone());
    }
    let tensor = bridge::from_data(data.clone(), item.place.path.clone(), None);
    let tensor = BurnToPyTorchAdapter.adapt(tensor, ModuleContext::new(&item.place.containers));
    bridge::into_data(tensor)
        .map_err(|error| Error::format(format!("cannot transpose `{}`: {error}", item.place.path)))
}

fn convert<'a>(
    tensors: impl Iterator<Item = (&'a str, &'a TensorData)>,
    table: &HashMap<String, (String, &Item)>,
) -> Result<NamedTensors, Error> {
    let mut converted = NamedTensors::new();
    let mut problems = Vec::new();
    for (name, data) in tensors {
        let (name, data) = match table.get(name) {
            Some((other_name, item)) => (other_name.as_str(), other_layout(item, data)?),
            None => (name, data.clone()),
        };
        if converted.insert(name, data).is_some() {
            problems.push(format!(
                "`{name}` is there under both its names; remove one"
            ));
        }
    }
    match problems.is_empty() {
        true => Ok(converted),
        false => Err(Error::Mismatch { problems }),
    }
}
