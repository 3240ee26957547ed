//! Loading a checkpoint: the main process reads the file, and sends each process its tensors.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use burn::module::Module;
use burn::tensor::{DType, TensorData};

use super::format::{Checkpoint, SavedProgress, USER_STATE, cannot_load, fetch};
use super::{id_of, rounds};
use crate::comm::group::{Call, MAIN};
use crate::compat::{Form, SavedState};
use crate::error::Error;
use crate::params::places;
use crate::train::optim::OptimizerState;
use crate::train::sharded_weights::{ShardedWeights, distribute};
use crate::train::step::Average;
use crate::train::trainer::Trainer;
use crate::util::panics::catch_stage;
use crate::util::tensor::Flat;

/// The state of one process while a checkpoint is being loaded.
struct Load<'a> {
    call: &'a Call,
    path: &'a Path,
    /// The open checkpoint in the main process, and an empty one in the others.
    file: Checkpoint,
    /// The name, type and shape of each tensor of the model that is being loaded into.
    own: Vec<Form>,
}

impl<M: Module, W> Trainer<M, W> {
    pub(super) fn read<E>(
        &mut self,
        path: &Path,
        decode: impl FnOnce(Option<&[u8]>) -> Result<E, Error>,
    ) -> Result<E, Error> {
        let model = &self.state.model;
        // The sharded weights are loaded into a clone, so that a failure changes nothing.
        let mut sharded = self.state.sharded.clone();
        let (progress, extra, module, average, optimizer) = model.collectively(|call| {
            model.open(call, "`load`", || Ok(Vec::new()), ())?;
            let own = Vec::from_iter(self.tensors("load")?.iter().map(|own| self.form_of(own)));
            let mut load = Load {
                call,
                path,
                file: Checkpoint::default(),
                own,
            };
            let (progress, averaged, extra) = load.open()?;
            self.check_left_out(&progress.left_out, call)?;
            let extra = decode(extra.as_ref().map(TensorData::as_bytes))?;
            let optimizer = self.read_optimizer(&mut load)?;
            let module = self.read_weights(&load, &progress, &mut sharded)?;
            let average = self.read_average(&load, &averaged)?;
            call.vote()
                .map(|()| (progress, extra, module, average, optimizer))
        })?;

        self.skipped = 0;
        let state = &mut self.state;
        state.model.replace(module);
        state.precision.release();
        (state.optimizer, state.average, state.sharded) = (optimizer, average, sharded);
        for place in places::<M>(&state.model) {
            if !progress.left_out.contains_key(&place.path) {
                state.trained.insert(place.path);
            }
        }
        (state.steps, state.attempts) = (progress.steps, progress.attempts);
        state.seed_salt = progress.seed_salt;
        state.average.is_current = progress.is_average_current;
        if let Some(scale) = &mut state.precision.loss_scale {
            *scale = progress.loss_scale.unwrap_or_default();
        }
        Ok(extra)
    }

    fn read_weights(
        &self,
        load: &Load<'_>,
        progress: &SavedProgress,
        sharded: &mut Option<ShardedWeights>,
    ) -> Result<M, Error> {
        let (tensors, transport) = (self.tensors("load")?, &self.state.model.mesh().transport);
        let starts =
            HashSet::<_>::from_iter(rounds(&load.own).into_iter().map(|round| round.start));
        self.state.model.with_recorded(|at| {
            if starts.contains(&at) {
                load.call.all_gather("a round of weights", ())?;
            }
            let name = &load.own[at].name;
            if progress.left_out.contains_key(name) {
                return transport.read(tensors[at].tensor.clone());
            }
            let saved = || fetch(&load.file.weights[name], load.path);
            distribute(load.call, sharded.as_mut(), name, transport, saved)
        })
    }

    fn read_average(&self, load: &Load<'_>, averaged: &HashSet<String>) -> Result<Average, Error> {
        let (model, mut average) = (&self.state.model, self.state.average.emptied());
        let (placement, is_wanted) = (model.placement()?, average.is_on());
        let (home, transport) = (placement.topology.home(), &model.mesh().transport);
        let is_averaged = |own: &&Form| averaged.contains(&own.name);
        for round in rounds(&load.own).into_iter().filter(|_| is_wanted) {
            load.call.all_gather("a round of the average", ())?;
            for own in load.own[round].iter().filter(is_averaged) {
                let saved = || fetch(&load.file.average[&own.name], load.path);
                let value = catch_stage("load", || match self.sharded(&own.name) {
                    Some((sharded, weight)) => {
                        let whole = (load.call.rank() == MAIN).then(saved).transpose()?;
                        let here = sharded.scatter(load.call, weight.entry, whole, transport)?;
                        // A process that holds no slice of this sharded weight has a one-element placeholder for it, so
                        // its moving average has one element too.
                        Ok(here.unwrap_or_else(|| Flat::zeros([1], &home.device)))
                    }
                    None => {
                        let data = distribute(load.call, None, &own.name, transport, saved)?;
                        let upload =
                            || Ok(transport.drivers.devices.upload(data, home).into_flat());
                        transport.compute(home, upload)
                    }
                })?;
                average.set((own.name.clone(), id_of(own)), value, home);
            }
        }
        Ok(average)
    }

