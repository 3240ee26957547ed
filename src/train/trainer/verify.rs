//! Checking that a trainer's step computes the same as one device does.

use burn::module::Module;
use burn::optim::SgdConfig;
use burn::tensor::Tensor;

use super::Trainer;
use crate::device::report::Stage;
use crate::engine::batch::{Gather, Scatter};
use crate::engine::{Closure, ClosureId, Destination, Intent, Loss, Step, closure_id};
use crate::error::Error;
use crate::params::register_gradients;
use crate::train::step::{LossScale, StepInput, TrainState, explain};
use crate::wrapper::DataParallel;

impl<M: Module, W> Trainer<M, W> {
    /// Checks that a [`step`](Self::step) on `batch` has the outputs, the loss, the gradients and the running state
    /// of one device in f32, to the rounding of the compute type. Nothing changes, but `f` runs several times.
    ///
    /// The check runs the trainer's own code path, with its compute type, its process group and its overlap of
    /// communication with the backward pass, which [`par_verify_backward`](DataParallel::par_verify_backward) does not.
    /// The result holds only for this batch. With sharded weights, each device needs room for the whole model and two
    /// copies of its gradients.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, optim::AdamConfig, prelude::*, tensor::{DType, FloatDType}};
    /// # use burn_data_parallel::{DataParallel, Loss, TrainerConfig, autocast};
    /// # let device = Device::flex().autodiff();
    /// # let model = DataParallel::new(LinearConfig::new(3, 1).init(&device), vec![Device::flex(); 2])?;
    /// let trainer = TrainerConfig::new().with_compute_dtype(FloatDType::BF16).init(model, AdamConfig::new().init())?;
    /// let x = Tensor::<2>::ones([8, 3], &device);
    /// trainer.verify(x, |net, x| Loss::mean((net.forward(autocast(x)).cast(DType::F32) - 5.0).square().mean()))?;
    /// # Ok::<(), burn_data_parallel::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The errors of `par_verify_backward` and of `step`.
    #[track_caller]
    pub fn verify<I: Scatter + Clone, O: Gather>(
        &self,
        batch: I,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<(), Error> {
        let (closure, dtype) = (closure_id(&f), self.state.precision.dtype);
        let mut model = self.state.model().twin()?;
        if let Some(sharded) = &self.state.sharded {
            model.replace(sharded.gather_model(&model, "`verify`")?);
        }
        let verdict = model.verify_path(batch.clone(), &f, dtype, |f| {
            // The first trial step only warms up: it records the order of the gradients, which later steps need to
            // overlap communication with the backward pass. In f16, trials then repeat until the loss scale stops
            // falling.
            let mut scale = self.state.precision.loss_scale;
            self.trial(&model, &batch, f, closure, &mut scale)?;
            loop {
                let before = scale.map(|it| it.value);
                let tried = self.trial(&model, &batch, f, closure, &mut scale)?;
                if scale.map(|it| it.value) >= before {
                    return Ok(tried);
                }
            }
        });
        // If the check also fails without the compute type, that error names the real cause, so report it instead.
        match verdict {
            Err(error) if dtype.is_some() => model.par_verify_backward(batch, f).and(Err(error)),
            verdict => verdict,
        }
    }

    /// Runs a step on a copy of this trainer, and stops before the optimizer. Returns a copy of `whole`, the unsharded
    /// model, with the step's running statistics, and the step's loss, output and gradients. The loss `scale` is
    /// updated too.
    fn trial<I: Scatter + Clone, O: Gather>(
        &self,
        whole: &DataParallel<M>,
        batch: &I,
        f: Closure<'_, M, I, O>,
        closure: ClosureId,
        scale: &mut Option<LossScale>,
    ) -> Result<(DataParallel<M>, Step<O>), Error> {
        let (twin, whole) = (self.state.model.twin()?, whole.twin()?);
        let mut state = TrainState::new(twin, &SgdConfig::new().init(), self.config.compute_dtype)?;
        state.precision.loss_scale = *scale;
        state.sharded = self.state.sharded.clone();
        state.gathers_once = self.state.gathers_once;
        let step = self.state.model.collectively(|call| {
            let facts = || Ok(self.config.facts());
            let intent = Intent::one_batch(Some(closure));
            let agreement = &state.model.open_training(call, "`verify`", facts, intent)?;
            state.model.check_same(call)?;
            let input = StepInput {
                lr: &0.0.into(),
                batches: std::slice::from_ref(batch),
                f,
                agreement,
            };
            let step = up_to_the_optimizer(&mut state, &input, &whole)
                .map_err(|error| state.after_failure(error))?;
            call.vote().map(|()| step)
        });
        let step = step.map_err(|error| explain(error, state.precision.dtype))?;
        *scale = state.precision.loss_scale;
        Ok((whole, step))
    }
}

/// Runs a step's forward pass, backward pass and gradient reduction. Writes the new running statistics to `whole`, the
/// unsharded model, and returns the gradients gathered on that model's device.
fn up_to_the_optimizer<M: Module, I: Scatter + Clone, O: Gather>(
    state: &mut TrainState<M>,
    input: &StepInput<'_, M, I, O>,
    whole: &M,
) -> Result<Step<O>, Error> {
    let pipeline = state.plan(input)?;
    let (owners, placement) = (state.owners(&pipeline)?, &pipeline.placement);
    let mut pass = state.forward_backward(&pipeline, &owners, input)?;
    state.count_attempt(pass.loss, pass.norm(&owners)?);
    pass.running_state.unwrap_or_default().write_to(whole);

    let mut at_home = Destination::new(&*owners.communicator, &placement.layout.entries);
    let mut slices = pass.gradients.concat();
    slices.sort_by_key(|sliced| sliced.slice.entry);
    let gather = || at_home.gather(slices).map(|()| at_home.totals);
    let devices = &placement.topology.devices;
    let grads = owners.mesh.compute(Stage::Reduce, devices, gather)?;
    Ok(Step {
        loss: Tensor::from_data([pass.loss], &placement.topology.home().device),
        grads: register_gradients(whole, grads),
        output: pass.output.remove(0),
    })
}
