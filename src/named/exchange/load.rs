//! Reads named tensors from safetensors files, `torch.save` files and sharded checkpoints.

use std::collections::BTreeMap;
use std::path::Path;

use super::NamedTensors;
use super::stored::{self, Stored, StoredTensor};
use crate::compat::{Source, reserve};
use crate::error::Error;
use crate::util::file;

impl NamedTensors {
    /// Reads a safetensors file, a file of `torch.save` (`.pt`, `.pth`, `.bin`, `.ckpt`), or the `index.json` of a
    /// checkpoint that is sharded over several files of either kind.
    ///
    /// No code in a `torch.save` file is run. Its nested dictionaries become levels of the names, and values other than
    /// tensors are left out. Reading this format needs the default feature `pytorch`.
    ///
    /// # Errors
    ///
    /// If a file cannot be read, is cut off or corrupt, holds a type that burn lacks, or does not fit in memory.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let stored = open(path)?;
        let sizes = stored.values().map(|tensor| tensor.bytes);
        if let Err(error) = reserve(sizes.fold(0, u64::saturating_add)) {
            let reason = format_args!("{error}; a `ShardedTrainer` imports a tensor at a time");
            return Err(unreadable(path, reason));
        }
        let read = |(name, tensor): (String, StoredTensor)| Ok((name, (tensor.read)()?));
        let all: Result<_, Error> = stored.into_iter().map(read).collect();
        all.map_err(|error| unreadable(path, error))
    }
}

/// Opens any checkpoint that [`NamedTensors::load`] accepts, and lists its tensors without reading their values.
pub(super) fn open(path: &Path) -> Result<Stored, Error> {
    match (path.extension()).is_some_and(|it| it.eq_ignore_ascii_case("json")) {
        true => open_shards(path),
        false => open_file(path),
    }
}

fn unreadable(path: &Path, reason: impl std::fmt::Display) -> Error {
    Error::format(format!("cannot read {}: {reason}", path.display()))
}

fn open_file(path: &Path) -> Result<Stored, Error> {
    let source = Source::open(path).map_err(file::io_error(path))?;
    let start = source.read(0..source.len().min(9));
    let start = start.map_err(file::io_error(path))?;
    // `torch.save` writes a zip archive, or in its older format a bare pickle. A safetensors file starts with an 8-byte
    // length that can look like either, so the `{` of its JSON header tells it apart.
    let is_torch =
        matches!(start[..], [b'P', b'K', ..] | [0x80, ..]) && start.get(8) != Some(&b'{');
    let opened = match is_torch {
        true => open_torch(path).map_err(|why| format!("it looks like `torch.save`, but {why}")),
        false => stored::open(&source),
    };
    opened.map_err(|reason| unreadable(path, reason))
}

fn open_shards(index: &Path) -> Result<Stored, Error> {
    // The read is capped to bound memory. An `index.json` over the cap is truncated, and then fails as invalid JSON.
    let read = |source: Source| source.read(0..source.len().min(stored::LONGEST_HEADER));
    let bytes = Source::open(index)
        .and_then(read)
        .map_err(file::io_error(index))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let refuse = |what, error| {
        let reason = format_args!("{what} ({error}); give a checkpoint's `index.json`, in UTF-8");
        unreadable(index, reason)
    };
    let json: serde_json::Value =
        serde_json::from_slice(text).map_err(|error| refuse("it is not valid JSON", error))?;
    let map = serde_json::from_value::<BTreeMap<String, String>>(json["weight_map"].clone());
    let map = map.map_err(|error| refuse("it has no `weight_map`", error))?;
    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for (name, shard) in map {
        shards.entry(shard).or_default().push(name);
    }

    let mut all = Stored::new();
    for (shard, names) in shards {
        if Path::new(&shard).file_name() != Some(shard.as_ref()) {
            let reason =
                format_args!("its shard `{shard}` is in another folder; put them side by side");
            return Err(unreadable(index, reason));
        }
        let mut tensors = open_file(&index.with_file_name(&shard))?;
        for name in names {
            let data = tensors.remove(&name).ok_or_else(|| {
                let cure = "fetch the index and its shards again, from one version";
                unreadable(index, format_args!("`{shard}` lacks `{name}`; {cure}"))
            })?;
            all.insert(name, data);
        }
    }
    Ok(all)
}

const CONVERT: &str = "if it is whole, convert it in Python with `safetensors.torch.save_file`";

#[cfg(feature = "pytorch")]
fn open_torch(path: &Path) -> Result<Stored, String> {
    use burn::store::bridge;
    use pytorch_reader::{PytorchReader, Tensor};

    let unopened = |error: &dyn std::fmt::Display| format!("it does not open ({error}); {CONVERT}");
    let reader = PytorchReader::new(path).or_else(|error| {
        let copy = super::pickle::plain_copy(path).map_err(|error| unopened(&error))?;
        let copy = copy.ok_or_else(|| unopened(&error))?;
        // The reader holds the copy open, so it can still read the tensors' values once the copy is removed.
        PytorchReader::new(copy.path()).map_err(|error| unopened(&error))
    })?;
    let stored = |(name, tensor): (String, Tensor)| {
        let (key, tensor) = (name.clone(), bridge::from_pytorch(tensor));
        let (shape, bytes) = (tensor.shape.to_vec(), tensor.byte_len() as u64);
        let read = Box::new(move || {
            let broken =
                |error| format!("`{name}` is broken ({error}); fetch or save the file again");
            bridge::to_data(&tensor).map_err(|error| Error::format(broken(error)))
        });
        (key, StoredTensor { shape, bytes, read })
    };
    if reader.is_empty() {
        return Err(format!("it shows no tensors; {CONVERT}"));
    }
    Ok(reader.into_tensors().into_iter().map(stored).collect())
}

#[cfg(not(feature = "pytorch"))]
fn open_torch(_: &Path) -> Result<Stored, String> {
    Err(format!(
        "the `pytorch` feature of burn-data-parallel is off; turn it on, or {CONVERT}"
    ))
}
