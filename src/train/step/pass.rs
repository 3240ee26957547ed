//! The first stages of a step: the forward and backward passes, and the norm of their gradients.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use burn::module::Module;

use super::{StepInput, TrainState};
use crate::comm::collective::{Addends, Sliced};
use crate::comm::group::Call;
use crate::device::Endpoint;
use crate::device::report::Stage;
use crate::engine::batch::{Gather, Scatter};
use crate::engine::{Destination, NewState, Pipeline};
use crate::error::Error;
use crate::train::optim::{Gradients, ShardedUpdate};
use crate::train::sharded_weights::{ShardedPass, attached};
use crate::util::random::mix;

/// The results of the forward and backward passes of one update.
pub(crate) struct Pass<M, O> {
    /// The module that the replicas have run.
    pub(super) module: M,
    pub(crate) loss: f64,
    pub(super) rows: u64,
    pub(crate) output: Vec<O>,
    /// The reduced gradients of the parameter slices that this process updates. Empty if the loss is not finite.
    pub(crate) gradients: Gradients,
    /// The running statistics (such as a batch norm's) after the forward passes, or `None` if any is not finite.
    pub(crate) running_state: Option<NewState>,
}

impl<M: Module> TrainState<M> {
    /// Runs the forward and backward passes of all micro-batches, and reduce-scatters the gradients: each slice of a
    /// parameter's gradient is summed on the device that updates that slice.
    pub(crate) fn forward_backward<I: Scatter + Clone, O: Gather>(
        &self,
        pipeline: &Pipeline<'_>,
        owners: &ShardedUpdate<'_>,
        input: &StepInput<'_, M, I, O>,
    ) -> Result<Pass<M, O>, Error> {
        let (mesh, placement) = (owners.mesh, owners.placement);
        let (model, precision, dtype) = (&self.model, &self.precision, self.precision.dtype);
        let (layout, devices) = (&placement.layout, &placement.topology.devices);
        let scale = precision.loss_scale.map_or(1.0, |scale| scale.value);
        let mut destination = Destination::new(&*owners.communicator, &layout.entries);
        destination.dtype = dtype;
        let mut sums = pipeline.accumulator(destination, scale);
        let run = |pass: Option<&Arc<ShardedPass>>| {
            // Depending on what earlier steps have learned, a step may have to run its micro-batches again. Each run
            // calls this closure and reseeds, so that the random numbers do not depend on the number of runs.
            let module = || {
                mesh.stage(Stage::Replicate, devices, || {
                    self.seed_devices(devices, self.attempts);
                    self.make_whole_if_needed(precision.module(model, layout), pass)
                })
            };
            let f = attached(pass, input.f);
            sums.add_batches(&module, precision.cache(model), dtype, input.batches, &f)
        };
        let ((module, output), mut of_sharded) = self.with_pass(owners.call, run)?;
        match &self.sharded {
            // If the sharded weights were all gathered up front, their gradients are in `sums`. Any in `of_sharded`
            // then come from an abandoned run that gathered them one by one.
            Some(_) if self.needs_whole_weights() => of_sharded.clear(),
            Some(sharded) => sums.discard(&sharded.entries()),
            None => {}
        }
        let (total, rows) = (sums.total()?, sums.rows);
        let mut gradients = Vec::new();
        if total.loss.is_finite() {
            gradients = sums.reduce(&total)?.buckets;
            if let Some(bucket) = gradients.first_mut().filter(|_| total.divisor != 0.0) {
                for mut sliced in of_sharded {
                    sliced.value.divide(total.divisor * scale);
                    bucket.push(sliced);
                }
            }
        }
        let running_state = || NewState::if_finite::<M>(&module, model, placement, &mesh.transport);
        Ok(Pass {
            running_state: mesh.stage(Stage::Update, devices, running_state)?,
            module,
            loss: total.loss,
            rows,
            output,
            gradients,
        })
    }

    /// Runs `work`. If the weights are sharded among processes (as in FSDP), `work` gets a `ShardedPass`, which
    /// all-gathers them on use and reduce-scatters their gradients. Also returns those reduced gradients.
    pub(crate) fn with_pass<T>(
        &self,
        call: &Call,
        work: impl FnOnce(Option<&Arc<ShardedPass>>) -> Result<T, Error>,
    ) -> Result<(T, Vec<Sliced<Addends>>), Error> {
        let (model, dtype) = (&self.model, self.precision.dtype);
        match &self.sharded {
            Some(sharded) => sharded.with_pass(model, call, dtype, |pass| work(Some(pass))),
            None => Ok((work(None)?, Vec::new())),
        }
    }

    /// Whether sharded weights must all be gathered before the user's closure runs, rather than one by one as they are
    /// used.
    pub(crate) fn needs_whole_weights(&self) -> bool {
        self.model.engine.awaits_weights.load(Relaxed)
    }

    /// Returns `module`, with all its sharded weights all-gathered if the user's closure needs the whole model at once.
    pub(crate) fn make_whole_if_needed(
        &self,
        module: M,
        pass: Option<&Arc<ShardedPass>>,
    ) -> Result<M, Error> {
        let Some(pass) = pass.filter(|_| self.needs_whole_weights()) else {
            return Ok(module);
        };
        if !self.gathers_once {
            self.model.mesh().transport.meter.alert(
                "a closure has run a visitor, a mapper or `materialize()` on sharded weights, so each call now gathers the \
                 whole model first; to save that memory, reach the weights through `val()` alone",
            );
        }
        pass.whole(module)
    }

    /// Seeds `devices` from the trainer's seed, if it has one, and from `moment`, a number that identifies a point in
    /// the run. For a training step, that is the number of steps so far, skipped ones included.
    pub(crate) fn seed_devices(&self, devices: &[Endpoint], moment: u64) {
        let Some(seed) = self.seed else { return };
        let process = self.model.group().rank() as u64;
        let seed = mix(&[seed ^ self.seed_salt, moment, process]);
        for (endpoint, at) in devices.iter().zip(0..) {
            endpoint.device.seed(mix(&[seed, at]));
        }
    }
}

impl<M, O> Pass<M, O> {
    /// The norm of all gradients of all processes. It is NaN if the loss is not finite.
    pub(crate) fn norm(&mut self, owners: &ShardedUpdate<'_>) -> Result<f64, Error> {
        if !self.loss.is_finite() {
            return Ok(f64::NAN);
        }
        owners.norm(&mut self.gradients)
    }
}
