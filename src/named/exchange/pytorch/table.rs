//! `Table`, which maps each tensor name in PyTorch to the tensors of a burn module that the tensor is made of.

use std::collections::{BTreeMap, HashMap, HashSet};

use burn::module::Module;
use burn::store::{BurnToPyTorchAdapter, ModuleAdapter, ModuleContext, bridge};
use burn::tensor::{DType, TensorData};

use super::names::{Level, Settings, TorchKey, gru, keys, levels, path_below, transformer_layer};
use crate::compat::{norms_come_first, resets_come_first};
use crate::error::Error;
use crate::named::exchange::catalog::Catalog;
use crate::named::exchange::check::reshape_scalar;
use crate::params::Place;
use crate::util::bytes::concat;

/// One tensor of the burn module, as a part or the whole of a PyTorch tensor.
#[derive(Clone)]
pub(super) struct Constituent<'a> {
    pub(super) place: &'a Place,
    pub(super) dtype: DType,
    /// The tensor's shape in PyTorch's layout.
    shape: Vec<usize>,
    is_transposed: bool,
    settings: Settings,
}

/// The burn tensors that make up one PyTorch tensor, along its first dimension. `None` is a part that the module lacks.
pub(super) type Stack<'a> = Vec<Option<Constituent<'a>>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Naming {
    /// The names of PyTorch's own layers.
    Layers,
    /// The names of burn's fields.
    Fields,
    /// Every name that a file may have.
    Any,
}

pub(super) struct Table<'a>(pub(super) BTreeMap<String, Stack<'a>>);

impl<'a> Table<'a> {
    pub(super) fn new(
        module: &impl Module,
        catalog: &'a Catalog,
        naming: Naming,
    ) -> Result<Self, Error> {
        let mut parts = parts(catalog);
        let paths = HashSet::from_iter(catalog.paths());
        let levels = Vec::from_iter(parts.iter().map(|part| levels(part.place, &paths)));
        if naming != Naming::Fields {
            read_settings(module, &mut parts, &levels)?;
        }
        let (mut first, mut others) = (Vec::new(), Vec::new());
        for (part, levels) in parts.iter().zip(&levels) {
            let mut keys = keys(levels, part.settings)
                .into_iter()
                .map(|key| (key, part));
            first.extend(match naming {
                Naming::Fields => keys.next_back(),
                _ => keys.next(),
            });
            others.extend(keys.filter(|_| naming == Naming::Any));
        }
        let (mut table, mut problems) = (stacks(others, &mut Vec::new()), Vec::new());
        table.extend(stacks(first, &mut problems));
        Error::unless_empty(problems).map(|()| Self(table))
    }
}

/// Groups the module's tensors by their PyTorch names. If two tensors claim the same part of a name, the conflict is
/// added to `problems` and the name is left out.
fn stacks<'a>(
    keys: Vec<(TorchKey, &Constituent<'a>)>,
    problems: &mut Vec<String>,
) -> BTreeMap<String, Stack<'a>> {
    let (mut stacks, mut ambiguous) = (BTreeMap::<_, Stack<'a>>::new(), Vec::new());
    for (key, part) in keys {
        let stack = stacks
            .entry(key.name.clone())
            .or_insert(vec![None; key.parts]);
        if stack.len() == key.parts && stack[key.part].is_none() {
            stack[key.part] = Some(part.clone());
            continue;
        }
        let other = stack
            .iter()
            .flatten()
            .next()
            .map_or("", |other| &other.place.path);
        let (name, path) = (key.name, &part.place.path);
        problems.push(format!(
            "`{other}` and `{path}` are both `{name}` in PyTorch; rename a field"
        ));
        ambiguous.push(name);
    }
    ambiguous.iter().for_each(|name| drop(stacks.remove(name)));
    stacks
}

fn parts(catalog: &Catalog) -> Vec<Constituent<'_>> {
    let floats = catalog.items.iter().map(|item| {
        let mut shape = item.form.saved_shape().to_vec();
        let is_linear = item
            .place
            .containers
            .last()
            .is_some_and(|c| c == "Struct:Linear");
        // A column-major `Linear` is already saved in PyTorch's layout, so it needs no transposing.
        let is_transposed = is_linear && shape.len() == 2 && !item.form.saves_transposed();
        if is_transposed {
            shape.reverse();
        }
        Constituent {
            place: &item.place,
            dtype: item.dtype,
            shape,
            is_transposed,
            settings: Settings::default(),
        }
    });
    let others = catalog.others.iter().map(|(place, tensor)| Constituent {
        place,
        dtype: tensor.dtype(),
        shape: tensor.shape().to_vec(),
        is_transposed: false,
        settings: Settings::default(),
    });
    floats.chain(others).collect()
}

