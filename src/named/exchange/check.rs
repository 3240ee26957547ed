//! Checks named values against a module. All values are checked before any is used.

use std::collections::HashMap;

use burn::tensor::{Shape, TensorData};
use strsim::levenshtein;

use super::NamedTensors;
use super::catalog::{Catalog, Category, Listed};
use crate::error::{Error, PROBLEMS_SHOWN};
use crate::params::Values;
use crate::util::bytes::copy_out;
use crate::util::panics::catch;
use crate::util::tensor::AnyTensor;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Needs {
    AllParameters,
    SomeParameters,
    Gradients,
    /// Any subset of the module's tensors may be given, including frozen parameters.
    Anything,
}

/// Imported values that have passed every check and been moved to the module's device.
pub(super) struct Accepted {
    /// The new value of each float tensor of the module, in the order of visiting. `None` where no value was given.
    pub(super) floats: Values,
    /// The new value of each int and bool parameter, in the order of `Catalog::others`. `None` where no value was
    /// given.
    pub(super) others: Vec<Option<AnyTensor>>,
}

impl Catalog {
    pub(super) fn import(&self, values: &NamedTensors, needs: Needs) -> Result<Accepted, Error> {
        let (positions, mut problems) = (self.positions(), Vec::new());
        let mut accepted = vec![None; self.items.len() + self.others.len()];
        for (name, data) in values {
            let checked = match positions.get(name.as_str()) {
                Some(&at) => self.fit(at, data, needs).map(|data| (at, data)),
                // Searching for the nearest known name is slow, so it is skipped for problems that will not be shown.
                None if problems.len() >= PROBLEMS_SHOWN => Err("is unknown".to_owned()),
                None => Err(unknown(name, &Vec::from_iter(self.paths()))),
            };
            match checked {
                Ok((at, data)) => accepted[at] = Some(data),
                Err(problem) => problems.push(format!("`{name}` {problem}")),
            }
        }
        let (given, missing): (Vec<_>, Vec<_>) =
            (self.parameters()).partition(|item| values.contains(&item.place.path));
        if needs == Needs::AllParameters {
            problems.extend(missing.iter().map(|item| {
                let name = &item.place.path;
                format!("`{name}` is missing; give it, or use `set_some_parameters`")
            }));
        } else if needs != Needs::Gradients {
            problems.extend(left_behind(&given, &missing));
        }
        Error::unless_empty(problems)?;
        let others = self.others.iter().zip(accepted.split_off(self.items.len()));
        let upload = |((_, old), data): (&(_, AnyTensor), Option<_>)| {
            Some(AnyTensor::from_data(data?, &old.device().without_autodiff()).reshape(old.shape()))
        };
        let load = |(item, data): (&Listed, Option<_>)| Some(item.form.load(data?));
        Ok(Accepted {
            floats: self.items.iter().zip(accepted).map(load).collect(),
            others: others.map(upload).collect(),
        })
    }

    /// Checks that `data` can replace the module's tensor at index `at` (floats first, then ints and bools), and
    /// converts it to that tensor's type. The error says what is wrong with `data`.
    pub(super) fn fit(
        &self,
        at: usize,
        data: &TensorData,
        needs: Needs,
    ) -> Result<TensorData, String> {
        match self.items.get(at) {
            Some(item) => fit(item, data, needs),
            None => fit_whole_numbers(&self.others[at - self.items.len()].1, data, needs),
        }
    }
}

/// Returns the message for a `name` that is not among the `known`, with the nearest known name as a suggestion.
pub(super) fn unknown(name: &str, known: &[&str]) -> String {
    // The name is cut to 256 bytes, since no real name is longer and the search takes time in proportion to length.
    let name = &name[..name.floor_char_boundary(256)];
    let mut splits = (name.match_indices('.')).map(|(dot, _)| name.split_at(dot + 1));
    let nearest = match splits.find(|(_, rest)| known.contains(rest)) {
        Some((prefix, rest)) => format!("`{rest}`, without the prefix `{prefix}`"),
        None => match known.iter().min_by_key(|known| levenshtein(name, known)) {
            Some(nearest) => format!("`{nearest}`"),
            None => return "is unknown; the module has no parameters".to_owned(),
        },
    };
    let hint = match name.starts_with("module.") {
        true => " (names from PyTorch go through `from_pytorch` first)",
        false => "",
    };
    format!("is unknown; the nearest known name is {nearest}{hint}")
}

