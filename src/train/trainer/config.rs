//! The options of a trainer.

use std::marker::PhantomData;
use std::time::Duration;

use burn::config::Config;
use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burn::tensor::FloatDType;
use derive_setters::Setters;
use serde::{Deserialize, Serialize};

use super::Trainer;
use crate::comm::group::option_facts;
use crate::error::Error;
use crate::train::recovery::Recovery;
use crate::train::step::TrainState;
use crate::wrapper::DataParallel;

/// The options of a [`Trainer`]. By default it does what the plain optimizer does, and no more.
///
/// It is a burn [`Config`], so it can be saved and loaded.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[serde(default, deny_unknown_fields)]
#[must_use = "call `init` to make the trainer"]
#[setters(prefix = "with_", strip_option)]
pub struct TrainerConfig {
    /// Scales the gradients down where the L2 norm of all of them together is above this limit, as
    /// PyTorch's `clip_grad_norm_` does. burn's own `GradientClipping` clips each tensor separately.
    clip_norm: Option<f64>,

    /// Runs the forward and backward passes in this type, usually bf16. The model keeps its f32 weights,
    /// which the optimizer updates, and gradients are added up in f32.
    ///
    /// The closure receives the module with its parameters cast, as are those of a [`Shared`](crate::Shared) model.
    /// Your data and running state keep their types. Pass a float that meets a weight through
    /// [`autocast`](crate::autocast), and cast logits to f32 before the loss.
    ///
    /// In f16 the loss is scaled so that small gradients survive. The scale starts at 2¹⁵, halves
    /// when gradients overflow, which skips that update, and doubles after 2,000 good ones.
    pub(crate) compute_dtype: Option<FloatDType>,

    /// Keeps training when a device dies or stays silent for the timeout. The update is retried on the other devices
    /// with the whole batch, and [`Update::lost`](crate::Update::lost) lists the lost devices. A worker that comes back
    /// on its address rejoins between two updates.
    ///
    /// The optimizer's state stays on the model's own device, so any number of other devices may die at once. Keep the
    /// model on a local device, because the model's device must not die.
    ///
    /// A panic in the closure, and a lack of memory, are still errors.
    pub(crate) recovery: bool,

    /// Seeds the devices before each update, from this seed, the [attempt](Trainer::attempts) and the process's rank. A
    /// resumed run then draws the same random numbers as a run that never stopped. A checksum of the first weights is
    /// mixed in too, so that two models draw different numbers.
    ///
    /// The resumed run matches bit for bit with one replica per process, or
    /// [`with_repeatable`](crate::DataParallelConfig::with_repeatable). A back end has one generator per process, so no
    /// other thread may draw from it: neither a batcher, nor another thread of a group.
    seed: Option<u64>,

    /// Keeps an exponential moving average of the weights and the running state with this decay, such as 0.999. The
    /// average is in f32, and [`ema`](Trainer::ema) returns it. It begins at the first weights, and each applied update
    /// sets it to `decay * average + (1 - decay) * weights`.
    ema: Option<f64>,

    /// Lets the optimizer change its state in place. By default it works on a copy, so that a step that fails changes
    /// nothing. With Adam in f32 that copy takes 8 bytes per parameter, divided by the number of devices.
    ///
    /// With this option, a step that fails after the optimizer has begun loses that state. The model keeps the weights
    /// of the step before, and the trainer refuses to step or save until you [`load`](Trainer::load) a checkpoint. A
    /// failure in your closure, and an update that is skipped, still change nothing.
    in_place: bool,

    #[setters(skip)]
    pub(super) leaves_frozen_out: bool,

    /// Gathers [sharded weights](Self::init_sharded) once per step or evaluation and keeps them until it ends, rather
    /// than gathering them at each use. A process then needs room for the whole model and its gradients, but not for
    /// the whole optimizer state. This saves traffic where a step has many batches, or uses a weight many times.
    pub(crate) gather_once: bool,

