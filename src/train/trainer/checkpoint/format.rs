//! The file format of a trainer's checkpoint, which `docs/trainer.md` specifies.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use burn::store::bridge;
use burn::store::burn_pack::{Scalar, Tensor};
use burn::tensor::TensorData;
use serde::{Deserialize, Serialize};

use super::frozen::LeftOut;
use crate::compat::{Form, Pack, SavedState, Source, write_index, write_padded};
use crate::error::Error;
use crate::train::step::LossScale;
use crate::util::file::io_error;

/// The newest version of the checkpoint format, which `save` writes.
const FORMAT: u64 = 3;

const FORMAT_KEY: &str = "trainer.format";
const STEPS: &str = "trainer.steps";
const ATTEMPTS: &str = "trainer.attempts";
const LOSS_SCALE: &str = "trainer.loss_scale";
const GOOD_STEPS: &str = "trainer.good_steps";
/// The key of the initial weights' checksum, which is mixed into the random seed. Checkpoints store it from format 3
/// on.
const SEED_SALT: &str = "trainer.seed_salt";
const AVERAGE_IS_CURRENT: &str = "trainer.average_is_current";
/// The key prefix for a frozen weight that the checkpoint omits. The weight's path completes the key, and the value is
/// the checksum of a sample of the weight.
const LEFT_OUT: &str = "trainer.left_out.";
/// The key of the optimizer record's size in bytes, which only format 1 stores.
const OPTIMIZER_BYTES: &str = "trainer.optimizer_bytes";

/// The last bytes of the file, after its checksum.
const END: &[u8] = b"BDP-END\n";
const TRAILER: u64 = 4 + END.len() as u64;
const CHECKED_AT_ONCE: u64 = 1 << 16;

/// The name and the MessagePack bytes of any state that a checkpoint stores beside the trainer's. The name is `extra`
/// for the user's own state, and `run` for the state of a `Run`.
pub(crate) type Extra = Option<(&'static str, Vec<u8>)>;

pub(super) const USER_STATE: &str = "extra";

/// The counters and other small values that a checkpoint stores beside its tensors.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SavedProgress {
    pub(super) steps: u64,
    pub(super) attempts: u64,
    pub(super) loss_scale: Option<LossScale>,
    pub(super) seed_salt: u64,
    pub(super) is_average_current: bool,
    pub(super) left_out: LeftOut,
}

impl SavedProgress {
    /// Returns the fields as named scalars, which are stored in the checkpoint's first record, with the weights.
    pub(super) fn scalars(&self) -> BTreeMap<String, Scalar> {
        let is_current = u64::from(self.is_average_current);
        let mut scalars = vec![
            (FORMAT_KEY, FORMAT.into()),
            (STEPS, self.steps.into()),
            (ATTEMPTS, self.attempts.into()),
            (SEED_SALT, self.seed_salt.into()),
            (AVERAGE_IS_CURRENT, is_current.into()),
        ];
        if let Some(LossScale { value, good_steps }) = self.loss_scale {
            scalars.extend([(LOSS_SCALE, value.into()), (GOOD_STEPS, good_steps.into())]);
        }
        let owned = |(key, value): (&str, Scalar)| (key.to_owned(), value);
        let left_out = (self.left_out.iter())
            .map(|(path, &sum)| (format!("{LEFT_OUT}{path}"), u64::from(sum).into()));
        scalars.into_iter().map(owned).chain(left_out).collect()
    }
}

