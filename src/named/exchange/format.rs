//! Named tensors as safetensors bytes and files.

use std::borrow::Cow;
use std::fmt::Display;
use std::path::Path;

use burn::tensor::{BoolStore, DType, TensorData};
use safetensors::tensor::{Dtype, SafeTensors, TensorInfo};

use super::NamedTensors;
use super::stored::{self, contents};
use crate::error::Error;
use crate::util::file::NewFile;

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
        let forms = self
            .iter()
            .map(|(name, it)| (&**name, it.dtype(), it.shape().to_vec()));
        let get = |name: &str, dtype: DType| match dtype.is_bool() {
            true => Ok(Cow::Owned(
                self[name].clone().convert_dtype(portable(dtype)),
            )),
            false => Ok(Cow::Borrowed(&self[name])),
        };
        let mut bytes = Vec::new();
        let append = |more: &[u8]| {
            bytes.extend_from_slice(more);
            Ok(())
        };
        stored::write(forms.collect(), get, append).map(|()| bytes)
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
        let mut all = Self::new();
        for (name, info) in contents(&header).map_err(Error::format)? {
            let (from, to) = info.data_offsets;
            let data = data(&name, info, bytes[8 + len..][from..to].to_vec())?;
            all.insert(name, data);
        }
        Ok(all)
    }

    /// Writes a safetensors file. An existing file is replaced atomically.
    ///
    /// # Errors
    ///
    /// If [`to_bytes`](Self::to_bytes) fails, or the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let bytes = self.to_bytes()?;
        let mut file = NewFile::create(path.as_ref())?;
        file.write(&bytes).and_then(|()| file.commit())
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

pub(super) fn stored_type(name: &str, dtype: DType) -> Result<Dtype, Error> {
    let why = match TYPES.iter().find(|(burn, _)| *burn == portable(dtype)) {
        _ if name == "__metadata__" => "the format reserves that name; choose another".to_owned(),
        None => format!("it has no type {dtype:?}; convert it first"),
        Some((_, stored)) => return Ok(*stored),
    };
    let reason = format!("cannot write `{name}` as safetensors: {why}");
    Err(Error::format(reason))
}

pub(super) fn unreadable_tensor(name: &str, why: impl Display) -> Error {
    Error::format(format!("cannot read the tensor `{name}`: {why}"))
}

pub(super) fn data(name: &str, info: &TensorInfo, bytes: Vec<u8>) -> Result<TensorData, Error> {
    let stored = info.dtype;
    let Some((dtype, _)) = TYPES.iter().find(|(_, known)| *known == stored) else {
        let why = format_args!("burn has no type {stored:?}; save it as f32 or f16");
        return Err(unreadable_tensor(name, why));
    };
    if stored == Dtype::BOOL && bytes.iter().any(|&byte| byte > 1) {
        let why = "a bool is neither 0 nor 1, so the data is corrupt";
        return Err(unreadable_tensor(name, why));
    }
    TensorData::try_from_bytes_vec(bytes, info.shape.clone(), *dtype)
        .map_err(|error| unreadable_tensor(name, error))
}
