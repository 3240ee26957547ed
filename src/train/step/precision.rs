//! Mixed precision. This file hides from the step whether the replicas compute in the weights' own type.
//!
//! If the types differ, the model's own weights are the *masters*. The replicas run a copy of the module in the compute
//! type, which has a cache of its own. Each owner also keeps the masters of its slices, so a step sends masters in one
//! direction only: to the home device, where the model has to be up to date.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use burn::module::Module;
use burn::tensor::{DType, FloatDType};

use super::loss_scale::LossScale;
use crate::comm::collective::{LateGather, NewWeights, Slice, Sliced};
use crate::compat::Late;
use crate::device::Endpoint;
use crate::device::report::Content;
use crate::engine::weights::{Placement, WeightCache, own_statistics};
use crate::error::{Error, FaultKind};
use crate::params::{Edit, Entry, Layout, Role, cast_weights, edit, places, read};
use crate::train::optim::ShardedUpdate;
use crate::util::panics::catch;
use crate::util::tensor::{Flat, cast, is_half};
use crate::wrapper::DataParallel;

pub(crate) struct Precision<M> {
    /// The type that the replicas compute in, or `None` if they compute in the weights' own type.
    pub(crate) dtype: Option<DType>,
    /// The loss scale, if the compute type is f16.
    pub(crate) loss_scale: Option<LossScale>,
    /// The devices that are known to support the compute type.
    able: Vec<Endpoint>,
    /// The model's cache of per-device weights when `weights`, `cache` and `masters` were made. The model gets a new
    /// cache whenever it changes, so another cache means that those fields are stale.
    source: Weak<WeightCache<M>>,
    /// The parameters cast to the mixed-precision compute type, on the model's own device, as edits to apply to the
    /// module.
    weights: Vec<Edit>,
    cache: Arc<WeightCache<M>>,
    /// The full-precision master weights of each parameter slice, which the last step has left on the device that
    /// updates that slice.
    masters: HashMap<Slice, Flat>,
}

impl<M: Module> Precision<M> {
    pub(crate) fn new(dtype: Option<FloatDType>, model: &DataParallel<M>) -> Result<Self, Error> {
        let mut precision = Self {
            dtype: dtype.map(DType::from),
            loss_scale: (dtype == Some(FloatDType::F16)).then(LossScale::default),
            able: Vec::new(),
            source: Weak::new(),
            weights: Vec::new(),
            cache: WeightCache::new(Arc::default()),
            masters: HashMap::new(),
        };
        if let Some(dtype) = precision.dtype {
            model.attempt(|| precision.check(dtype, model))?;
        }
        Ok(precision)
    }

    fn check(&mut self, dtype: DType, model: &DataParallel<M>) -> Result<(), Error> {
        let (placement, transport) = (model.placement()?, &model.mesh().transport);
        let is_coarse = |entry: &Entry| entry.role == Role::Trainable && is_half(entry.dtype);
        if let Some(index) = placement.layout.entries.iter().position(is_coarse) {
            return Err(Error::config(format!(
                "`with_compute_dtype` needs f32 master weights, but `{}` is {:?}; load the model \
                 with `cast_to_module_dtype`, or train it as it is, without that option",
                places::<M>(model)[index].path,
                placement.layout.entries[index].dtype
            )));
        }
        if dtype == DType::F16 && placement.layout.has_rms_norm {
            return Err(Error::config(
                "the backward pass of burn's RmsNorm overflows in f16 on values above 256, and gives wrong \
                 gradients that look sound; use bf16",
            ));
        }
        for endpoint in &placement.topology.devices {
            if self.able.contains(endpoint) {
                continue;
            }
            // `supports_dtype` queries a remote device without a timeout, so first check that the device answers.
            transport.sync([endpoint])?;
            let is_able = catch(|| endpoint.device.supports_dtype(dtype));
            if !is_able.map_err(|message| endpoint.fault(FaultKind::Lost, message))? {
                return Err(Error::config(format!(
                    "{} cannot compute in {dtype:?}; choose another type for `with_compute_dtype`, \
                     or do without that device",
                    endpoint.name
                )));
            }
            self.able.push(endpoint.clone());
        }
        Ok(())
    }

