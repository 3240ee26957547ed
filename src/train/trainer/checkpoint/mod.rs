//! Saving a run, and going on with it.
//!
//! Only the main process touches the file. Tensors pass through it in *rounds*, each of which begins when all
//! processes have ended the one before, so that nobody holds much more than its own share.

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
use crate::util::panics::catch_stage;

const ROUNDS: usize = 64;
/// In elements. A round costs each process a message to every other.
const SMALLEST_ROUND: usize = 1 << 14;

impl<M: Module, W> Trainer<M, W> {
    /// Writes the run to one file: the weights, the optimizer's state, the average, the loss scale and the counts of
    /// steps and attempts. Whatever happens meanwhile, the file is the old checkpoint or the new one, which is on disk
    /// when this returns. The weights also open in a bare model, with burn's `load_file`.
    ///
    /// In a group every process calls it, and the main one writes the file.
    ///
    /// # Errors
    ///
    /// If a device does not answer, or the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.write(path.as_ref(), || Ok(None))
    }

    /// As [`save`](Self::save), with state of your own, such as the best loss so far. In a group, the main process's counts.
    ///
    /// # Errors
    ///
    /// Also if `extra` cannot be serialized.
    pub fn save_with<E: Serialize + ?Sized>(
        &self,
        path: impl AsRef<Path>,
        extra: &E,
    ) -> Result<(), Error> {
        let unfit = |error| {
            Error::format(format!(
                "cannot serialize the state given to `save_with`: {error}"
            ))
        };
        self.write(path.as_ref(), || {
            Ok(Some((
                USER_STATE,
                rmp_serde::to_vec_named(extra).map_err(unfit)?,
            )))
        })
    }

    /// Goes on from a checkpoint of the same model and optimizer, saved with any number of devices and
    /// processes. In a group every process calls it, and the main one reads the file.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, is damaged, comes from a later version of this crate, or belongs
    /// to another model or to an optimizer that keeps other state. Nothing has changed then.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.read(path.as_ref(), |_| Ok(()))
    }

    /// As [`load`](Self::load), and gives every process what [`save_with`](Self::save_with) was given.
    ///
    /// # Errors
    ///
    /// Also if the file has no such state, or that is no `E`.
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

    /// A sharded weight is its stand-in here.
    pub(crate) fn tensors(&self, stage: &'static str) -> Result<Vec<Recorded>, Error> {
        // `valid` applies the updates that wait in running statistics.
        catch_stage(stage, || Ok(recorded(&M::valid(&self.state.model))))
    }
}

/// The tensors of each round.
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
