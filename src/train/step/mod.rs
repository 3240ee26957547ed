//! The trainer's plain step, from batches to new weights.
//!
//! ```text
//! agree → forward, backward → norm → update own slices → vote → commit → all-gather
//!               └ reduce-scatter, a bucket at a time                        └ runs into the next forward pass
//! ```
//!
//! A step is prepared on copies of the running state and of the optimizer's state. Nothing changes until every device
//! has its results, and the commit cannot fail. Only a group's all-gather, which can fail only by the loss of a
//! process, follows the commit. Any other all-gather comes before the vote.

mod average;
mod hints;
mod loss_scale;
mod pass;
mod precision;
mod sample;
mod update;

use std::collections::HashSet;
use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burn::tensor::FloatDType;

pub(crate) use average::Average;
pub(crate) use hints::explain;
pub(crate) use loss_scale::LossScale;
pub(crate) use precision::Precision;
pub use update::Update;

use self::pass::Pass;
use crate::device::report::Stage;
use crate::engine::batch::{Gather, Scatter};
use crate::engine::weights::Placement;
use crate::engine::{Agreement, Closure, NewState, Pipeline};
use crate::error::Error;
use crate::train::optim::{OptimizerState, Rate, ShardedUpdate, Stepped};
use crate::train::sharded_weights::ShardedWeights;
use crate::wrapper::DataParallel;

/// Everything that a training step reads and changes: the model, the optimizer's state and the counters.
pub(crate) struct TrainState<M> {
    pub(crate) model: DataParallel<M>,
    pub(crate) optimizer: OptimizerState,
    pub(crate) precision: Precision<M>,
    pub(crate) clip_norm: Option<f64>,
    pub(crate) average: Average,
    /// This process's slices of the large weights, if those are sharded among processes (as in FSDP). `model` then
    /// holds a one-element placeholder for each.
    pub(crate) sharded: Option<ShardedWeights>,
    /// Whether the user has asked to all-gather sharded weights once per step or evaluation, rather than at each use.
    pub(crate) gathers_once: bool,
    /// The paths of the tensors that have trained or were loaded from a checkpoint. Later checkpoints include these
    /// tensors even if they are frozen.
    pub(crate) trained: HashSet<String>,
    pub(crate) seed: Option<u64>,
    /// A checksum of the first weights. It goes into the seed, so that two models with one seed draw different numbers.
    pub(crate) seed_salt: u64,
    pub(crate) steps: u64,
    pub(crate) attempts: u64,
}

/// The user's arguments to one training step, and what the processes have settled at its start, such as how many
/// micro-batches each has.
pub(crate) struct StepInput<'a, M, I, O> {
    pub(crate) lr: &'a ModuleLearningRate,
    /// This process's micro-batches. The list may be empty, but at least one process has one.
    pub(crate) batches: &'a [I],
    pub(crate) f: Closure<'a, M, I, O>,
    pub(crate) agreement: &'a Agreement,
}

/// All results of an optimizer step, computed but not yet written to the model or to the optimizer's state.
struct Changes<M> {
    stepped: Stepped,
    running_state: NewState,
    average: Average,
    /// The module that the replicas have run, and the description of its tensors and devices.
    computed: (M, Arc<Placement>),
}

impl<M: Module> TrainState<M> {
    /// Creates the state of a new run, without clipping, a moving average or a seed.
    pub(crate) fn new(
        model: DataParallel<M>,
        optimizer: &ModuleOptimizer,
        compute_dtype: Option<FloatDType>,
    ) -> Result<Self, Error> {
        Ok(Self {
            precision: Precision::new(compute_dtype, &model)?,
            optimizer: OptimizerState::new(optimizer)?,
            clip_norm: None,
            average: Average::default(),
            sharded: None,
            gathers_once: false,
            trained: HashSet::new(),
            seed: None,
            seed_salt: 0,
            steps: 0,
            attempts: 0,
            model,
        })
    }

    /// Makes one training step, from the forward pass to storing the new weights. The processes have already checked
    /// that they are all in this step with the same options.
    pub(crate) fn step<I: Scatter + Clone, O: Gather>(
        &mut self,
        input: &StepInput<'_, M, I, O>,
    ) -> Result<Update<Vec<O>>, Error> {
        let pipeline = self.plan(input)?;
        let owners = self.owners(&pipeline)?;
        let mut pass = self.forward_backward(&pipeline, &owners, input)?;
        let grad_norm = pass.norm(&owners)?;
        let update = Update {
            loss: pass.loss,
            rows: pass.rows,
            grad_norm,
            applied: grad_norm.is_finite() && pass.running_state.is_some(),
            lost: Vec::new(),
            output: std::mem::take(&mut pass.output),
        };
        let factor = self.clip_norm.map_or(1.0, |max| (max / grad_norm).min(1.0));
        let rate = Rate {
            lr: input.lr,
            factor,
        };
        let changes = update
            .applied
            .then(|| self.update_own_slices(&owners, pass, rate))
            .transpose()?;
        input.agreement.call.vote()?;
        if let Some(changes) = changes {
            self.commit(changes, &pipeline.placement);
        }
        self.count_attempt(update.loss, grad_norm);
        Ok(update)
    }

