//! Named tensors as safetensors bytes and files.

use std::path::Path;

use burn::tensor::{BoolStore, DType, TensorData};
use safetensors::tensor::TensorInfo;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};

use super::NamedTensors;
use super::stored::{contents, metadata};
use crate::error::Error;
use crate::util::file;

const TYPES: [(DType, Dtype); 13] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::I16, Dtype::I16),
    (DType::I8, Dtype::I8),
    (DType::U64, Dtype::U64),
    (DType::U32, Dtype::U32),
    (DType::U16, Dtype::U16),
    (DType::U8, Dtype::U8),
    (DType::Bool(BoolStore::Native), Dtype::BOOL),
];

impl NamedTensors {
    /// Serializes the tensors in the safetensors format.
    ///
    /// # Errors
    ///
    /// If a tensor is quantized, or is called `__metadata__`, which the format reserves.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        let is_bool = |(_, data): &(&String, &TensorData)| data.dtype().is_bool();
        let bools = self
            .iter()
            .filter(is_bool)
            .map(|(name, data)| (name, data.clone().convert_dtype(portable(data.dtype()))));
        let bools = Self::from_iter(bools);
        let views = self
            .iter()
            .map(|(name, data)| Ok((name, view(name, bools.get(name).unwrap_or(data))?)));
        safetensors::serialize(views.collect::<Result<Vec<_>, Error>>()?, Some(metadata()))
            .map_err(|error| Error::format(format!("cannot write safetensors: {error}")))
    }

    /// Reads the safetensors format. Sizes are checked against `bytes` before anything is
    /// allocated for them.
    ///
    /// # Errors
    ///
    /// If the bytes are cut off or corrupt, or hold a type that burn lacks.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let (len, header) = SafeTensors::read_metadata(bytes).map_err(|error| {
            let cure = match bytes.starts_with(b"PK") {
                true => "this looks like `torch.save`, whose files `NamedTensors::load` reads",
                false => "it may be cut off or corrupt, so fetch or save it again",
            };
            Error::format(format!(
                "the data is not valid safetensors ({error}); {cure}"
            ))
        })?;
        let read = |(name, info): (String, TensorInfo)| {
            let (from, to) = info.data_offsets;
            let data = data(&name, &info, bytes[8 + len..][from..to].to_vec())?;
            Ok((name, data))
        };
        contents(&header)
            .map_err(Error::format)?
            .into_iter()
            .map(read)
            .collect()
    }

    /// Writes a safetensors file. An existing file is replaced atomically.
    ///
    /// # Errors
    ///
    /// If [`to_bytes`](Self::to_bytes) fails, or the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let (path, bytes) = (path.as_ref(), self.to_bytes()?);
        file::replace(path, |out| {
            out.write_all(&bytes).map_err(file::io_error(path))
        })
    }
}

/// Returns the type in which a file stores values of `dtype`. `Flex32` becomes `F32`, and bools, which a GPU keeps as
/// bytes or words, become native bools.
pub(super) fn portable(dtype: DType) -> DType {
    match dtype {
        DType::Flex32 => DType::F32,
        DType::Bool(_) => DType::Bool(BoolStore::Native),
        dtype => dtype,
    }
}

fn unwritable(name: &str, why: impl std::fmt::Display) -> Error {
    Error::format(format!("cannot write `{name}` as safetensors: {why}"))
}

pub(super) fn stored_type(name: &str, dtype: DType) -> Result<Dtype, Error> {
    if name == "__metadata__" {
        return Err(unwritable(
            name,
            "the format reserves that name; choose another",
        ));
    }
    let found = TYPES.iter().find(|(burn, _)| *burn == portable(dtype));
    Ok(found
        .ok_or_else(|| {
            unwritable(
                name,
                format_args!("it has no type {dtype:?}; convert it first"),
            )
        })?
        .1)
}

fn view<'a>(name: &str, data: &'a TensorData) -> Result<TensorView<'a>, Error> {
    TensorView::new(
        stored_type(name, data.dtype())?,
        data.shape().to_vec(),
        data.as_bytes(),
    )
    .map_err(|error| unwritable(name, error))
}

pub(super) fn data(name: &str, info: &TensorInfo, bytes: Vec<u8>) -> Result<TensorData, Error> {
    let unfit = |why: &str| Error::format(format!("cannot read the tensor `{name}`: {why}"));
    let stored = info.dtype;
    let (dtype, _) = (TYPES.iter().find(|(_, known)| *known == stored)).ok_or_else(|| {
        unfit(&format!(
            "burn has no type {stored:?}; save it as f32 or f16"
        ))
    })?;
    if stored == Dtype::BOOL && bytes.iter().any(|&byte| byte > 1) {
        return Err(unfit("a bool is neither 0 nor 1, so the data is corrupt"));
    }
    TensorData::try_from_bytes_vec(bytes, info.shape.clone(), *dtype)
        .map_err(|error| unfit(&error.to_string()))
}
