//! `ShardedTrainer`, the `Trainer` for a model that does not fit one device.
//!
//! It trains a module in which a one-element *placeholder* replaces each large weight. The real weights are split among
//! the processes, which `sharded_weights/` implements. This folder has the public methods.

mod pytorch;

use std::sync::atomic::Ordering::Relaxed;

use burn::module::{Lora, Module, ParamGroup};
use burn::optim::ModuleOptimizer;
use burn::tensor::Device;

use crate::comm::group::ProcessGroup;
use crate::compat::Kind;
use crate::error::Error;
use crate::params::overwrite;
use crate::train::sharded_weights::{ShardedWeights, cut};
use crate::train::trainer::{Sharded, Trainer, TrainerConfig};
use crate::util::panics::catch_stage;
use crate::wrapper::{DataParallel, DataParallelConfig, NotWrapped};

/// Trains a model that is larger than one device, as PyTorch's FSDP does.
///
/// Each process of a group has one device, and an Nth of each large weight, of its gradient and of its optimizer's
/// state. A weight is fetched just before it is used, and dropped after. The answer is that of one device, and the
/// options, the closures and the checkpoints are those of a [`Trainer`]. Every method that returns a `Result` is
/// collective, except `ema`.
///
/// ```
/// use burn::{nn::LinearConfig, optim::AdamWConfig, prelude::*};
/// use burn_data_parallel::{Loss, ProcessGroup, TrainerConfig};
///
/// let group = ProcessGroup::from_env()?;
/// let device = group.devices()[0].clone().autodiff();
/// let net = LinearConfig::new(256, 256).init(&device); // burn draws no weight yet
/// let mut trainer = TrainerConfig::new().init_sharded(net, &group, &device, AdamWConfig::new().init())?;
///
/// let own_rows = Tensor::<2>::ones([4, 256], &device);
/// trainer.step(1e-3, own_rows, |net, x| Loss::mean(net.forward(x).square().mean()))?;
/// assert_eq!(trainer.into_model()?.weight.dims(), [256, 256]);
/// # Ok::<(), burn_data_parallel::Error>(())
/// ```
pub type ShardedTrainer<M> = Trainer<M, Sharded>;

impl TrainerConfig {
    /// Makes a trainer that shards the weights of `net` among the processes of `group`, each of which computes on its
    /// `device`.
    ///
    /// burn's layers initialize their weights only when those are first used. If you pass such a model unused and keep
    /// no clone of it, no process ever holds the whole model. The main process's weights and optimizer state are used.
    ///
    /// # Errors
    ///
    /// The errors of [`init`](Self::init). Also if something needs whole weights, as `with_recovery` and optimizers
    /// such as Muon do, if a plain `BatchNorm` trains, or if `device` belongs to a worker.
    pub fn init_sharded<M: NotWrapped>(
        &self,
        net: M,
        group: &ProcessGroup,
        device: &Device,
        optimizer: ModuleOptimizer,
    ) -> Result<ShardedTrainer<M>, Error> {
        let timeout = self
            .timeout
            .filter(|it| !it.is_zero())
            .unwrap_or(group.timeout());
        let (module, sharded) = group.call_within(timeout, |call| {
            self.check_sharded(device)?;
            let cut = catch_stage("replicate", || cut(net, call, device))?;
            call.vote().map(|()| cut)
        })?;
        // `DataParallel` handles only the small, unsharded tensors, which are too few to gain from overlapping their
        // reduction with the backward pass.
        let config = DataParallelConfig::new()
            .with_group(group)
            .with_overlap(false)
            .with_timeout(self.timeout.unwrap_or(timeout));
        let model = config.init(module, [device.clone()])?;
        model.placement()?.layout.check_untied::<M>(&model)?;
        self.check_norms(&model, &sharded)?;
        let mut trainer = self.build_sharded(model, sharded, &optimizer)?;
        let state = &mut trainer.state;
        state.model.collectively(|call| {
            let sharded = state.sharded.as_ref();
            state.optimizer.divide(&state.model, sharded, call)?;
            call.vote()
        })?;
        Ok(trainer)
    }

    fn build_sharded<M: Module>(
        &self,
        model: DataParallel<M>,
        sharded: ShardedWeights,
        optimizer: &ModuleOptimizer,
    ) -> Result<ShardedTrainer<M>, Error> {
        model
            .engine
            .awaits_weights
            .fetch_or(self.gather_once, Relaxed);
        let mut trainer = self.build(model, optimizer)?;
        trainer.state.sharded = Some(sharded);
        trainer.state.gathers_once = self.gather_once;
        Ok(trainer)
    }

