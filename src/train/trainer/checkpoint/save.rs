//! Saving a checkpoint: all processes send their tensors to the main process, which writes the file.
//!
//! A save begins with a *snapshot*, which holds on to the run's tensors as they are. Nothing writes into a tensor that
//! has a second handle, so another thread can write the snapshot while training goes on.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::TensorData;

use super::format::{Extra, SavedProgress, Writer};
use super::{id_of, rounds};
use crate::comm::group::{Call, ProcessGroup};
use crate::compat::Form;
use crate::device::transport::Transport;
use crate::error::Error;
use crate::params::Recorded;
use crate::train::optim::OptimizerState;
use crate::train::sharded_weights::{ShardedWeights, Weight};
use crate::train::trainer::Trainer;
use crate::util::bytes::concatenate;
use crate::util::file::NewFile;
use crate::util::panics::catch_stage;
use crate::util::tensor::{AnyTensor, wide};

/// Handles to everything that one process contributes to a checkpoint, taken between two updates.
pub(crate) struct TrainerSnapshot {
    progress: SavedProgress,
    weights: Vec<FileTensor>,
    average: Vec<FileTensor>,
    extra: Extra,
    optimizer: OptimizerState,
    group: ProcessGroup,
    transport: Arc<Transport>,
}

/// One tensor that will be written to the checkpoint.
struct FileTensor {
    form: Form,
    sharded: Option<Weight>,
    /// Whether this is a moving average, which is saved flat, and not through its parameter's save mapper.
    is_average: bool,
    /// This process's slices of the tensor, in the order of the elements. `read` copies them to host memory in `data`,
    /// and drops them.
    pieces: Vec<AnyTensor>,
    data: Vec<TensorData>,
}

impl<M: Module, W> Trainer<M, W> {
    /// Writes a checkpoint, together with all other processes. Only the main process uses `path`, and calls `commit` to
    /// put the finished file in place.
    pub(crate) fn write(
        &self,
        path: &Path,
        commit: impl FnOnce(NewFile) -> Result<(), Error>,
        extra: impl FnOnce() -> Result<Extra, Error>,
    ) -> Result<(), Error> {
        let model = &self.state.model;
        model.collectively(|call| {
            let snapshot = self.snapshot(call, extra)?;
            let is_main = model.group().is_main();
            let file = is_main.then(|| NewFile::create(path)).transpose()?;
            snapshot.write(call, file)?.map_or(Ok(()), commit)?;
            call.vote()
        })
    }

    /// Checks that all processes are saving the same trainer, and takes a snapshot of it without copying any tensor.
    pub(crate) fn snapshot(
        &self,
        call: &Call,
        extra: impl FnOnce() -> Result<Extra, Error>,
    ) -> Result<TrainerSnapshot, Error> {
        let (state, model) = (&self.state, &self.state.model);
        model.open(call, "`save`", || Ok(self.config.facts()), ())?;
        model.check_same(call)?;
        state.optimizer.check_whole()?;
        let (tensors, left_out) = (self.tensors("save")?, self.left_out(call)?);
        let (mut weights, mut average) = (Vec::new(), Vec::new());
        for own in tensors.iter().filter(|it| !left_out.contains_key(&it.path)) {
            weights.push(self.weight_item(own)?);
            average.extend(self.average_item(own));
        }
        Ok(TrainerSnapshot {
            weights,
            average,
            progress: SavedProgress {
                steps: state.steps,
                attempts: state.attempts,
                loss_scale: state.precision.loss_scale,
                seed_salt: state.seed_salt,
                is_average_current: state.average.is_current,
                left_out,
            },
            extra: extra()?,
            optimizer: state.optimizer.clone(),
            group: model.group().clone(),
            transport: model.mesh().transport.clone(),
        })
    }

    fn weight_item(&self, own: &Recorded) -> Result<FileTensor, Error> {
        let mut item = match self.sharded(&own.path) {
            Some((sharded, weight)) => {
                self.item(own, sharded.slices(weight.entry).map(|it| it.value.into()))
            }
            None => self.item(own, [own.tensor.clone()].into_iter()),
        };
        // The back end decides the type and size of quantized and bool tensors on the host, so read them to find out.
        if own.tensor.is_quantized() || own.tensor.dtype().is_bool() {
            let transport = &self.state.model.mesh().transport;
            let data = transport.read(own.tensor.clone())?;
            (item.form.dtype, item.form.bytes) = (data.dtype(), data.as_bytes().len());
        }
        Ok(item)
    }