/// Returns an error message for each `missing` parameter that is tied to a `given` one by having the same id. Setting
/// only one would untie them.
fn left_behind(given: &[&Listed], missing: &[&Listed]) -> Vec<String> {
    let given: HashMap<_, _> = given.iter().map(|item| (item.id, item)).collect();
    let problem = |item: &&Listed| {
        let (named, twin) = (&given.get(&item.id)?.place.path, &item.place.path);
        Some(format!(
            "`{named}` and `{twin}` are clones of one parameter; give both, or neither"
        ))
    };
    missing.iter().filter_map(problem).collect()
}

/// Checks `data` against the float tensor `item`, and converts it to `item`'s type. The error says what is wrong.
fn fit(item: &Listed, data: &TensorData, needs: Needs) -> Result<TensorData, String> {
    match item.kind {
        _ if !item.dtype.is_float() => return Err("is quantized; dequantize it first".to_owned()),
        Category::Frozen if needs != Needs::Anything => {
            return Err("is frozen; remove it, or unfreeze it first".to_owned());
        }
        Category::Buffer if needs == Needs::Gradients => {
            return Err("is a running statistic, which has no gradient; remove it".to_owned());
        }
        _ => {}
    }
    let data = &shaped(data, item.form.saved_shape())?;
    if !data.dtype().is_float() {
        return Err(format!("has type {:?}; give floats", data.dtype()));
    }
    if !is_finite(data) {
        return Err("holds NaN or infinite values; its source may have diverged".to_owned());
    }
    let converted = data.clone().convert_dtype(item.dtype);
    if data.dtype() != item.dtype && !is_finite(&converted) {
        return Err(format!("holds values too large for {:?}", item.dtype));
    }
    Ok(converted)
}

pub(super) fn is_finite(data: &TensorData) -> bool {
    data.iter::<f64>().all(f64::is_finite)
}

/// Checks `data` against the int or bool parameter `old`, and converts it to `old`'s type if no value changes.
fn fit_whole_numbers(
    old: &AnyTensor,
    data: &TensorData,
    needs: Needs,
) -> Result<TensorData, String> {
    if needs == Needs::Gradients {
        return Err("holds no floats, so it has no gradient; remove it".to_owned());
    }
    let (data, dtype) = (shaped(data, old.shape())?, old.dtype());
    if !(data.dtype().is_int() || data.dtype().is_uint() || data.dtype().is_bool()) {
        return Err(format!("has type {:?}; give {dtype:?}", data.dtype()));
    }
    let converted = catch(|| data.clone().convert_dtype(dtype)).ok();
    let is_same = |converted: &TensorData| converted.iter::<f64>().eq(data.iter::<f64>());
    (converted.filter(is_same)).ok_or_else(|| format!("holds values that do not fit {dtype:?}"))
}

/// Returns `data` if it has the `expected` shape, or is a scalar that can be reshaped to it.
fn shaped(data: &TensorData, expected: Shape) -> Result<TensorData, String> {
    let (given, wanted) = (data.shape().as_slice(), expected.as_slice());
    if given == wanted {
        return Ok(data.clone());
    }
    if let Some(scalar) = reshape_scalar(data, wanted) {
        return Ok(scalar);
    }
    let hint = match given.iter().rev().eq(wanted) {
        true => "; if it comes from PyTorch, convert it with `from_pytorch`",
        false => "",
    };
    Err(format!("has shape {given:?}, not {wanted:?}{hint}"))
}

/// Reshapes `data` to `shape` if `data` has no dimensions and `shape` has one element. burn has no tensor without
/// dimensions, so it keeps PyTorch's scalars in tensors of one element.
pub(super) fn reshape_scalar(data: &TensorData, shape: &[usize]) -> Option<TensorData> {
    let fits = data.rank() == 0 && shape.iter().product::<usize>() == 1;
    fits.then(|| copy_out(data, 0, shape.to_vec()))
}