    /// Refuses a plain `BatchNorm` that trains in a group, or together with LoRA and a compute type.
    fn check_norms<M: Module>(
        &self,
        model: &DataParallel<M>,
        sharded: &ShardedWeights,
    ) -> Result<(), Error> {
        // With a compute type, `BatchNorm` carries a reparameterization hook, which is lost when the LoRA adapters are
        // taken off the module.
        let loses_its_hook = sharded.has_adapters() && self.compute_dtype.is_some();
        let Some(layer) = model.placement()?.layout.training_norm::<M>(model) else {
            return Ok(());
        };
        let reason = match () {
            () if !model.group().is_alone() => "would go by each process's own rows",
            () if loses_its_hook => "cannot keep its statistics beside LoRA in a compute type",
            () => return Ok(()),
        };
        Err(Error::config(format!(
            "{layer} {reason}; make it a `SyncBatchNorm`, or freeze it"
        )))
    }

    fn check_sharded(&self, device: &Device) -> Result<(), Error> {
        let reason = match () {
            () if self.recovery => {
                "`with_recovery` needs whole weights at home; drop the option, and `save` now and then"
            }
            () if Kind::of(device) == Kind::Remote => {
                "weights cannot be sharded on a worker; run the program itself on that machine"
            }
            () => return Ok(()),
        };
        Err(Error::config(reason))
    }
}

impl<M: Module> ShardedTrainer<M> {
    /// Ends training, and returns the whole model in every process. The model has to fit each process's device.
    pub fn into_model(self) -> Result<M, Error> {
        self.sharded_weights()
            .gather_model(self.state.model(), "`into_model`")
    }

    /// Stops training the parameters in `group`, as burn's `freeze_group` does. Every process must make the same change
    /// between the same two updates. The optimizer's state of those parameters is kept in the main process's host
    /// memory.
    pub fn freeze_group(&mut self, group: ParamGroup) {
        let model = self.state.model_mut();
        model.replace(M::clone(model).freeze_group(group));
    }

    /// Undoes [`freeze_group`](Self::freeze_group), also for parameters that were frozen from the start.
    pub fn unfreeze_group(&mut self, group: ParamGroup) {
        let model = self.state.model_mut();
        model.replace(M::clone(model).unfreeze_group(group));
    }

    /// Freezes the model and adds LoRA adapters, as burn's `apply_lora` does. burn's method initializes every weight,
    /// so use this method for a model that is too large for one device. Every process holds the whole adapters, with
    /// the main process's values.
    ///
    /// # Errors
    ///
    /// If the processes differ in `lora`. Nothing has changed then.
    pub fn apply_lora(&mut self, lora: Lora) -> Result<(), Error> {
        let (model, old) = (self.state.model(), self.sharded_weights());
        let mut adapted = model.twin()?;
        let sharded = model.collectively(|call| {
            let facts = || Ok(vec![format!("LoRA with an alpha of {}", lora.alpha)]);
            model.open(call, "`apply_lora`", facts, ())?;
            let apply = || Ok(old.change_outline(M::clone(&adapted), |net| net.apply_lora(lora)));
            let module = catch_stage("replicate", apply)?;
            let sharded = old.renumbered(&module)?;
            adapted.replace(module);
            self.config.check_norms(&adapted, &sharded)?;
            adapted.take_main_weights(call)?;
            call.vote().map(|()| sharded)
        })?;
        self.state.model_mut().replace(M::clone(&adapted));
        self.state.sharded = Some(sharded);
        Ok(())
    }

    /// Returns a trainer whose sharded weights are the moving average that [`with_ema`](TrainerConfig::with_ema) keeps,
    /// or `None` without that option. Use its `evaluate`, `infer`, `export_pytorch` or `into_model`. It has no
    /// optimizer state.
    ///
    /// # Errors
    ///
    /// If this process's device has failed. The call is not collective, so other processes are not affected.
    pub fn ema(&self) -> Result<Option<Self>, Error> {
        let (model, mut sharded) = (self.state.model(), self.sharded_weights().clone());
        let Some(mut values) = self.state.average_values()? else {
            return Ok(None);
        };
        for entry in sharded.entries() {
            if let Some(elements) = values[entry].take() {
                sharded.set_own_elements(entry, elements);
            }
        }
        let mut twin = model.twin()?;
        twin.replace(overwrite(M::clone(&twin), values));
        let blank = &self.state.optimizer.blank;
        self.config.build_sharded(twin, sharded, blank).map(Some)
    }

    fn sharded_weights(&self) -> &ShardedWeights {
        self.state
            .sharded
            .as_ref()
            .expect("`init_sharded` has made them")
    }
}
