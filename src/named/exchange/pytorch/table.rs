//! `Table`, which maps each tensor name in PyTorch to the tensors of a burn module that the tensor is made of.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::iter::zip;

use burn::module::Module;
use burn::store::{BurnToPyTorchAdapter, ModuleAdapter, ModuleContext, bridge};
use burn::tensor::{DType, Shape, TensorData};
use itertools::Itertools;

use super::names::{Level, Settings, TorchKey, gru, keys, levels, path_below, transformer_layer};
use crate::compat::{norms_come_first, resets_come_first};
use crate::error::Error;
use crate::named::exchange::catalog::Catalog;
use crate::named::exchange::check::reshape_scalar;
use crate::params::Place;
use crate::util::bytes::{concatenate, copy_out};

/// One tensor of the burn module, which in PyTorch is either a whole tensor or a slice of one, as an LSTM's gate is.
#[derive(Clone)]
pub(super) struct Constituent<'a> {
    pub(super) place: &'a Place,
    pub(super) dtype: DType,
    /// The tensor's shape in PyTorch's layout.
    shape: Vec<usize>,
    is_transposed: bool,
    settings: Settings,
}

/// The burn tensors that are concatenated along dimension 0 into one PyTorch tensor, such as an LSTM's four gates.
/// `None` stands for one that the burn module lacks.
pub(super) type Stack<'a> = Vec<Option<Constituent<'a>>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Naming {
    /// Tensors are named as in PyTorch's built-in layers, such as `in_proj_weight`.
    Layers,
    /// Tensors are named after the fields of burn's layers, such as `query.weight`.
    Fields,
    /// Each tensor is listed under every name that it may have in a PyTorch file, for importing.
    Any,
}

pub(super) type Table<'a> = BTreeMap<String, Stack<'a>>;

pub(super) fn table_of<'a>(
    module: &impl Module,
    catalog: &'a Catalog,
    naming: Naming,
) -> Result<Table<'a>, Error> {
    let mut parts = parts(catalog);
    let paths = HashSet::from_iter(catalog.paths());
    let levels = Vec::from_iter(parts.iter().map(|part| levels(part.place, &paths)));
    if naming != Naming::Fields {
        read_settings(module, &mut parts, &levels)?;
    }
    let (mut first, mut others) = (Vec::new(), Vec::new());
    for (part, levels) in parts.iter().zip(&levels) {
        let keys = keys(levels, part.settings);
        let mut keys = keys.into_iter().map(|key| (key, part));
        first.extend(match naming {
            Naming::Fields => keys.next_back(),
            _ => keys.next(),
        });
        others.extend(keys.filter(|_| naming == Naming::Any));
    }
    let (mut table, mut problems) = (stacks(others, &mut Vec::new()), Vec::new());
    table.extend(stacks(first, &mut problems));
    Error::unless_empty(problems).map(|()| table)
}

/// Groups the module's tensors by their PyTorch names. If two tensors claim the same slice of one PyTorch tensor, the
/// conflict is added to `problems` and the name is left out.
fn stacks<'a>(keys: Vec<(TorchKey, &Constituent<'a>)>, problems: &mut Vec<String>) -> Table<'a> {
    let (mut stacks, mut ambiguous) = (Table::new(), HashSet::new());
    for (key, part) in keys {
        let (name, path) = (key.name, &part.place.path);
        let stack = stacks.entry(name.clone()).or_insert(vec![None; key.parts]);
        if stack.len() == key.parts && stack[key.part].is_none() {
            stack[key.part] = Some(part.clone());
        } else if let Some(other) = stack.iter().flatten().next() {
            let other = &other.place.path;
            problems.push(format!(
                "`{other}` and `{path}` are both `{name}` in PyTorch; rename a field"
            ));
            ambiguous.insert(name);
        }
    }
    stacks.retain(|name, _| !ambiguous.contains(name));
    stacks
}

fn parts(catalog: &Catalog) -> Vec<Constituent<'_>> {
    let part = |place, dtype, shape: Shape| Constituent {
        place,
        dtype,
        shape: shape.to_vec(),
        is_transposed: false,
        settings: Settings::default(),
    };
    let floats = catalog.items.iter().map(|item| {
        let mut part = part(&item.place, item.dtype, item.form.saved_shape());
        let is_linear = (item.place.containers.last()).is_some_and(|it| it == "Struct:Linear");
        // A column-major `Linear` is already saved in PyTorch's layout, so it needs no transposing.
        part.is_transposed = is_linear && part.shape.len() == 2 && !item.form.saves_transposed();
        if part.is_transposed {
            part.shape.reverse();
        }
        part
    });
    let others = catalog.others.iter();
    let others = others.map(|(place, tensor)| part(place, tensor.dtype(), tensor.shape()));
    floats.chain(others).collect()
}