/// Writes the records of a checkpoint, and computes their checksum. Processes other than the main one write to a sink.
pub(super) struct Writer<'a> {
    out: &'a mut dyn Write,
    path: &'a Path,
    checksum: crc32fast::Hasher,
}

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.out.write(bytes)?;
        self.checksum.update(&bytes[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl<'a> Writer<'a> {
    pub(super) fn new(out: &'a mut dyn Write, path: &'a Path) -> Self {
        Self {
            out,
            path,
            checksum: Default::default(),
        }
    }

    /// Writes the header of a record, which declares each tensor's name, type and shape as in `forms`. The caller must
    /// then call `tensor` once for each of them, in order.
    pub(super) fn begin(
        &mut self,
        forms: Vec<Form>,
        scalars: BTreeMap<String, Scalar>,
    ) -> Result<(), Error> {
        write_index(self, forms, scalars, BTreeMap::new()).map_err(io_error(self.path))
    }

    /// Writes the bytes of one tensor, converted to the type that `form` declared in the record's header.
    pub(super) fn tensor(&mut self, data: TensorData, form: &Form) -> Result<(), Error> {
        write_padded(self, data.convert_dtype(form.dtype).as_bytes()).map_err(io_error(self.path))
    }

    /// Writes `pack`, a set of named tensors and scalars, as one complete record of the file.
    pub(super) fn record(&mut self, pack: Pack) -> Result<(), Error> {
        pack.write(self).map_err(io_error(self.path))
    }

    /// Writes the record that holds the user's or the `Run`'s `extra` state. The record is empty if `extra` is `None`.
    pub(super) fn extra(&mut self, extra: Extra) -> Result<(), Error> {
        let mut pack = Pack::default();
        if let Some((name, bytes)) = extra {
            let tensor = bridge::from_data(TensorData::from(&bytes[..]), name.to_owned(), None);
            pack.tensors.push(tensor);
        }
        self.record(pack)
    }

    pub(super) fn finish(self) -> Result<(), Error> {
        let trailer = [&self.checksum.finalize().to_le_bytes(), END].concat();
        self.out.write_all(&trailer).map_err(io_error(self.path))
    }
}

/// An open checkpoint file whose checksum, if its format has one, is right. Its tensors are still on disk.
#[derive(Default)]
pub(super) struct Checkpoint {
    /// The model's tensors, by path.
    pub(super) weights: BTreeMap<String, Tensor>,
    /// The moving average of each tensor that has one, by path.
    pub(super) average: BTreeMap<String, Tensor>,
    /// The user's or the `Run`'s serialized state, by name.
    pub(super) extra: BTreeMap<String, Tensor>,
    pub(super) optimizer: SavedState,
}

pub(super) fn cannot_load(path: &Path, reason: impl Display) -> Error {
    Error::format(format!("cannot load {}: {reason}", path.display()))
}

fn damaged(detail: impl Display) -> String {
    format!(
        "it is cut off, damaged or no checkpoint ({detail}); use another copy, or an earlier one that `save` wrote"
    )
}

impl Checkpoint {
    pub(super) fn open(path: &Path) -> Result<(Self, SavedProgress), Error> {
        let source = Source::open(path).map_err(io_error(path))?;
        let parsed = match is_intact(&source).map_err(io_error(path))? {
            Some(false) => Err(damaged("its checksum is wrong")),
            checked => Self::parse(&source, checked.is_some()),
        };
        parsed.map_err(|reason| cannot_load(path, reason))
    }

    /// Reads the serialized state that the user or a `Run` has stored under `name` beside the trainer's, if there is
    /// any. `path` is only for the error message.
    pub(super) fn extra(&self, name: &str, path: &Path) -> Result<Option<TensorData>, Error> {
        self.extra.get(name).map(|it| fetch(it, path)).transpose()
    }

    fn parse(source: &Source, has_checksum: bool) -> Result<(Self, SavedProgress), String> {
        let record_at = |start| Pack::read(source, start).map_err(damaged);
        let (model, next) = record_at(0)?;
        let count = |key: &str| match model.scalars.get(key).map(|it| u64::try_from(*it)) {
            Some(Ok(count)) => Ok(count),
            _ => Err(damaged(format_args!("it lacks `{key}`"))),
        };
        if !model.scalars.contains_key(FORMAT_KEY) {
            let reason = "it is a plain record, without a trainer's state; put it into the model \
                          with `load_file`, before you make the trainer";
            return Err(reason.to_owned());
        }
        let format = count(FORMAT_KEY)?;
        if format > FORMAT {
            return Err(format!(
                "it has format {format}, and this version reads up to {FORMAT}; update burn-data-parallel"
            ));
        }
        let mut progress = SavedProgress {
            steps: count(STEPS)?,
            attempts: count(if format == 1 { STEPS } else { ATTEMPTS })?,
            loss_scale: None,
            seed_salt: if format < 3 { 0 } else { count(SEED_SALT)? },
            is_average_current: format >= 3 && count(AVERAGE_IS_CURRENT)? == 1,
            left_out: LeftOut::new(),
        };
        if let Some(&Scalar::Float(value)) = model.scalars.get(LOSS_SCALE) {
            let good_steps = count(GOOD_STEPS)?;
            progress.loss_scale = Some(LossScale { value, good_steps });
        }
        if progress.loss_scale.is_some_and(|scale| !scale.is_valid()) {
            return Err(damaged("its loss scale is out of range"));
        }
        for key in model.scalars.keys() {
            if let Some(path) = key.strip_prefix(LEFT_OUT) {
                progress.left_out.insert(path.into(), count(key)? as u32);
            }
        }

        let mut checkpoint = Self::default();
        if format == 1 {
            let (state, _) = record_at(source.len().saturating_sub(count(OPTIMIZER_BYTES)?))?;
            checkpoint.optimizer.add_pack(state).map_err(damaged)?;
        } else if has_checksum {
            let (average, next) = record_at(next)?;
            let (extra, mut next) = record_at(next)?;
            (checkpoint.average, checkpoint.extra) = (by_path(average), by_path(extra));
            while next < source.len() - TRAILER {
                let (state, end) = record_at(next)?;
                checkpoint.optimizer.add_pack(state).map_err(damaged)?;
                next = end;
            }
        } else {
            return Err(damaged("its end is missing"));
        }
        checkpoint.weights = by_path(model);
        Ok((checkpoint, progress))
    }
}

/// Reads the values of `tensor`, which is in the checkpoint at `path`.
pub(super) fn fetch(tensor: &Tensor, path: &Path) -> Result<TensorData, Error> {
    bridge::to_data(tensor).map_err(|error| cannot_load(path, damaged(error)))
}

/// Verifies the checksum of the checkpoint at `path`, and returns the serialized state that the user or a `Run` has
/// stored in it under `name`.
#[cfg(feature = "train")]
pub(crate) fn read_extra(path: &Path, name: &str) -> Result<Option<TensorData>, Error> {
    Checkpoint::open(path)?.0.extra(name, path)
}

/// Whether the checkpoint at `path` has a missing or wrong checksum. Use it only for formats that have a checksum.
#[cfg(feature = "train")]
pub(crate) fn is_damaged(path: &Path) -> bool {
    let checked = Source::open(path).and_then(|source| is_intact(&source));
    matches!(checked, Ok(None | Some(false)))
}

fn by_path(pack: Pack) -> BTreeMap<String, Tensor> {
    let named = |tensor: Tensor| (tensor.name.clone(), tensor);
    pack.tensors.into_iter().map(named).collect()
}

/// Returns whether the file's checksum is right, or `None` if the file does not end in a checksum.
fn is_intact(source: &Source) -> io::Result<Option<bool>> {
    let end = source.len().saturating_sub(TRAILER);
    let trailer = source.read(end..source.len())?;
    let Some(expected) = trailer.strip_suffix(END) else {
        return Ok(None);
    };
    let mut checksum = crc32fast::Hasher::new();
    for start in (0..end).step_by(CHECKED_AT_ONCE as usize) {
        checksum.update(&source.read(start..end.min(start + CHECKED_AT_ONCE))?);
    }
    Ok(Some(checksum.finalize().to_le_bytes() == expected))
}