    /// Returns the moving average of the tensor `own` for the checkpoint, or `None` if the tensor has no average.
    fn average_item(&self, own: &Recorded) -> Option<FileTensor> {
        let (average, sharded) = (&self.state.average, self.sharded(&own.path));
        let own_len = sharded.and_then(|(sharded, weight)| sharded.own_len(weight.entry));
        let key = Some((own.path.clone(), own.id))
            .filter(|key| average.has(key, own_len.unwrap_or(own.tensor.len())))?;
        let pieces = average
            .pieces(&key)
            .filter(|_| sharded.is_none() || own_len.is_some());
        let mut item = self.item(own, pieces.map(AnyTensor::from));
        let (len, dtype) = (item.form.shape.iter().product(), wide(item.form.dtype));
        (item.form.shape, item.form.dtype, item.form.bytes) =
            (vec![len], dtype, len * dtype.size());
        item.is_average = true;
        Some(item)
    }

    /// Prepares the tensor `own` for the checkpoint, with `pieces` as this process's slices of its value. Unless the
    /// tensor is sharded, all processes have the same value, so only the main process keeps them.
    fn item(&self, own: &Recorded, pieces: impl Iterator<Item = AnyTensor>) -> FileTensor {
        let sharded = self.sharded(&own.path).map(|(_, weight)| weight.clone());
        let is_kept = sharded.is_some() || self.state.model.group().is_main();
        FileTensor {
            form: self.form_of(own),
            sharded,
            is_average: false,
            pieces: pieces.filter(|_| is_kept).collect(),
            data: Vec::new(),
        }
    }
}

impl FileTensor {
    fn read(&mut self, transport: &Transport) -> Result<(), Error> {
        let all = self.pieces.drain(..).map(|piece| transport.read(piece));
        self.data.extend(all.collect::<Result<Vec<_>, _>>()?);
        Ok(())
    }

    /// Gathers the whole tensor as it is saved, and returns it in the main process only. All processes must call this.
    fn gather(&mut self, call: &Call, transport: &Transport) -> Result<Option<TensorData>, Error> {
        self.read(transport)?;
        let mut data = std::mem::take(&mut self.data);
        match &self.sharded {
            Some(weight) => match ShardedWeights::join(call, weight, data)? {
                Some(whole) if !self.is_average => weight.to_saved(whole).map(Some),
                other => Ok(other),
            },
            None if data.len() > 1 => Ok(Some(concatenate(&data, self.form.shape.clone()))),
            None => Ok(data.pop()),
        }
    }
}

impl TrainerSnapshot {
    /// Estimates the size of the checkpoint file, assuming an optimizer with two values per weight, such as Adam.
    #[cfg(feature = "train")]
    pub(crate) fn bytes(&self) -> usize {
        let bytes = |items: &[FileTensor]| items.iter().map(|item| item.form.bytes).sum::<usize>();
        3 * bytes(&self.weights) + bytes(&self.average)
    }

    /// Copies all tensors to host memory, so that the snapshot keeps no device memory alive.
    #[cfg(feature = "train")]
    pub(crate) fn move_to_host(&mut self) -> Result<(), Error> {
        for item in self.weights.iter_mut().chain(&mut self.average) {
            item.read(&self.transport)?;
        }
        self.optimizer.move_to_host(&self.transport)
    }

    /// Writes the snapshot to `file`, which only the main process passes, and returns the file before it is renamed
    /// into place. All processes must call this.
    pub(crate) fn write(
        self,
        call: &Call,
        mut file: Option<NewFile>,
    ) -> Result<Option<NewFile>, Error> {
        let mut nowhere = std::io::sink();
        let (out, path): (&mut dyn Write, _) = match &mut file {
            Some(file) => (&mut file.writer, &*file.path),
            None => (&mut nowhere, Path::new("")),
        };
        catch_stage("save", || self.write_records(call, Writer::new(out, path)))?;
        Ok(file)
    }

    fn write_records(self, call: &Call, mut file: Writer<'_>) -> Result<(), Error> {
        let mut write_record = |mut items: Vec<FileTensor>, scalars, topic| {
            let forms = Vec::from_iter(items.iter().map(|item| item.form.clone()));
            file.begin(forms.clone(), scalars)?;
            for round in rounds(&forms) {
                call.all_gather(topic, ())?;
                for item in &mut items[round] {
                    if let Some(data) = item.gather(call, &self.transport)? {
                        file.tensor(data, &item.form)?;
                    }
                }
            }
            Ok::<_, Error>(forms)
        };
        let forms = write_record(self.weights, self.progress.scalars(), "a round of weights")?;
        write_record(self.average, BTreeMap::new(), "a round of the average")?;
        file.extra(self.extra)?;
        // The optimizer's state is left out for parameters that the model no longer has.
        let mut seen = HashSet::new();
        for round in rounds(&forms) {
            call.all_gather("a round of the optimizer's state", ())?;
            let new = forms[round].iter().filter(|form| seen.insert(form.id));
            let ids = Vec::from_iter(new.map(id_of));
            let own = self.optimizer.save_of(&ids, &self.transport)?;
            let whole = self.optimizer.gather(&self.group, call, own)?;
            file.record(whole.labelled(&self.optimizer.blank).into_pack())?;
        }
        file.finish()
    }
}
