//! The file that a run resumes from.
//!
//! It is two burnpacks, one after the other. The first is the model's record, with the trainer's
//! numbers added as scalars. burn reads no further than its end, so the file opens as a plain model.
//! The second is the plain optimizer's record.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::Path;

use burn::module::{Module, ParamId};
use burn::store::burn_pack::{Reader, Scalar, Tensor, Writer};
use burn::tensor::{Bytes, DType, TensorData};

use super::Trainer;
use crate::compat::{SavedState, check_loading, isolate};
use crate::error::{Error, catch_stage};
use crate::file;
use crate::group::MAIN;
use crate::optim::OptimizerState;
use crate::params::{Recorded, load_recorded, recorded, visited_tensors};
use crate::step::{LossScale, TrainState};

/// The newest format, which is the one that is written.
const FORMAT: u64 = 1;

const FORMAT_KEY: &str = "trainer.format";
const STEPS: &str = "trainer.steps";
const OPTIMIZER_BYTES: &str = "trainer.optimizer_bytes";
const LOSS_SCALE: &str = "trainer.loss_scale";
const GOOD_STEPS: &str = "trainer.good_steps";

struct Checkpoint {
    /// By path, each with the id that it was saved under.
    weights: BTreeMap<String, (Option<u64>, TensorData)>,
    optimizer: SavedState,
    steps: u64,
    loss_scale: Option<LossScale>,
}

impl<M: Module> Trainer<M> {
    /// Writes the weights, the optimizer's state, the loss scale and the step count to one file.
    /// Whatever happens meanwhile, the file is the old checkpoint or the new one.
    ///
    /// In a group every process calls it, and the main one writes the file.
    ///
    /// The weights also open in a bare model, with burn's `load_file`. Your place in the data, the
    /// scheduler and the random seed are not in it; derive them from [`steps`](Self::steps), and a seed
    /// from the rank too.
    ///
    /// # Errors
    ///
    /// If a device does not answer, or the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let TrainState {
            model, optimizer, ..
        } = &self.state;
        model.collectively(|call| {
            model.open((call, "`save`"), || Ok(Vec::new()), ())?;
            model.check_same(call)?;
            let own = self.recovery.save(optimizer, &model.mesh().transport)?;
            let state = optimizer.gather((model.group(), call), own)?;
            if model.group().is_main() {
                self.write(path.as_ref(), state)?;
            }
            call.vote()
        })
    }

    fn write(&self, path: &Path, optimizer: SavedState) -> Result<(), Error> {
        let transport = &self.state.model.mesh().transport;
        let pack = |Recorded { path, id, tensor }| {
            let (bytes, shape, dtype) = transport.read_any(tensor)?.into_parts();
            Ok(Tensor::new(path, dtype, shape, Some(id.val()), bytes))
        };
        let tensors = self.tensors("save")?.into_iter().map(pack);
        let tensors = tensors.collect::<Result<_, Error>>()?;
        let optimizer = optimizer.into_bytes()?;

        let mut writer = Writer::new(tensors)
            .with_scalar(FORMAT_KEY, FORMAT.into())
            .with_scalar(STEPS, self.state.steps.into())
            .with_scalar(OPTIMIZER_BYTES, optimizer.len().into());
        if let Some(LossScale { value, good_steps }) = self.state.precision.loss_scale {
            writer = writer.with_scalar(LOSS_SCALE, value.into());
            writer = writer.with_scalar(GOOD_STEPS, good_steps.into());
        }
        let weights = (writer.into_bytes())
            .map_err(|error| Error::format(format!("cannot record the model: {error}")))?;
        file::replace(path, &[&weights, &optimizer])
    }

    /// Goes on from a checkpoint of the same model and optimizer, saved with any number of devices and
    /// processes. In a group every process calls it, and the main one reads the file.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, is damaged, comes from a later version of this crate, or belongs
    /// to another model or kind of optimizer. Nothing has changed then.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        let (path, model) = (path.as_ref(), &self.state.model);
        let (module, checkpoint) = model.collectively(|call| {
            model.open((call, "`load`"), || Ok(Vec::new()), ())?;
            let read = || {
                let bytes = file::read(path)?;
                let len = bytes.len();
                Ok((
                    (),
                    vec![TensorData::from_bytes_vec(bytes, [len], DType::U8)],
                ))
            };
            let ((), mut data) = call.broadcast((MAIN, "the checkpoint"), read)?;
            let loaded = self.unpack(path, data.remove(0).into_parts().0)?;
            call.vote().map(|()| loaded)
        })?;

        self.recovery.forget_backups();
        self.skipped = 0;
        self.state.model.replace(module);
        let blank = self.state.optimizer.blank.clone();
        self.state.optimizer = OptimizerState::loaded(blank, checkpoint.optimizer);
        self.state.steps = checkpoint.steps;
        if let Some(scale) = &mut self.state.precision.loss_scale {
            *scale = checkpoint.loss_scale.unwrap_or_default();
        }
        Ok(())
    }

    /// The module with the weights in `bytes`, and the rest of that checkpoint under this model's ids.
    fn unpack(&self, path: &Path, bytes: Bytes) -> Result<(M, Checkpoint), Error> {
        let mut checkpoint = Checkpoint::parse(bytes)
            .map_err(|reason| Error::format(format!("cannot load {}: {reason}", path.display())))?;
        let own = self.tensors("load")?;
        checkpoint.check(&own)?;

        // Ids are random, and the optimizer's groups may name those of this model.
        let saved_id = |own: &Recorded| Some((checkpoint.weights[&own.path].0?, own.id));
        let ids: HashMap<u64, ParamId> = own.iter().filter_map(saved_id).collect();
        checkpoint.optimizer = checkpoint.optimizer.rename(|id| ids.get(&id).copied());
        let state = &checkpoint.optimizer;
        if state.has_tensors() {
            check_loading()?;
        }
        let foreign = state.foreign_to(&self.state.optimizer.blank)?;
        if let Some(first) = own.iter().find(|own| foreign.contains(&own.id)) {
            return Err(Error::format(format!(
                "cannot load {}: its state for `{}` is of another kind of optimizer; resume with \
                 the one that it was saved with, or take the weights alone with `load_file`",
                path.display(),
                first.path
            )));
        }

        let values = own
            .iter()
            .filter_map(|own| checkpoint.weights.remove(&own.path));
        let values = values.map(|(_, data)| data).collect();
        let model = &self.state.model;
        let load = || {
            let module = load_recorded(isolate::<M>(model), values);
            let tensors = visited_tensors(&module)
                .into_iter()
                .map(|found| found.tensor);
            Ok((Vec::from_iter(tensors), module))
        };
        let (placement, transport) = (model.placement()?, &model.mesh().transport);
        let loaded = transport.compute(placement.topology.home(), || catch_stage("load", load));
        Ok((loaded.wait()?.1, checkpoint))
    }

    fn tensors(&self, stage: &'static str) -> Result<Vec<Recorded>, Error> {
        // `valid` applies the updates that wait in running statistics.
        catch_stage(stage, || Ok(recorded(&M::valid(&self.state.model))))
    }
}

