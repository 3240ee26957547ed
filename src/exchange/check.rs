//! Checking named values against a module, all of them before any is used.

use std::collections::HashMap;

use burn::tensor::TensorData;

use super::NamedTensors;
use super::catalog::{Catalog, Item, Kind};
use crate::error::{Error, PROBLEMS_SHOWN};
use crate::params::Values;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Needs {
    AllParameters,
    SomeParameters,
    Gradients,
}

impl Catalog {
    /// `values` on the module's device, by entry.
    pub(super) fn import(&self, values: &NamedTensors, needs: Needs) -> Result<Values, Error> {
        let by_name = self.items.iter().enumerate();
        let by_name: HashMap<_, _> = by_name.map(|(at, i)| (&*i.place.path, at)).collect();
        let mut problems = Vec::new();
        let mut accepted = vec![None; self.items.len()];
        for (name, data) in values {
            let checked = match by_name.get(name.as_str()) {
                Some(&at) => fit(&self.items[at], data, needs).map(|d| accepted[at] = Some(d)),
                // The search for a near name takes time, so it is made only where it will be read.
                None if problems.len() >= PROBLEMS_SHOWN => Err("is unknown".to_owned()),
                None => Err(self.unknown(name, &by_name)),
            };
            problems.extend(checked.err().map(|problem| format!("`{name}` {problem}")));
        }
        if needs == Needs::AllParameters {
            let wanted = self
                .items
                .iter()
                .filter(|item| item.kind == Kind::Parameter);
            let missing = wanted.filter(|item| !values.contains(&item.place.path));
            problems.extend(missing.map(|item| {
                let name = &item.place.path;
                format!("`{name}` is missing; give it, or use `set_some_parameters`")
            }));
        } else if needs == Needs::SomeParameters {
            problems.extend(self.left_behind(values));
        }
        if !problems.is_empty() {
            return Err(Error::Mismatch { problems });
        }
        let load = |(item, data): (&Item, Option<_>)| Some(item.form.load(data?));
        Ok(self.items.iter().zip(accepted).map(load).collect())
    }

    /// The clones of a parameter in `values` that are not in it, and would come untied.
    fn left_behind(&self, values: &NamedTensors) -> impl Iterator<Item = String> {
        let parameters = || {
            self.items
                .iter()
                .filter(|item| item.kind == Kind::Parameter)
        };
        let is_given = |item: &&Item| values.contains(&item.place.path);
        let given: HashMap<_, _> = parameters().filter(is_given).map(|i| (i.id, i)).collect();
        parameters()
            .filter(move |item| !is_given(item))
            .filter_map(move |item| {
                let (named, twin) = (&given.get(&item.id)?.place.path, &item.place.path);
                Some(format!(
                    "`{named}` and `{twin}` are clones of one parameter; give both, or neither"
                ))
            })
    }

    fn unknown(&self, name: &str, by_name: &HashMap<&str, usize>) -> String {
        // No real name is longer, and the search would take time in proportion.
        let name = &name[..name.floor_char_boundary(256)];
        let known = || self.items.iter().map(|item| item.place.path.as_str());
        let mut splits = name
            .match_indices('.')
            .map(|(dot, _)| name.split_at(dot + 1));
        let (nearest, prefix) = match splits.find(|(_, rest)| by_name.contains_key(rest)) {
            Some((prefix, rest)) => (Some(rest), format!(", without the prefix `{prefix}`")),
            None => (
                known().min_by_key(|known| strsim::levenshtein(name, known)),
                String::new(),
            ),
        };
        let Some(nearest) = nearest else {
            return "is unknown; the module has no parameters".to_owned();
        };
        let hint = match name.starts_with("module.") {
            true => " (names from PyTorch go through `from_pytorch` first)",
            false => "",
        };
        format!("is unknown; the nearest known name is `{nearest}`{prefix}{hint}")
    }
}

/// `data` in the type of `item`, or what is wrong with it.
fn fit(item: &Item, data: &TensorData, needs: Needs) -> Result<TensorData, String> {
    match item.kind {
        Kind::Frozen => return Err("is frozen; remove it, or unfreeze it first".to_owned()),
        Kind::Buffer if needs == Needs::Gradients => {
            return Err("is a running statistic, which has no gradient; remove it".to_owned());
        }
        _ => {}
    }
    let expected = item.form.saved_shape();
    if *data.shape() != expected {
        let (given, expected) = (data.shape().as_slice(), expected.as_slice());
        let hint = match given.iter().rev().eq(expected) {
            true => "; if it comes from PyTorch, convert it with `from_pytorch`",
            false => "",
        };
        return Err(format!("has shape {given:?}, not {expected:?}{hint}"));
    }
    if !data.dtype().is_float() {
        return Err(format!("has type {:?}; give floats", data.dtype()));
    }
    let is_finite = |data: &TensorData| data.iter::<f64>().all(f64::is_finite);
    if !is_finite(data) {
        return Err("holds NaN or infinite values; its source may have diverged".to_owned());
    }
    let converted = data.clone().convert_dtype(item.dtype);
    if data.dtype() != item.dtype && !is_finite(&converted) {
        return Err(format!("holds values too large for {:?}", item.dtype));
    }
    Ok(converted)
}