    /// How long a trainer of [sharded weights](Self::init_sharded) waits for another process or for its device. The
    /// default is the timeout of the process group's most recently made `DataParallel`. A trainer that is made from a
    /// `DataParallel` uses [that model's timeout](crate::DataParallelConfig::with_timeout).
    pub(crate) timeout: Option<Duration>,
}

impl Config for TrainerConfig {}

impl TrainerConfig {
    /// Returns the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether checkpoints include the frozen weights, as they do by default. Without them, the checkpoint of a LoRA
    /// run holds little more than the adapters. A weight that has ever trained in the run is always saved.
    ///
    /// To resume from such a checkpoint, give the model the same frozen weights first. [`load`](Trainer::load) compares
    /// a sample of each.
    pub fn with_save_frozen(mut self, save_frozen: bool) -> Self {
        self.leaves_frozen_out = !save_frozen;
        self
    }

    /// Describes the options that must be equal in all processes of a group, so that the processes can compare them.
    pub(super) fn facts(&self) -> Vec<String> {
        let mut facts = option_facts!(self: clip_norm, compute_dtype, ema, gather_once);
        facts.push(format!("`with_save_frozen` as {}", !self.leaves_frozen_out));
        facts
    }

    /// Makes a trainer from `model` and any of burn's optimizers, and keeps the optimizer's existing state. In a group,
    /// the main process's state is used.
    ///
    /// # Errors
    ///
    /// If the clipping norm or the decay is out of range, a device cannot compute in the type asked for, or a
    /// type is asked for and the weights are in half precision themselves. Also for f16 with an `RmsNorm`, for
    /// `with_recovery` together with `with_in_place`, and in a group for `with_recovery` or a plain `BatchNorm` that
    /// trains.
    pub fn init<M: Module>(
        &self,
        model: DataParallel<M>,
        optimizer: ModuleOptimizer,
    ) -> Result<Trainer<M>, Error> {
        self.build(model, &optimizer)
    }

    pub(crate) fn build<M: Module, W>(
        &self,
        model: DataParallel<M>,
        optimizer: &ModuleOptimizer,
    ) -> Result<Trainer<M, W>, Error> {
        if let Some(max) = self.clip_norm.filter(|max| max.is_nan() || *max <= 0.0) {
            return Err(Error::config(format!(
                "`with_clip_norm({max})` would erase every gradient; give a norm above 0, such as 1.0"
            )));
        }
        if let Some(decay) = self.ema.filter(|decay| !(0.0..1.0).contains(decay)) {
            return Err(Error::config(format!(
                "`with_ema({decay})` is no average; give a decay of 0 or more and below 1, such as 0.999"
            )));
        }
        let timeout = model.mesh().transport.timeout;
        if self.timeout.is_some_and(|it| it != timeout) {
            return Err(Error::config(
                "a wrapped model has a timeout of its own; give `with_timeout` to its `DataParallelConfig`",
            ));
        }
        if self.recovery && self.in_place {
            return Err(Error::config(
                "`with_recovery` makes a failed step again, which needs the state that `with_in_place` gives up; \
                 drop one of the two options",
            ));
        }
        if self.recovery && !model.group().is_alone() {
            return Err(Error::config(
                "`with_recovery` cannot be used in a group, whose job ends when a process dies; drop the \
                 option, `save` now and then, and `load` when the job starts again",
            ));
        }
        if !model.group().is_alone() {
            let (coupling, placement) = (&model.engine.coupling, model.placement()?);
            coupling.refuse_norm::<M>(&model, &placement)?;
        }
        let mut state = TrainState::new(model, optimizer, self.compute_dtype)?;
        state.clip_norm = self.clip_norm;
        state.seed = self.seed;
        state.average.decay = self.ema;
        state.optimizer.stays_home = self.recovery;
        state.optimizer.steps_in_place = self.in_place;
        Ok(Trainer {
            state,
            config: self.clone(),
            recovery: Recovery::default(),
            skipped: 0,
            weights: PhantomData,
        })
    }
}