    /// Casts the weights to the mixed-precision compute type again, if something other than a training step has changed
    /// `model`.
    pub(super) fn refresh(&mut self, model: &DataParallel<M>) -> Result<(), Error> {
        let source = Arc::downgrade(&model.cache);
        let Some(dtype) = self.dtype.filter(|_| !self.source.ptr_eq(&source)) else {
            return Ok(());
        };
        (self.weights, self.masters) = Default::default();
        self.check(dtype, model)?;
        let weights = cast_weights::<M>(model, &model.placement()?.layout, dtype);
        let as_edit = |new: Option<Flat>| new.map_or(Edit::Keep, Edit::Update);
        self.weights = weights.into_iter().map(as_edit).collect();
        (self.source, self.cache) = (source, self.cache.fork(false));
        Ok(())
    }

    /// Returns the full-precision weights of each parameter slice that this process updates, each on the device that
    /// runs the optimizer for it.
    pub(super) fn values(
        &mut self,
        update: &ShardedUpdate<'_>,
        model: &DataParallel<M>,
    ) -> Result<Vec<Sliced<Flat>>, Error> {
        if self.dtype.is_none() {
            return update.values::<M>(model, &model.cache);
        }
        let is_missing = |slice: &&Slice| !self.masters.contains_key(slice);
        let missing =
            HashSet::<_>::from_iter(update.slices().filter(is_missing).map(|it| it.entry));
        let at_home = read::<M>(model, |entry| missing.contains(&entry));
        let mut values = update.local.scatter(at_home, Content::Weights)?;
        let kept = update.slices().filter(|it| !missing.contains(&it.entry));
        values.extend(kept.map(|slice| Sliced::new(slice, self.masters[slice].clone())));
        Ok(values)
    }

    /// Returns the copy of the model `master` that the replicas run. It is in the mixed-precision compute type, if
    /// there is one, and does not share its running statistics with `master`.
    pub(super) fn module(&self, master: &M, layout: &Layout) -> M {
        let module = own_statistics(master, layout);
        match self.dtype {
            Some(_) => edit(module, |at| self.weights[at].clone()),
            None => module,
        }
    }

    /// The cache of the devices' copies of the module that the replicas run. Without a compute type it is the model's
    /// cache.
    pub(crate) fn cache<'a>(&'a self, model: &'a DataParallel<M>) -> &'a WeightCache<M> {
        self.dtype.map_or(&model.cache, |_| &self.cache)
    }

    /// Stores a step's `new` weights in `model` and, under mixed precision, in the low-precision copy that the replicas
    /// run. `computed` is the module that the replicas have just run, with the description of its tensors and devices.
    pub(super) fn commit(
        &mut self,
        new: NewWeights,
        masters: Vec<Sliced<Flat>>,
        model: &mut DataParallel<M>,
        placement: &Arc<Placement>,
        computed: &(M, Arc<Placement>),
    ) {
        let late = new.late.map(LateGather::start).unwrap_or_default();
        let Some(dtype) = self.dtype else {
            return model.take_step(placement, new.computed, &late);
        };
        model.take_step(placement, new.masters, &late);
        for weight in &new.computed {
            self.weights[weight.index] = Edit::Update(weight.at_home());
        }
        for (index, master) in late.iter().cloned() {
            let dtype = placement.layout.entries[index].type_under(Some(dtype));
            self.weights[index] = Edit::Late(Late::new(move || cast(master.wait(), dtype)));
        }
        // `after_step` also returns a module with the `late` weights, which are still being all-gathered and are not in
        // the compute type. That is harmless, because only the new cache is kept.
        (_, self.cache) = self
            .cache
            .after_step(&computed.0, &computed.1, new.computed, &late);
        self.masters = masters.into_iter().map(|it| (it.slice, it.value)).collect();
        self.source = Arc::downgrade(&model.cache);
    }

    /// Frees the low-precision weights, the slices of master weights and the devices' copies of the module, so that the
    /// next step makes them anew.
    pub(crate) fn release(&mut self) {
        (self.weights, self.masters, self.source) = Default::default();
        self.cache = WeightCache::new(Arc::default());
    }
}
