//! Imports and exports PyTorch checkpoints one tensor at a time, for a sharded model that no device holds whole. The
//! functions take an `outline` of the model, and use only its structure and shapes, never its values.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use burn::module::Module;
use burn::tensor::{DType, FloatDType, TensorData};

use super::table::{Naming, Table, complete, join, stacked_shape};
use super::wrappers::{Reading, resolve};
use super::{Imported, constituents, twice};
use crate::error::{Error, PROBLEMS_SHOWN};
use crate::named::exchange::catalog::Catalog;
use crate::named::exchange::check::{self, Needs};
use crate::named::exchange::format::portable;
use crate::named::exchange::{load, stored};
use crate::params::visited_tensors;

/// The most burn tensors that PyTorch stacks into one tensor: the four gates of an LSTM.
const MOST_STACKED: usize = 4;

/// A function that returns the new name of a file's tensor, or `None` to leave the tensor out.
type Rename<'a> = &'a dyn Fn(&str) -> Option<String>;

const LEAVE_OUT: &str = "if the model is to keep its own, leave it out with `import_pytorch_with`";

/// Applies `rename` to the keys of `all`, and drops the entries that it leaves out. Fails if two get the same name.
fn renamed<T>(all: BTreeMap<String, T>, rename: Rename<'_>) -> Result<BTreeMap<String, T>, Error> {
    let (mut kept, mut problems) = (BTreeMap::new(), Vec::new());
    for (old, value) in all {
        if let Some(new) = rename(&old)
            && kept.insert(new.clone(), value).is_some()
        {
            problems.push(format!("`{old}` and another tensor are both renamed to `{new}`; give each a name of its own"));
        }
    }
    Error::unless_empty(problems).map(|()| kept)
}

/// Reads the checkpoint at `path` one tensor at a time. Calls `put` with the path and the value, in the layout of
/// burn's records, of each tensor that the model `outline` has a place for.
pub(crate) fn import_each<M: Module>(
    outline: &M,
    path: &Path,
    rename: Rename<'_>,
    mut put: impl FnMut(&str, TensorData) -> Result<(), Error>,
) -> Result<Imported, Error> {
    let (catalog, stored) = (Catalog::of(outline), renamed(load::open(path)?, rename)?);
    let (table, positions) = (
        Table::new(outline, &catalog, Naming::Any)?,
        HashMap::<_, _>::from_iter(catalog.paths().zip(0..)),
    );
    let meanings = resolve(&Vec::from_iter(stored.keys().map(String::as_str)), &table);
    let is_known = |meaning: &Reading<'_>| meaning.is_among(|path| positions.contains_key(path));
    let known = meanings.iter().filter(|meaning| is_known(meaning)).count();
    let unknown = stored.keys().zip(&meanings);
    let unknown =
        unknown.filter(|(_, meaning)| !is_known(meaning) && !matches!(meaning, Reading::Dropped));
    if known == 0 || unknown.clone().count() > known {
        let names = HashMap::from_iter(table.0.keys().map(String::as_str).zip(0..));
        let mut problems = vec![format!(
            "the model has a place for only {known} of the file's {} tensors; give a `state_dict` of this model, or rename \
             the others or leave them out with `import_pytorch_with`",
            stored.len()
        )];
        let nearest =
            |(name, _): (&String, _)| format!("`{name}` {}", check::unknown(name, &names));
        problems.extend(unknown.take(PROBLEMS_SHOWN - 1).map(nearest));
        return Err(Error::Mismatch { problems });
    }
    let lens = visited_tensors(outline)
        .into_iter()
        .map(|found| found.tensor.len());
    let largest = lens.max().unwrap_or(0);
    let (mut given, mut skipped, mut problems) = (HashSet::new(), Vec::new(), Vec::new());
    for ((name, tensor), meaning) in stored.iter().zip(meanings) {
        if !is_known(&meaning) {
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
    let (loaded, missing) = catalog
        .paths()
        .map(str::to_owned)
        .partition(|path| given.contains(&**path));
    Ok(Imported {
        loaded,
        skipped,
        missing,
    })
}

/// Writes the PyTorch `state_dict` of the model `outline` as safetensors through `write`, with floats converted to
/// `float_type` if that is given. `get` returns the tensor at a path, in the layout of burn's records.
pub(crate) fn export_each<M: Module>(
    outline: &M,
    float_type: Option<FloatDType>,
    rename: Rename<'_>,
    mut get: impl FnMut(&str) -> Result<TensorData, Error>,
    write: &mut dyn FnMut(&[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    let catalog = Catalog::of(outline);
    let unfit = |name: &str, problem| Error::Mismatch {
        problems: vec![format!("`{name}` {problem}")],
    };
    let table = renamed(Table::new(outline, &catalog, Naming::Layers)?.0, rename)?;
    let mut forms = Vec::new();
    for (name, stack) in &table {
        let parts = complete(stack).map_err(|problem| unfit(name, problem))?;
        let own = portable(parts[0].dtype);
        let dtype = float_type
            .filter(|_| own.is_float())
            .map_or(own, DType::from);
        forms.push((name.as_str(), dtype, stacked_shape(&parts)));
    }
    // The widest types are written first, so that each tensor is aligned in the file.
    forms.sort_by_key(|(_, dtype, _)| std::cmp::Reverse(dtype.size()));
    write(&stored::header(&forms)?)?;
    for (name, dtype, _) in forms {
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
            return Err(unfit(
                name,
                format!("holds values too large for {dtype:?}; export it in bf16 or f32"),
            ));
        }
        write(data.as_bytes())?;
    }
    Ok(())
}