/// For each tensor in `parts`, fills in those settings of its layer that affect its conversion to PyTorch. `norm_first`
/// and `reset_after` are read from the module's `Debug` text.
fn read_settings(
    module: &impl Module,
    parts: &mut [Constituent<'_>],
    levels: &[Vec<Level<'_>>],
) -> Result<(), Error> {
    let grus = Vec::from_iter(levels.iter().filter_map(|it| gru(it)).unique());
    let mut resets = match grus.is_empty() {
        true => Vec::new(),
        false => resets_come_first(module),
    };
    if resets.len() < grus.len() && !resets.contains(&true) {
        return Err(Error::config(
            "the module's `Debug` text does not show each of its `Gru` layers, so their `reset_after` \
             is unknown; derive `Debug`, or convert those layers by themselves",
        ));
    }
    // The `Debug` text also shows `Gru` layers in skipped fields. If the counts differ, the layers cannot be matched by
    // order, so all are taken to lack `reset_after` if any does.
    if resets.len() != grus.len() {
        resets = vec![resets.contains(&true); grus.len()];
    }
    let layers = levels.iter().filter_map(|it| transformer_layer(it));
    let layers = Vec::from_iter(layers.unique());
    let norm_first = match layers.is_empty() {
        true => Vec::new(),
        false => norms_come_first(module),
    };
    if norm_first.len() != layers.len() {
        return Err(Error::config(
            "the module's `Debug` text does not show each of its transformer layers once, so their \
             `norm_first` is unknown; derive `Debug`, or convert those layers by themselves",
        ));
    }
    let resets_first: HashMap<_, _> = zip(grus, resets).collect();
    let norm_first: HashMap<_, _> = zip(layers, norm_first).collect();
    let widths = parts.iter().map(|part| part.shape.last().copied());
    let widths: HashMap<_, _> = zip(parts.iter().map(|part| &part.place.path), widths).collect();
    for (part, levels) in zip(parts, levels) {
        let layer = part.place.names.len().saturating_sub(2);
        let width = |weight| widths.get(&path_below(part.place, layer, weight));
        part.settings = Settings {
            norm_first: transformer_layer(levels).is_some_and(|layer| norm_first[layer]),
            has_other_context: width("query.weight") != width("key.weight"),
            resets_first: gru(levels).is_some_and(|gru| resets_first[gru]),
        };
    }
    Ok(())
}

impl Constituent<'_> {
    /// Converts `data` from burn's layout to PyTorch's, or back: the conversion is its own inverse.
    fn other_layout(&self, data: TensorData) -> Result<TensorData, String> {
        if let Some(scalar) = reshape_scalar(&data, &self.shape) {
            return Ok(scalar);
        }
        if !self.is_transposed || data.rank() != 2 {
            return Ok(data);
        }
        let tensor = bridge::from_data(data, self.place.path.clone(), None);
        let tensor = BurnToPyTorchAdapter.adapt(tensor, ModuleContext::new(&self.place.containers));
        bridge::into_data(tensor).map_err(|error| format!("cannot be transposed: {error}"))
    }
}

pub(super) fn complete<'s, 'a>(stack: &'s Stack<'a>) -> Result<Vec<&'s Constituent<'a>>, String> {
    // Stacked gates are meant for PyTorch's built-in GRU, which always applies its reset gate after the matrix product.
    // With the weights of a burn `Gru` that applies it before, it would compute something else.
    let resets_first = |part: &Constituent<'_>| part.settings.resets_first;
    if stack.len() > 1 && stack.iter().flatten().any(resets_first) {
        return Err("belongs to a `Gru` without `reset_after`, and PyTorch has no such layer; build it `with_reset_after(true)`".to_owned());
    }
    let parts = Vec::from_iter(stack.iter().flatten());
    let problem = if parts.len() < stack.len() {
        "has a part that the module lacks, such as the forget gate of an LSTM with `input_forget`; \
         PyTorch has no such layer"
    } else if !parts.iter().map(|part| &part.shape).all_equal() {
        "has parts of unequal shapes, which PyTorch's layer cannot hold; use the names of \
         `to_pytorch_by_field`"
    } else {
        return Ok(parts);
    };
    Err(problem.to_owned())
}

/// Builds one PyTorch tensor by concatenating the burn tensors that `stack` lists, each in PyTorch's layout. `take`
/// returns the module's tensor at a path.
pub(super) fn join(
    stack: &Stack<'_>,
    mut take: impl FnMut(&str) -> Option<TensorData>,
) -> Result<TensorData, String> {
    let parts = complete(stack)?;
    let mut values = Vec::new();
    for part in &parts {
        let path = &part.place.path;
        let data = take(path).ok_or_else(|| {
            format!(
                "also needs `{path}`; give it, or use `export_pytorch` or `to_pytorch_by_field`"
            )
        })?;
        values.push(part.other_layout(data)?);
    }
    if values.len() == 1 {
        return Ok(values.remove(0));
    }
    let dtype = values[0].dtype();
    let fits = |it: &TensorData| it.shape().as_slice() == parts[0].shape && it.dtype() == dtype;
    if !values.iter().all(fits) {
        return Err("needs parts of one type, with the shapes that the module has".to_owned());
    }
    Ok(concatenate(&values, stacked_shape(&parts)))
}

/// Splits the PyTorch tensor `data` into the module's tensors that `stack` lists, each with its path.
pub(super) fn split<'a>(
    stack: &Stack<'a>,
    data: &TensorData,
) -> Result<Vec<(&'a str, TensorData)>, String> {
    let parts = complete(stack)?;
    if let [part] = parts[..] {
        return Ok(vec![(&part.place.path, part.other_layout(data.clone())?)]);
    }
    let (given, expected) = (data.shape().as_slice(), stacked_shape(&parts));
    if given != expected {
        return Err(format!("has shape {given:?}, not {expected:?}"));
    }
    if !data.dtype().is_float() {
        return Err(format!("has type {:?}; give floats", data.dtype()));
    }
    let cut = |(at, part): (usize, &&Constituent<'a>)| {
        let data = copy_out(
            data,
            at * data.num_elements() / parts.len(),
            part.shape.clone(),
        );
        Ok((part.place.path.as_str(), part.other_layout(data)?))
    };
    parts.iter().enumerate().map(cut).collect()
}

/// Returns the shape of the PyTorch tensor that concatenates `parts` along dimension 0. They must all have one shape.
pub(super) fn stacked_shape(parts: &[&Constituent<'_>]) -> Vec<usize> {
    let mut shape = parts[0].shape.clone();
    shape[0] *= parts.len();
    shape
}