/// Fills in the `settings` of each of `parts`. `norm_first` and `reset_after` are read from the module's `Debug` text.
fn read_settings(
    module: &impl Module,
    parts: &mut [Constituent<'_>],
    levels: &[Vec<Level<'_>>],
) -> Result<(), Error> {
    let (mut layers, mut grus) = (HashMap::new(), HashMap::new());
    for levels in levels {
        for (known, layer) in [
            (&mut layers, transformer_layer(levels)),
            (&mut grus, gru(levels)),
        ] {
            let count = known.len();
            if let Some(layer) = layer {
                known.entry(layer).or_insert(count);
            }
        }
    }
    let resets = match grus.is_empty() {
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
    // order, so all count as resetting first if any does.
    let resets_first = |index: usize| match resets.len() == grus.len() {
        true => resets[index],
        false => resets.contains(&true),
    };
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
    let widths: HashMap<_, _> = parts
        .iter()
        .map(|part| (&*part.place.path, part.shape.last().copied()))
        .collect();
    for (part, levels) in parts.iter_mut().zip(levels) {
        let layer = part.place.names.len().saturating_sub(2);
        let width = |weight| widths.get(&*path_below(part.place, layer, weight));
        part.settings = Settings {
            norm_first: transformer_layer(levels).is_some_and(|layer| norm_first[layers[layer]]),
            has_other_context: width("query.weight") != width("key.weight"),
            resets_first: gru(levels).is_some_and(|gru| resets_first(grus[gru])),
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
        let Place {
            path, containers, ..
        } = self.place;
        let tensor = bridge::from_data(data, path.clone(), None);
        let tensor = BurnToPyTorchAdapter.adapt(tensor, ModuleContext::new(containers));
        bridge::into_data(tensor).map_err(|error| format!("cannot be transposed: {error}"))
    }
}

pub(super) fn complete<'s, 'a>(stack: &'s Stack<'a>) -> Result<Vec<&'s Constituent<'a>>, String> {
    // Stacked gates are meant for PyTorch's built-in GRU, which always resets after the matrix product. With the
    // weights of a `Gru` that resets first, it would compute something else.
    let resets_first = |part: &Constituent<'_>| part.settings.resets_first;
    if stack.len() > 1 && stack.iter().flatten().any(resets_first) {
        return Err("belongs to a `Gru` without `reset_after`, and PyTorch has no such layer; build it `with_reset_after(true)`".to_owned());
    }
    let parts = stack.iter().map(Option::as_ref).collect::<Option<Vec<_>>>();
    if parts
        .iter()
        .flat_map(|all| all.windows(2))
        .any(|pair| pair[0].shape != pair[1].shape)
    {
        return Err(
            "has parts of unequal shapes, which PyTorch's layer cannot hold; use the names of \
                    `to_pytorch_by_field`"
                .to_owned(),
        );
    }
    parts.ok_or_else(|| {
        "has a part that the module lacks, such as the forget gate of an LSTM with `input_forget`; \
         PyTorch has no such layer"
            .to_owned()
    })
}

/// Builds the PyTorch tensor for `stack`. `take` returns the module's tensor at a path.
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
    let fits = |(data, part): (&TensorData, &&Constituent<'_>)| {
        data.shape().as_slice() == part.shape && data.dtype() == dtype
    };
    if !values.iter().zip(&parts).all(fits) {
        return Err("needs parts of one type, with the shapes that the module has".to_owned());
    }
    let bytes = Vec::from_iter(values.iter().map(TensorData::as_bytes)).concat();
    Ok(TensorData::from_bytes_vec(
        bytes,
        stacked_shape(&parts),
        dtype,
    ))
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
    let mut rest = data.as_bytes();
    let cut = |part: &Constituent<'a>| {
        let bytes;
        (bytes, rest) = rest.split_at(part.shape.iter().product::<usize>() * data.dtype().size());
        let data = TensorData::from_bytes(concat(&[bytes]), part.shape.clone(), data.dtype());
        Ok((part.place.path.as_str(), part.other_layout(data)?))
    };
    parts.into_iter().map(cut).collect()
}

/// Returns the shape of `parts` once they are concatenated along their first dimension.
pub(super) fn stacked_shape(parts: &[&Constituent<'_>]) -> Vec<usize> {
    let mut shape = parts[0].shape.clone();
    shape[0] = parts.iter().map(|part| part.shape[0]).sum();
    shape
}