    fn read_optimizer(&self, load: &mut Load<'_>) -> Result<OptimizerState, Error> {
        let (model, mut optimizer) = (&self.state.model, self.state.optimizer.emptied());
        let call = load.call;
        if !call.is_alone() {
            optimizer.divide(model, self.state.sharded.as_ref(), call)?;
        }
        for round in rounds(&load.own) {
            call.all_gather("a round of the optimizer's state", ())?;
            let mut whole = SavedState::default();
            for own in &load.own[round] {
                let Some(mut state) = load.file.optimizer.remove(id_of(own)) else {
                    continue;
                };
                if !state.take_labels(&optimizer.blank) || state.is_foreign_to(&optimizer.blank)? {
                    let reason = format_args!(
                        "its state for `{}` is of another kind of optimizer; resume with the one that it was saved with, \
                         or take the weights alone with `load_file`",
                        own.name
                    );
                    return Err(cannot_load(load.path, reason));
                }
                whole.append(state.fetch()?);
            }
            optimizer.take_in(call, whole)?;
        }
        Ok(optimizer)
    }
}

impl Load<'_> {
    /// Opens the file in the main process, and checks that it fits the model. Returns the file's counters, the paths of
    /// the tensors that have a moving average, and the user's own state.
    fn open(&mut self) -> Result<(SavedProgress, HashSet<String>, Option<TensorData>), Error> {
        let open = || {
            let progress;
            (self.file, progress) = Checkpoint::open(self.path)?;
            let forms = Vec::from_iter(self.file.weights.values().map(Form::of));
            let averaged = HashSet::<_>::from_iter(self.file.average.keys().cloned());
            let extra = Vec::from_iter(self.file.extra(USER_STATE, self.path)?);
            Ok(((progress, forms, averaged), extra))
        };
        let ((progress, forms, averaged), mut extra) =
            self.call.broadcast(MAIN, "the checkpoint", open)?;
        let is_saved = |own: &&Form| !progress.left_out.contains_key(&own.name);
        check(self.own.iter().filter(is_saved), &forms)?;

        // Parameter ids are random, and the optimizer's parameter groups may name this model's ids, so the saved
        // optimizer state is moved to those ids. Cloned parameters share an id, and their state goes to the clone whose
        // path was saved with it.
        let mut ids = HashMap::new();
        for own in &self.own {
            let Some(saved) = self.file.weights.get(&own.name).and_then(|it| it.param_id) else {
                continue;
            };
            if self.file.optimizer.path_of(saved.into()) == Some(&own.name)
                || !ids.contains_key(&saved)
            {
                ids.insert(saved, id_of(own));
            }
        }
        self.file.optimizer =
            std::mem::take(&mut self.file.optimizer).rename(|id| ids.get(&id).copied());
        Ok((progress, averaged, extra.pop()))
    }
}

/// Returns an error unless a checkpoint's `saved` tensors match the model's `own` in name, shape and kind of element.
fn check<'a>(own: impl Iterator<Item = &'a Form>, saved: &[Form]) -> Result<(), Error> {
    let kind = |dtype: DType| (dtype.is_bool(), dtype.is_int() || dtype.is_uint());
    let mut unused = BTreeMap::from_iter(saved.iter().map(|form| (&form.name, form)));
    let mut problems = Vec::new();
    for form in own {
        let (name, dtype, shape) = (&form.name, &form.dtype, &form.shape);
        match unused.remove(name) {
            None => problems.push(format!(
                "`{name}` is in the model, but not in the checkpoint"
            )),
            Some(saved) if saved.shape != *shape || kind(saved.dtype) != kind(*dtype) => problems
                .push(format!(
                    "`{name}` is {dtype:?} {shape:?} in the model, but {:?} {:?} in the checkpoint",
                    saved.dtype, saved.shape
                )),
            Some(_) => {}
        }
    }
    let surplus = |name| format!("`{name}` is in the checkpoint, but not in the model");
    problems.extend(unused.into_keys().map(surplus));
    if !problems.is_empty() {
        let cure = "the checkpoint is another model's; build the model as it was when it was saved";
        problems.insert(0, cure.to_owned());
    }
    Error::unless_empty(problems)
}
