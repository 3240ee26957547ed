//! Checking the trainer's own path against one device.

use std::collections::BTreeMap;

use burn::module::Module;
use burn::optim::SgdConfig;
use burn::tensor::{Tensor, TensorData};

use super::Trainer;
use crate::batch::{Gather, Scatter};
use crate::engine::{Closure, ClosureId, Loss, Step, closure_id};
use crate::error::Error;
use crate::group::{Call, concatenate};
use crate::optim::Task;
use crate::params::{Values, register_gradients};
use crate::step::{LossScale, StepInput, TrainState};
use crate::tensor::AnyTensor;
use crate::wrapper::DataParallel;

/// The gradient of each part that this process owns, by its entry and its first element.
type Seen = BTreeMap<(usize, usize), TensorData>;

impl<M: Module> Trainer<M> {
    /// Checks that a [`step`](Self::step) on `batch` has the outputs, the loss, the gradients and the running state
    /// of one device in f32, to the rounding of the compute type. Nothing changes, but `f` runs several times.
    ///
    /// It takes the trainer's own path, with its compute type, its overlap and its group, which
    /// [`par_verify_backward`](DataParallel::par_verify_backward) does not. What it shows holds for this batch.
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
    /// As `par_verify_backward`, and those of `step`.
    #[track_caller]
    pub fn verify<I: Scatter + Clone, O: Gather>(
        &self,
        batch: I,
        f: impl Fn(&M, I) -> Loss<O> + Sync,
    ) -> Result<(), Error> {
        let (model, closure, dtype) = (self.model(), closure_id(&f), self.state.precision.dtype);
        let verdict = model.verify_path((batch.clone(), &f), dtype, |f| {
            // The first step shows overlap its order. In f16, more may be needed to find the loss scale.
            let mut scale = self.state.precision.loss_scale;
            self.trial(&batch, (f, closure), &mut scale)?;
            loop {
                let before = scale;
                let tried = self.trial(&batch, (f, closure), &mut scale)?;
                if scale
                    .zip(before)
                    .is_none_or(|(now, before)| now.value >= before.value)
                {
                    return Ok(tried);
                }
            }
        });
        // A mistake that shows in f32 too has a cause of its own.
        match verdict {
            Err(error) if dtype.is_some() => model.par_verify_backward(batch, f).and(Err(error)),
            verdict => verdict,
        }
    }

    /// A step of a trainer like this one on a twin of the model: that twin, and the gradients that were stepped on.
    fn trial<I: Scatter + Clone, O: Gather>(
        &self,
        batch: &I,
        (f, closure): (Closure<'_, M, I, O>, ClosureId),
        scale: &mut Option<LossScale>,
    ) -> Result<(DataParallel<M>, Step<O>), Error> {
        let model = self.state.model.twin()?;
        let mut state =
            TrainState::new(model, &SgdConfig::new().init(), self.config.compute_dtype)?;
        state.precision.loss_scale = *scale;
        let (model, mut seen) = (&self.state.model, Seen::new());
        let (mut update, grads) = model.collectively(|call| {
            let facts = || Ok(self.config.facts());
            let agreement =
                &state
                    .model
                    .open_training((call, "`verify`"), facts, (Some(closure), 1))?;
            state.model.check_same(call)?;
            let input = StepInput {
                lr: &0.0.into(),
                batches: std::slice::from_ref(batch),
                f,
                agreement,
            };
            let transport = &model.mesh().transport;
            let mut look = |tasks: &mut [Task<'_>]| {
                for Task { part, grad, .. } in tasks {
                    let data = grad.total().map(|grad| transport.read(grad)).transpose()?;
                    seen.extend(data.map(|data| ((part.of.entry, part.range.start), data)));
                }
                Ok(())
            };
            let update = state
                .step_seen_by(&input, &mut look)
                .map_err(|error| state.after_failure(error))?;
            let grads = self.join(call, seen)?;
            call.vote().map(|()| (update, grads))
        })?;
        *scale = state.precision.loss_scale;
        let home = model.placement()?.topology.home().device.clone();
        let step = Step {
            loss: Tensor::from_data([update.loss], &home),
            grads: register_gradients::<M>(&state.model, grads),
            output: update.output.remove(0),
        };
        Ok((state.model, step))
    }

    /// The gradients at home, from the parts that all processes have seen.
    fn join(&self, call: &Call, own: Seen) -> Result<Values, Error> {
        let placement = self.state.model.placement()?;
        let parcels = call
            .all_gather_parcels::<Vec<(usize, usize)>>("its gradients", own.into_iter().unzip())?;
        let all = Seen::from_iter(
            parcels
                .into_iter()
                .flat_map(|(keys, parts)| keys.into_iter().zip(parts)),
        );
        let whole = |(entry, of): (usize, &crate::params::Entry)| {
            let parts = Vec::from_iter(
                all.range((entry, 0)..(entry + 1, 0))
                    .map(|(_, part)| part.clone()),
            );
            let data = (!parts.is_empty()).then(|| concatenate(&parts, [of.len].into()))?;
            Some(AnyTensor::from_data(data, &placement.topology.home().device).into_flat())
        };
        Ok(placement
            .layout
            .entries
            .iter()
            .enumerate()
            .map(whole)
            .collect())
    }
}