fn damaged(detail: impl Display) -> String {
    format!(
        "it is cut off, damaged or no checkpoint ({detail}); use one that `Trainer::save` wrote"
    )
}

impl Checkpoint {
    fn parse(bytes: Bytes) -> Result<Self, String> {
        let bytes = bytes.shared();
        let reader = Reader::from_bytes(bytes.clone()).map_err(damaged)?;
        let scalars = reader.scalars().clone();
        let count = |key: &str| {
            let count = scalars
                .get(key)
                .and_then(|value| u64::try_from(*value).ok());
            count.ok_or_else(|| damaged(format_args!("it lacks `{key}`")))
        };
        if !scalars.contains_key(FORMAT_KEY) {
            return Err(
                "it is a plain record, without a trainer's state; put it into the model \
                        with `load_file`, before you make the trainer"
                    .to_owned(),
            );
        }
        let format = count(FORMAT_KEY)?;
        if format > FORMAT {
            return Err(format!(
                "it has format {format}, and this version reads up to {FORMAT}; update \
                 burn-data-parallel"
            ));
        }
        let loss_scale = match scalars.get(LOSS_SCALE) {
            Some(&Scalar::Float(value)) => {
                let good_steps = count(GOOD_STEPS)?;
                let scale = Some(LossScale { value, good_steps }).filter(|scale| scale.is_valid());
                Some(scale.ok_or_else(|| damaged("its loss scale is out of range"))?)
            }
            _ => None,
        };

        let mut optimizer = SavedState::default();
        let start = (bytes.len() as u64).checked_sub(count(OPTIMIZER_BYTES)?);
        let tail = start.and_then(|start| bytes.view(start as usize, bytes.len()).ok());
        tail.and_then(|tail| optimizer.add_bytes(tail).ok())
            .ok_or_else(|| damaged("the optimizer's state cannot be read"))?;
        let unpack = |tensor: Tensor| {
            let (path, dtype, shape, id, bytes) = tensor.into_parts().map_err(damaged)?;
            let data = TensorData::try_from_bytes(bytes, shape, dtype).map_err(damaged)?;
            Ok((path, (id, data)))
        };
        let weights = reader.into_tensors().map_err(damaged)?.into_iter();
        Ok(Self {
            weights: weights.map(unpack).collect::<Result<_, String>>()?,
            steps: count(STEPS)?,
            optimizer,
            loss_scale,
        })
    }

    /// Refuses the checkpoint of another model than the one with these tensors.
    fn check(&self, own: &[Recorded]) -> Result<(), Error> {
        let kind = |dtype: DType| (dtype.is_bool(), dtype.is_int() || dtype.is_uint());
        let (mut problems, mut unused) = (Vec::new(), BTreeMap::from_iter(&self.weights));
        for Recorded { path, tensor, .. } in own {
            let (shape, dtype) = (tensor.shape(), tensor.dtype());
            match unused.remove(path) {
                None => problems.push(format!(
                    "`{path}` is in the model, but not in the checkpoint"
                )),
                Some((_, data)) if *data.shape() != shape || kind(data.dtype()) != kind(dtype) => {
                    problems.push(format!(
                        "`{path}` is {dtype:?} {:?} in the model, but {:?} {:?} in the checkpoint",
                        shape.as_slice(),
                        data.dtype(),
                        data.shape().as_slice(),
                    ));
                }
                Some(_) => {}
            }
        }
        let unused = unused.into_keys();
        problems.extend(
            unused.map(|path| format!("`{path}` is in the checkpoint, but not in the model")),
        );
        if problems.is_empty() {
            return Ok(());
        }
        let cure = "the checkpoint is another model's; build the model as it was when it was saved";
        problems.insert(0, cure.to_owned());
        Err(Error::Mismatch { problems })
    }
}
