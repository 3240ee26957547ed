//! Imports and exports PyTorch checkpoints one tensor at a time, for a sharded model that no device holds whole. The
//! functions take an `outline` of the model, and use only its structure and shapes, never its values.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::iter::zip;
use std::path::Path;

use burn::module::Module;
use burn::tensor::{DType, FloatDType, TensorData};

use super::table::{Naming, complete, join, stacked_shape, table_of};
use super::wrappers::{Reading, resolve};
use super::{Imported, constituents, twice};
use crate::error::{Error, PROBLEMS_SHOWN};
use crate::named::exchange::catalog::Catalog;
use crate::named::exchange::check::{self, Needs};
use crate::named::exchange::format::portable;
use crate::named::exchange::named::renamed;
use crate::named::exchange::{load, stored};
use crate::params::visited_tensors;
use crate::util::file::NewFile;

/// The most burn tensors that PyTorch stacks into one tensor: the four gates of an LSTM.
const MOST_STACKED: usize = 4;

/// A function that returns the new name of a file's tensor, or `None` to leave the tensor out.
type Rename<'a> = &'a dyn Fn(&str) -> Option<String>;

const LEAVE_OUT: &str = "if the model is to keep its own, leave it out with `import_pytorch_with`";

/// Reads the checkpoint at `path` one tensor at a time. For each one that matches a tensor of the model, calls `put`
/// with that tensor's path and the value, laid out as burn saves it. `outline` is the model, of which only the
/// structure and shapes are used.
pub(crate) fn import_each<M: Module>(
    outline: &M,
    path: &Path,
    rename: Rename<'_>,
    mut put: impl FnMut(&str, TensorData) -> Result<(), Error>,
) -> Result<Imported, Error> {
    let (catalog, stored) = (Catalog::of(outline), renamed(load::open(path)?, rename)?);
    let table = table_of(outline, &catalog, Naming::Any)?;
    let names = Vec::from_iter(stored.keys().map(String::as_str));
    let meanings = resolve(names.clone(), &table, &catalog);
    let known = meanings.iter().filter(|it| it.has_place()).count();
    let unknown = zip(names, &meanings).filter(|(_, it)| matches!(it, Reading::Unknown(_)));
    if known == 0 || unknown.clone().count() > known {
        let names = Vec::from_iter(table.keys().map(String::as_str));
        let mut problems = vec![format!(
            "the model has a place for only {known} of the file's {} tensors; give a `state_dict` of this model, or rename \
             the others or leave them out with `import_pytorch_with`",
            stored.len()
        )];
        let nearest = |(name, _)| format!("`{name}` {}", check::unknown(name, &names));
        problems.extend(unknown.take(PROBLEMS_SHOWN - 1).map(nearest));
        return Err(Error::Mismatch { problems });
    }
    let (tensors, positions) = (visited_tensors(outline), catalog.positions());
    let largest = tensors.iter().map(|it| it.tensor.len()).max().unwrap_or(0);
    let (mut given, mut skipped, mut problems) = (HashSet::new(), Vec::new(), Vec::new());
    for ((name, tensor), meaning) in stored.iter().zip(meanings) {
        if !meaning.has_place() {
            skipped.push(name.clone());
            continue;
        }
        if tensor.shape.iter().copied().fold(1, usize::saturating_mul) > MOST_STACKED * largest {
            problems.push(format!(
                "`{name}` has shape {:?}, which fits no tensor of the model; {LEAVE_OUT}",
                tensor.shape
            ));
            continue;
        }
        let tensors = constituents(meaning, &table, &(tensor.read)()?);
        let tensors =
            tensors.map_err(|problem| problems.push(format!("`{name}` {problem}; {LEAVE_OUT}")));
        for (path, data) in tensors.into_iter().flatten() {
            problems.extend((!given.insert(path)).then(|| twice(path)));
            match catalog.fit(positions[path], &data, Needs::Anything) {
                Ok(data) if problems.is_empty() => put(path, data)?,
                Ok(_) => {}
                Err(problem) => problems.push(format!("`{path}` {problem}; {LEAVE_OUT}")),
            }
        }
    }
    Error::unless_empty(problems)?;
    Ok(Imported::new(&catalog, |it| given.contains(it), skipped))
}

/// Writes the PyTorch `state_dict` of a model as safetensors to `file`, with floats converted to `float_type` if
/// that is given. `outline` supplies only the model's structure and shapes, and `get` returns the values of the tensor
/// at a path, laid out as burn saves it.
pub(crate) fn export_each<M: Module>(
    outline: &M,
    float_type: Option<FloatDType>,
    rename: Rename<'_>,
    mut get: impl FnMut(&str) -> Result<TensorData, Error>,
    file: &mut NewFile,
) -> Result<(), Error> {
    let catalog = Catalog::of(outline);
    let unfit = |name: &str, problem| Error::Mismatch {
        problems: vec![format!("`{name}` {problem}")],
    };
    let table = renamed(table_of(outline, &catalog, Naming::Layers)?, rename)?;
    let mut forms = Vec::new();
    for (name, stack) in &table {
        let parts = complete(stack).map_err(|problem| unfit(name, problem))?;
        let own = portable(parts[0].dtype);
        let dtype = float_type
            .filter(|_| own.is_float())
            .map_or(own, DType::from);
        forms.push((name.as_str(), dtype, stacked_shape(&parts)));
    }
    let joined = |name: &str, dtype: DType| {
        let stack = &table[name];
        let mut parts = HashMap::new();
        for part in stack.iter().flatten() {
            parts.insert(part.place.path.as_str(), get(&part.place.path)?);
        }
        let data =
            join(stack, |path| parts.remove(path)).map_err(|problem| unfit(name, problem))?;
        let may_overflow = dtype.is_float() && dtype != data.dtype() && check::is_finite(&data);
        let data = data.convert_dtype(dtype);
        if may_overflow && !check::is_finite(&data) {
            let problem = format!("holds values too large for {dtype:?}; export it in bf16 or f32");
            return Err(unfit(name, problem));
        }
        Ok(Cow::Owned(data))
    };
    stored::write(forms, joined, |bytes| file.write(bytes))
}
