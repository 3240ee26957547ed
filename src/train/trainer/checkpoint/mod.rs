//! Saving a trainer to a checkpoint, and resuming from it.
//!
//! Only the main process touches the file. Tensors pass through that process in *rounds*. A round begins when all
//! processes have ended the round before, so that no process holds much more than its own share of the tensors.

mod format;
mod frozen;
mod load;
mod save;

use std::ops::Range;
use std::path::Path;

use burn::module::{Module, ParamId};
use serde::Serialize;
use serde::de::DeserializeOwned;

#[cfg(feature = "train")]
pub(crate) use self::format::{is_damaged, read_extra};

use self::format::{USER_STATE, cannot_load};
use super::Trainer;
use crate::compat::Form;
use crate::error::Error;
use crate::params::{Recorded, recorded};
use crate::train::sharded_weights::{ShardedWeights, Weight};
use crate::util::file::NewFile;
use crate::util::panics::catch_stage;

const ROUNDS: usize = 64;
/// The fewest tensor elements that a save or load moves between two barriers. Each barrier costs every process a
/// message to every other.
const SMALLEST_ROUND: usize = 1 << 14;

impl<M: Module, W> Trainer<M, W> {
    /// Writes the run to one file: the weights, the optimizer's state, the moving average, the loss scale and the
    /// counts of steps and attempts. The file is replaced atomically, and is on disk when this method returns. The
    /// weights also load into an unwrapped model, with burn's `load_file`.
    ///
    /// In a group every process calls it, and the main one writes the file.
    ///
    /// # Errors
    ///
    /// If a device does not answer, or the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.write(path.as_ref(), NewFile::commit, || Ok(None))
    }

    /// Works like [`save`](Self::save), and also stores state of your own, such as the best loss so far. In a group,
    /// the main process's `extra` is saved.
    ///
    /// # Errors
    ///
    /// The errors of `save`, and if `extra` cannot be serialized.
    pub fn save_with<E: Serialize + ?Sized>(
        &self,
        path: impl AsRef<Path>,
        extra: &E,
    ) -> Result<(), Error> {
        self.write(path.as_ref(), NewFile::commit, || {
            let unfit = |error| format!("cannot serialize the state given to `save_with`: {error}");
            let bytes = rmp_serde::to_vec_named(extra).map_err(unfit);
            Ok(Some((USER_STATE, bytes.map_err(Error::format)?)))
        })
    }

    /// Resumes from a checkpoint of the same model and optimizer, saved with any number of devices and processes. In a
    /// group every process calls it, and the main one reads the file.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, is damaged, comes from a later version of this crate, or belongs
    /// to another model or to an optimizer that keeps other state. Nothing has changed then.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.read(path.as_ref(), |_| Ok(()))
    }

    /// Works like [`load`](Self::load), and returns in every process the state that was passed to
    /// [`save_with`](Self::save_with).
    ///
    /// # Errors
    ///
    /// The errors of `load`, and if the file has no state of your own, or that state is not an `E`.
    pub fn load_with<E: DeserializeOwned>(&mut self, path: impl AsRef<Path>) -> Result<E, Error> {
        let (path, name) = (path.as_ref(), std::any::type_name::<E>());
        self.read(path, |extra| {
            let extra = extra.ok_or_else(|| cannot_load(path, "it has no state of your own, which only `save_with` writes; use `load`"))?;
            rmp_serde::from_slice(extra).map_err(|error| {
                cannot_load(path, format_args!("your own state in it is no `{name}` ({error}); ask for the type that it was saved from, or use `load`"))
            })
        })
    }

    fn sharded(&self, path: &str) -> Option<(&ShardedWeights, &Weight)> {
        let sharded = self.state.sharded.as_ref()?;
        Some((sharded, sharded.weight(path)?))
    }

    fn form_of(&self, Recorded { path, id, tensor }: &Recorded) -> Form {
        let dtype = tensor.dtype();
        let (shape, bytes) = match self.sharded(path).map(|(_, weight)| &weight.saved_shape) {
            Some(shape) => (shape.to_vec(), shape.num_elements() * dtype.size()),
            None => (tensor.shape().to_vec(), tensor.bytes()),
        };
        Form {
            name: path.clone(),
            dtype,
            shape,
            id: Some(id.val()),
            bytes,
        }
    }

    /// Returns the model's tensors as burn would save them. A weight that is sharded among processes appears as a
    /// one-element placeholder.
    pub(crate) fn tensors(&self, stage: &'static str) -> Result<Vec<Recorded>, Error> {
        // `valid` applies the pending updates of running statistics, so that the record has their latest values.
        catch_stage(stage, || Ok(recorded(&M::valid(&self.state.model))))
    }
}

/// Splits the tensors that `forms` describes into consecutive ranges with about equally many elements. A save or load
/// moves one range at a time, with a barrier before each, which bounds its memory.
fn rounds(forms: &[Form]) -> Vec<Range<usize>> {
    let len = |form: &Form| form.shape.iter().product::<usize>();
    let least = SMALLEST_ROUND.max(forms.iter().map(len).sum::<usize>() / ROUNDS);
    let (mut rounds, mut start, mut filled) = (Vec::new(), 0, 0);
    for (at, form) in forms.iter().enumerate() {
        filled += len(form);
        if filled >= least || at + 1 == forms.len() {
            rounds.push(start..at + 1);
            (start, filled) = (at + 1, 0);
        }
    }
    rounds
}

fn id_of(own: &Form) -> ParamId {
    own.id.expect("a module's tensors have ids").into()
}