    /// Checks that a step can be made, and plans the gradients' reduction. If needed, first decides anew which device
    /// updates which slice of each parameter.
    pub(crate) fn plan<'a, I, O>(
        &mut self,
        input: &StepInput<'a, M, I, O>,
    ) -> Result<Pipeline<'a>, Error> {
        let (model, optimizer) = (&self.model, &mut self.optimizer);
        optimizer.check_whole()?;
        let placement = model.placement()?;
        let has_changed = !optimizer.is_divided_for(&placement);
        // Dividing the optimizer's state is collective, so all processes must take the same branch. They do: since they
        // compared their state at the start of the step, only a user's edit queued through `Watch` can have changed the
        // model, and such an edit is applied in all processes or in none.
        if has_changed || !input.agreement.are_divided {
            optimizer.divide(model, self.sharded.as_ref(), &input.agreement.call)?;
        }
        if has_changed {
            optimizer.forget_removed(&placement.layout);
        }
        for of in &optimizer.sharing().parameters {
            if !self.trained.contains(&of.path) {
                self.trained.insert(of.path.clone());
            }
        }
        optimizer.check_rates(input.lr)?;
        if self.seed.is_some() && self.attempts == 0 {
            let sample = || self.checksums(&self.trained, &input.agreement.call);
            let checksums = model.mesh().stage(Stage::Replicate, &[], sample)?;
            self.seed_salt = crc32fast::hash(format!("{checksums:?}").as_bytes()).into();
        }
        let refresh = || self.precision.refresh(model);
        model
            .mesh()
            .stage(Stage::Replicate, &placement.topology.devices, refresh)?;
        Ok(Pipeline::new(&model.engine, placement, input.agreement))
    }

    pub(crate) fn owners<'a>(
        &self,
        pipeline: &'a Pipeline<'_>,
    ) -> Result<ShardedUpdate<'a>, Error> {
        ShardedUpdate::new(
            &self.optimizer,
            &pipeline.engine.mesh,
            &pipeline.placement,
            &pipeline.agreement.call,
            pipeline.overlaps(),
        )
    }

    /// Runs the optimizer on the parameter slices that this process updates, and computes the new moving average (EMA)
    /// of the weights. The results are returned, and not yet stored.
    fn update_own_slices<O>(
        &mut self,
        owners: &ShardedUpdate<'_>,
        pass: Pass<M, O>,
        rate: Rate<'_>,
    ) -> Result<Changes<M>, Error> {
        let mesh = owners.mesh;
        let topology = &owners.placement.topology;
        let (model, dtype) = (&self.model, self.precision.dtype);
        let computed = self.precision.cache(model).placement(&pass.module, mesh)?;
        let mut values = mesh.stage(Stage::Update, &topology.devices, || {
            self.precision.values(owners, model)
        })?;
        let average = self.next_average(owners, &values)?;
        if let Some(sharded) = &self.sharded {
            for entry in sharded.entries() {
                values.extend(sharded.slices(entry));
            }
        }
        let stepped = owners.step(&mut self.optimizer, values, pass.gradients, rate, dtype)?;
        Ok(Changes {
            stepped,
            running_state: pass.running_state.unwrap_or_default(),
            average,
            computed: (pass.module, computed),
        })
    }

    fn commit(&mut self, changes: Changes<M>, placement: &Arc<Placement>) {
        let stepped = changes.stepped;
        changes.running_state.write_to::<M>(&*self.model);
        self.optimizer.commit(stepped.states);
        self.model.note_training();
        self.precision.commit(
            stepped.weights,
            stepped.masters,
            &mut self.model,
            placement,
            &changes.computed,
        );
        self.average = changes.average;
        if let Some(weights) = &mut self.sharded {
            weights.commit(stepped.sharded);
        }
        self.steps += 1;
    }

    /// Counts an update that has been applied or skipped, and adapts the f16 loss scale to its result.
    pub(crate) fn count_attempt(&mut self, loss: f64, grad_norm: f64) {
        self.attempts += 1;
        if let Some(scale) = &mut self.precision.loss_scale
            && loss.is_finite()
        {
            scale.observe(grad_norm.is_finite());
        }
    }

    /// Waits until any new weights that are still being gathered have arrived, and returns the model.
    pub(crate) fn model(&self) -> &DataParallel<M> {
        self.model.await_weights();
        &self.model
    }

    /// Returns the model for a change between updates. The weights' moving average (EMA), which lags by one update, is
    /// first brought up to date.
    pub(crate) fn model_mut(&mut self) -> &mut DataParallel<M> {
        self.model.await_weights();
        // Updating the moving average (EMA) fails only if a device that holds a slice of it has failed. Every later use
        // of the average reports that, so the error is ignored here.
        let _ = self.catch_up_average();
        &mut self.model
    }

    /// Applies the changes to the model that the user has queued through a `Watch` handle, if their time has come.
    pub(crate) fn apply_edits(&mut self) {
        if let Some(edit) = self.model.take_due_edits() {
            edit(self.model_mut());
        }
    }

    /// After a failed step, drops the copies of the weights that a failed device may hold. Returns `error` unchanged.
    pub(crate) fn after_failure(&mut self, error: Error) -> Error {
        self.model.distrust(&error);
        if matches!(error, Error::Device { .. }) {
            self.precision.release();
        }
        error
    }
}
