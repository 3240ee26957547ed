//! Reads and writes safetensors files one tensor at a time, so that a whole file never has to be in memory.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use burn::tensor::{DType, TensorData};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::format::{data, stored_type, unreadable_tensor};
use crate::compat::Source;
use crate::error::Error;

/// The tensors of a file by name, each with a function that reads it on demand.
pub(super) type Stored = BTreeMap<String, StoredTensor>;

pub(super) struct StoredTensor {
    pub(super) shape: Vec<usize>,
    /// The size of the tensor in memory, once it is read.
    pub(super) bytes: u64,
    pub(super) read: Box<dyn Fn() -> Result<TensorData, Error>>,
}

/// The most memory that a file's tensors may take, as a multiple of the size of the file's data, once tied weights are
/// copied under all their names. The limit keeps a small file from exhausting memory.
const MOST_COPIES: usize = 16;

/// The largest header that the safetensors format allows, in bytes.
pub(super) const LONGEST_HEADER: u64 = 100_000_000;

pub(super) fn open(source: &Source) -> Result<Stored, String> {
    let invalid = |error: &dyn std::fmt::Display| {
        format!(
            "the data is not valid safetensors ({error}); it may be cut off or corrupt, so fetch or save it again"
        )
    };
    let len = source.read(0..8).map_err(|error| invalid(&error))?;
    let start = u64::from_le_bytes(len.try_into().expect("8 bytes")).saturating_add(8);
    if start > LONGEST_HEADER {
        return Err(invalid(&"its header is too long"));
    }
    let header = source.read(8..start).map_err(|error| invalid(&error))?;
    let header: Metadata = serde_json::from_slice(&header).map_err(|error| invalid(&error))?;
    if start.checked_add(header.data_len() as u64) != Some(source.len()) {
        return Err(invalid(&"it has another length than its header says"));
    }
    let mut all = Stored::new();
    for (name, info) in contents(&header)? {
        let (key, source, info) = (name.clone(), source.clone(), info.clone());
        let range = start + info.data_offsets.0 as u64..start + info.data_offsets.1 as u64;
        let (shape, bytes) = (info.shape.clone(), range.end - range.start);
        let read = Box::new(move || match source.read(range.clone()) {
            Ok(bytes) => data(&name, &info, bytes),
            Err(error) => Err(unreadable_tensor(&name, error)),
        });
        all.insert(key, StoredTensor { shape, bytes, read });
    }
    Ok(all)
}

/// Returns each tensor that `header` lists, once under each of its names.
///
/// `safetensors.torch.save_model` stores a tied weight once, and notes its other names in the metadata.
pub(super) fn contents(header: &Metadata) -> Result<Vec<(String, &TensorInfo)>, String> {
    let notes = header.metadata().iter().flatten();
    let aliases = notes.filter(|(alias, _)| *alias != "format" && header.info(alias).is_none());
    let aliases = aliases.filter_map(|(alias, name)| Some((alias.clone(), header.info(name)?)));
    let mut all = Vec::from_iter(header.tensors().into_iter().chain(aliases));
    // Complex tensors are skipped, because no burn module can hold them.
    all.retain(|(_, info)| info.dtype != Dtype::C64);
    let offsets = all.iter().map(|(_, info)| info.data_offsets);
    let lens = offsets.map(|(from, to)| to - from);
    if lens.fold(0, usize::saturating_add) > header.data_len().saturating_mul(MOST_COPIES) {
        return Err(format!(
            "its tied weights have so many names that they would take over {MOST_COPIES} times its size; save it with fewer"
        ));
    }
    Ok(all)
}

/// Writes a safetensors file to `out`. `forms` has each tensor's name, type and shape, and `get` returns a tensor's
/// values in its type.
pub(super) fn write<'a>(
    mut forms: Vec<(&str, DType, Vec<usize>)>,
    mut get: impl FnMut(&str, DType) -> Result<Cow<'a, TensorData>, Error>,
    mut out: impl FnMut(&[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    // The format lists its types by width. The widest are written first, so that each tensor is aligned in the file.
    forms.sort_by_key(|(name, dtype, _)| std::cmp::Reverse(stored_type(name, *dtype).ok()));
    let mut tensors = Vec::new();
    let mut start = 0;
    for (name, dtype, shape) in &forms {
        let dtype = stored_type(name, *dtype)?;
        let end = start + shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let info = TensorInfo {
            dtype,
            shape: shape.clone(),
            data_offsets: (start, end),
        };
        tensors.push((name.to_string(), info));
        start = end;
    }
    // Version 4 of Hugging Face's `transformers` refuses a file without this note.
    let note = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let header = Metadata::new(Some(note), tensors)
        .map_err(|error| Error::format(format!("cannot write safetensors: {error}")))?;
    let mut header = serde_json::to_vec(&header).expect("plain data");
    header.resize(header.len().next_multiple_of(8), b' ');
    out(&(header.len() as u64).to_le_bytes())?;
    out(&header)?;
    for (name, dtype, _) in forms {
        out(get(name, dtype)?.as_bytes())?;
    }
    Ok(())
}
