//! Reading and writing burn's record format (burnpack) one tensor at a time.
//!
//! burn's own writer takes only a path or one buffer. Its reader starts at a file's first byte, opens the path anew
//! for each tensor, and refuses over 100,000 tensors or 100 GiB, which its writer does not.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use burn::store::burn_pack::{
    self, FORMAT_VERSION, HEADER_SIZE, Header, Scalar, TENSOR_ALIGNMENT, Tensor,
    aligned_data_section_start,
};
use burn::tensor::{Bytes, DType, Shape};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// The most bytes in the index of a burnpack file, which lists its tensors. This allows about two million tensors.
const LONGEST_INDEX: u32 = 256 << 20;

/// The tensors, scalars and metadata of one record in burnpack, burn's file format. After `Pack::read`, a tensor's
/// bytes are loaded only when they are asked for.
#[derive(Default)]
pub(crate) struct Pack {
    pub(crate) tensors: Vec<Tensor>,
    pub(crate) scalars: BTreeMap<String, Scalar>,
    pub(crate) metadata: BTreeMap<String, String>,
}

/// The description of a tensor in a record's index: everything but the tensor's data.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Form {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) id: Option<u64>,
    pub(crate) bytes: usize,
}

impl Form {
    pub(crate) fn of(tensor: &Tensor) -> Self {
        Self {
            name: tensor.name.clone(),
            dtype: tensor.dtype,
            shape: tensor.shape.to_vec(),
            id: tensor.param_id,
            bytes: tensor.byte_len(),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Index {
    tensors: BTreeMap<String, Descriptor>,
    #[serde(default)]
    metadata: BTreeMap<String, String>,
    #[serde(default)]
    scalars: BTreeMap<String, Scalar>,
}

#[derive(Serialize, Deserialize)]
struct Descriptor {
    dtype: DType,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
    #[serde(default)]
    param_id: Option<u64>,
}

/// The file or memory buffer that burnpack records are read from.
#[derive(Clone)]
pub(crate) enum Source {
    /// An open file and its length in bytes.
    File(Arc<Mutex<File>>, u64),
    Memory(Arc<Bytes>),
}

impl Source {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let len = file.metadata()?.len();
        Ok(Self::File(Arc::new(Mutex::new(file)), len))
    }

    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::File(_, len) => *len,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }

    pub(crate) fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        self.check(&range)?;
        let mut file = match self {
            Self::Memory(all) => return Ok(all[range.start as usize..range.end as usize].to_vec()),
            Self::File(file, _) => file.lock(),
        };
        let len = range.end - range.start;
        let mut bytes = reserve(len)?;
        file.seek(SeekFrom::Start(range.start))?;
        match (&*file).take(len).read_to_end(&mut bytes)? as u64 == len {
            true => Ok(bytes),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    fn check(&self, range: &Range<u64>) -> io::Result<()> {
        match range.start <= range.end && range.end <= self.len() {
            true => Ok(()),
            false => Err(io::Error::other("it ends too soon")),
        }
    }
}

/// Returns an empty buffer with room for `len` bytes. A lack of memory is an error, where `vec!` would abort.
pub(crate) fn reserve(len: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let reserved = bytes.try_reserve_exact(len.try_into().unwrap_or(usize::MAX));
    reserved.map_err(|_| io::Error::other(format!("{len} bytes do not fit in memory")))?;
    Ok(bytes)
}

fn check_index(len: usize) -> io::Result<u32> {
    let too_long = || format!("its index has {len} bytes, and may have {LONGEST_INDEX}");
    let fitting = u32::try_from(len).ok().filter(|len| *len <= LONGEST_INDEX);
    fitting.ok_or_else(|| io::Error::other(too_long()))
}

impl Pack {
    /// Reads the record that begins at byte `start`. Also returns the offset at which a following record would begin.
    pub(crate) fn read(source: &Source, start: u64) -> io::Result<(Self, u64)> {
        let after_header = start + HEADER_SIZE as u64;
        let header =
            Header::from_bytes(&source.read(start..after_header)?).map_err(io::Error::other)?;
        if header.version > FORMAT_VERSION {
            return Err(io::Error::other(burn_pack::Error::InvalidVersion));
        }
        check_index(header.metadata_size as usize)?;
        let index = source.read(after_header..after_header + u64::from(header.metadata_size))?;
        let data = start + aligned_data_section_start(index.len()) as u64;
        let index: Index = ciborium::from_reader(&index[..]).map_err(io::Error::other)?;
        let mut pack = Self {
            tensors: Vec::new(),
            scalars: index.scalars,
            metadata: index.metadata,
        };
        let mut end = 0;
        for (name, listed) in index.tensors {
            let (from, to) = listed.data_offsets;
            let range = data.saturating_add(from)..data.saturating_add(to);
            source.check(&range)?;
            let len = (range.end - range.start) as usize;
            let mut dims = listed.shape.iter();
            let expected = dims.try_fold(listed.dtype.size(), |len, dim| len.checked_mul(*dim));
            if !matches!(listed.dtype, DType::QFloat(_)) && expected != Some(len) {
                return Err(io::Error::other(format!("`{name}` has the wrong length")));
            }
            let source = source.clone();
            let fetch = move || {
                let bytes = source.read(range.clone()).map(Bytes::from_bytes_vec);
                bytes.map_err(|error| burn_pack::Error::IoError(error.to_string()))
            };
            let shape = Shape::from(listed.shape);
            let tensor = Tensor::deferred(name, listed.dtype, shape, listed.param_id, len, fetch);
            pack.tensors.push(tensor);
            end = end.max(to);
        }
        Ok((pack, data + end.next_multiple_of(TENSOR_ALIGNMENT)))
    }

    pub(crate) fn write(self, out: &mut dyn Write) -> io::Result<()> {
        let forms = self.tensors.iter().map(Form::of);
        write_index(out, forms, self.scalars, self.metadata)?;
        for tensor in self.tensors {
            write_padded(out, &tensor.into_bytes().map_err(io::Error::other)?)?;
        }
        Ok(())
    }
}

/// Writes a burnpack record's header and its list of tensors, which `forms` describe. The caller must then write each
/// tensor's data, in the same order, with [`write_padded`].
pub(crate) fn write_index(
    out: &mut dyn Write,
    forms: impl IntoIterator<Item = Form>,
    scalars: BTreeMap<String, Scalar>,
    metadata: BTreeMap<String, String>,
) -> io::Result<()> {
    let mut index = Index {
        tensors: BTreeMap::new(),
        metadata,
        scalars,
    };
    let mut start = 0;
    for form in forms {
        let name = form.name;
        let end = start + form.bytes as u64;
        let listed = Descriptor {
            dtype: form.dtype,
            shape: form.shape,
            data_offsets: (start, end),
            param_id: form.id,
        };
        if index.tensors.insert(name.clone(), listed).is_some() {
            return Err(io::Error::other(format!("two tensors are named `{name}`")));
        }
        start = end.next_multiple_of(TENSOR_ALIGNMENT);
    }
    let mut bytes = Vec::new();
    ciborium::into_writer(&index, &mut bytes).map_err(io::Error::other)?;
    let header = Header::new(check_index(bytes.len())?);
    write_padded(out, &[&header.into_bytes()[..], &bytes].concat())
}

pub(crate) fn write_padded(out: &mut dyn Write, bytes: &[u8]) -> io::Result<()> {
    const ZEROS: [u8; TENSOR_ALIGNMENT as usize] = [0; _];
    out.write_all(bytes)?;
    out.write_all(&ZEROS[..bytes.len().next_multiple_of(ZEROS.len()) - bytes.len()])
}
