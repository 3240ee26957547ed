//! The tensors in a safetensors file, each read only when it is asked for, and writing one a tensor at a time.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

use burn::tensor::{DType, TensorData};
use safetensors::tensor::{Dtype, Metadata, TensorInfo, TensorView};

use super::format::{data, stored_type};
use crate::compat::Source;
use crate::error::Error;

/// Tensors by name, each with the way to read it.
pub(super) type Stored = BTreeMap<String, Reader>;
pub(super) type Reader = Box<dyn Fn() -> Result<TensorData, Error>>;

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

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
    let stored = |(name, info): (String, &TensorInfo)| {
        let (
            TensorInfo {
                dtype,
                shape,
                data_offsets: (from, to),
            },
            source,
        ) = (info.clone(), source.clone());
        let key = name.clone();
        let read = move || {
            let unreadable = |error: &dyn std::fmt::Display| {
                Error::format(format!("cannot read the tensor `{name}`: {error}"))
            };
            let bytes = source
                .read(start + from as u64..start + to as u64)
                .map_err(|error| unreadable(&error))?;
            data(
                &name,
                &TensorView::new(dtype, shape.clone(), &bytes)
                    .map_err(|error| unreadable(&error))?,
            )
        };
        (key, Box::new(read) as _)
    };
    // No module of burn's has a place for complex numbers.
    Ok(header
        .tensors()
        .into_iter()
        .filter(|(_, info)| info.dtype != Dtype::C64)
        .map(stored)
        .collect())
}

/// Begins a file of these tensors, whose bytes follow in order.
pub(super) fn write_header(
    out: &mut dyn Write,
    forms: impl Iterator<Item = (String, DType, Vec<usize>)>,
) -> Result<io::Result<()>, Error> {
    let (mut tensors, mut start) = (Vec::new(), 0);
    for (name, dtype, shape) in forms {
        let dtype = stored_type(&name, dtype)?;
        let data_offsets = (
            start,
            start + shape.iter().product::<usize>() * dtype.bitsize() / 8,
        );
        start = data_offsets.1;
        tensors.push((
            name,
            TensorInfo {
                dtype,
                shape,
                data_offsets,
            },
        ));
    }
    // transformers looks for this.
    let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let header = Metadata::new(Some(format), tensors)
        .map_err(|error| Error::format(format!("cannot write safetensors: {error}")))?;
    let mut header = serde_json::to_vec(&header).expect("plain data");
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok(out.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat()))
}
