//! Import and export of PyTorch's files for sharded weights, one tensor at a time. Only the main process opens the
//! file, and it tells the others which tensor is next.

use std::collections::HashMap;
use std::path::Path;

use burn::module::Module;
use burn::tensor::{FloatDType, TensorData};

use super::ShardedTrainer;
use crate::comm::group::{Call, MAIN};
use crate::error::Error;
use crate::named::exchange::{Imported, export_each, import_each};
use crate::params::{Recorded, recorded};
use crate::train::sharded_weights::distribute;
use crate::util::file::NewFile;
use crate::util::panics::catch_stage;

impl<M: Module> ShardedTrainer<M> {
    /// Loads a PyTorch checkpoint, as [`NamedTensors::load`](crate::NamedTensors::load) and
    /// [`Exchange::import_pytorch`](crate::Exchange::import_pytorch) would together. `path` is a safetensors file, a
    /// file of `torch.save` or the `index.json` of several, and only the main process reads it. The optimizer's state
    /// stays.
    ///
    /// # Errors
    ///
    /// The errors of `NamedTensors::load` and `Exchange::import_pytorch`, and if the model has no place for most
    /// tensors of the file. Nothing has changed then.
    pub fn import_pytorch(&mut self, path: impl AsRef<Path>) -> Result<Imported, Error> {
        self.import_pytorch_with(path, |name| Some(name.to_owned()))
    }

    /// Works like [`import_pytorch`](Self::import_pytorch), but first passes the name of each tensor of the file
    /// through `rename`. Return `None` to skip a tensor, such as the old head of a model that gets a new head.
    ///
    /// # Errors
    ///
    /// The errors of `import_pytorch`, and if two tensors get the same name.
    pub fn import_pytorch_with(
        &mut self,
        path: impl AsRef<Path>,
        rename: impl Fn(&str) -> Option<String>,
    ) -> Result<Imported, Error> {
        let (model, mut sharded) = (self.state.model(), self.sharded_weights().clone());
        let transport = &model.mesh().transport;
        let (imported, module) = model.collectively(|call| {
            model.open(call, "`import_pytorch`", || Ok(Vec::new()), ())?;
            let (tensors, outline) = (self.tensors("load")?, sharded.outline::<M>(model));
            let mut values = HashMap::new();
            let put = |at: usize, data: Option<TensorData>| {
                let data = || Ok(data.expect("the main process has read it"));
                let value =
                    distribute(call, Some(&mut sharded), &tensors[at].path, transport, data)?;
                values.insert(at, value);
                Ok(())
            };
            let imported = lead(call, &tensors, put, |put| {
                import_each(&outline, path.as_ref(), &rename, |path, data| {
                    put(path, Some(data))
                })
            })?;
            let payload = || Ok((imported.expect("the main process has imported"), Vec::new()));
            let (imported, _) = call.broadcast(MAIN, "what was imported", payload)?;
            let unchanged = |at: usize| transport.read(tensors[at].tensor.clone());
            let module =
                model.with_recorded(|at| values.remove(&at).map_or_else(|| unchanged(at), Ok))?;
            call.vote().map(|()| (imported, module))
        })?;
        self.state.model_mut().replace(module);
        self.state.sharded = Some(sharded);
        Ok(imported)
    }

    /// Writes the tensors that [`Exchange::export_pytorch`](crate::Exchange::export_pytorch) would return to one
    /// safetensors file, from the main process. An existing file is replaced atomically.
    ///
    /// # Errors
    ///
    /// The errors of `Exchange::export_pytorch`, and if the file cannot be written.
    pub fn export_pytorch(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.export_pytorch_with(path, None, |name| Some(name.to_owned()))
    }

    /// Works like [`export_pytorch`](Self::export_pytorch), but casts the floats to `dtype` if one is given, and passes
    /// each tensor's PyTorch name through `rename`. Return `None` to leave a tensor out.
    ///
    /// # Errors
    ///
    /// The errors of `export_pytorch`, and if two tensors get the same name or a value is too large for `dtype`.
    pub fn export_pytorch_with(
        &self,
        path: impl AsRef<Path>,
        dtype: Option<FloatDType>,
        rename: impl Fn(&str) -> Option<String>,
    ) -> Result<(), Error> {
        let (model, sharded, path) = (self.state.model(), self.sharded_weights(), path.as_ref());
        let transport = &model.mesh().transport;
        model.collectively(|call| {
            model.open(call, "`export_pytorch`", || Ok(Vec::new()), ())?;
            let merged = catch_stage("save", || Ok(sharded.merged::<M>(model)))?;
            let tensors = recorded(&merged.outline);
            let get = |at: usize, _| {
                let Recorded { path, tensor, .. } = &tensors[at];
                let Some(weight) = sharded.weight(path) else {
                    return (call.rank() == MAIN)
                        .then(|| transport.read(tensor.clone()))
                        .transpose();
                };
                let base = sharded.gather(call, weight, transport)?;
                base.map(|base| merged.value(path, weight, base, transport))
                    .transpose()
            };
            lead(call, &tensors, get, |get| {
                let get =
                    |path: &str| Ok(get(path, None)?.expect("the main process has gathered it"));
                let mut file = NewFile::create(path)?;
                export_each(&merged.outline, dtype, &rename, get, &mut file)?;
                file.commit()
            })?;
            call.vote()
        })
    }
}

/// Runs `work` in the main process, and returns its result there. `work` receives a callback that takes a tensor's path
/// and optional data. Each use of the callback makes every process run `each` with that tensor's index in `tensors`.
/// Only the main process's `each` receives the data.
fn lead<T, R>(
    call: &Call,
    tensors: &[Recorded],
    mut each: impl FnMut(usize, Option<TensorData>) -> Result<T, Error>,
    work: impl FnOnce(&mut dyn FnMut(&str, Option<TensorData>) -> Result<T, Error>) -> Result<R, Error>,
) -> Result<Option<R>, Error> {
    // The next tensor's index is sent by all-gather rather than broadcast, so that no process runs ahead of the others.
    let announce = |next: Option<usize>| {
        Ok::<_, Error>(call.all_gather("the next tensor of the file", next)?[MAIN])
    };
    if call.rank() != MAIN {
        while let Some(at) = announce(None)? {
            each(at, None)?;
        }
        return Ok(None);
    }
    let indices =
        HashMap::<_, _>::from_iter(tensors.iter().map(|tensor| tensor.path.as_str()).zip(0..));
    let mut ask =
        |path: &str, data| announce(Some(indices[path])).and_then(|_| each(indices[path], data));
    let result = catch_stage("exchange", || work(&mut ask))?;
    announce(None).map(|_| Some(result))
}
