//! One sharded update: the norm of the gradients, the owners' optimizer step, and the all-gather of the new weights.
//!
//! This file only computes results, which the caller commits. So a failure loses nothing, unless the optimizer's state
//! is stepped in place.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::DType;

use super::norm::squares;
use super::sharing::Sharing;
use super::slice_state::SliceState;
use super::state::OptimizerState;
use super::step::{Operands, Rate};
use crate::comm::collective::{Addends, Communicator, Local, NewWeights, Slice, Sliced};
use crate::comm::group::Call;
use crate::device::report::Stage;
use crate::device::{HOME, Owner};
use crate::engine::runtime::Mesh;
use crate::engine::weights::{Placement, WeightCache};
use crate::error::Error;
use crate::params::read;
use crate::util::tensor::{AnyTensor, Flat};

/// The reduced gradients of the parameter slices that this process updates, grouped by the bucket in which they
/// arrived.
pub(crate) type Gradients = Vec<Vec<Sliced<Addends>>>;

/// The context of one ZeRO-style update: this process's devices, each of which steps the optimizer on its slices of the
/// parameters, and the communicator that moves gradients and weights among the devices of all processes.
pub(crate) struct ShardedUpdate<'a> {
    pub(crate) communicator: Box<dyn Communicator + 'a>,
    /// The communicator among this process's devices alone.
    pub(crate) local: Local<'a>,
    pub(crate) mesh: &'a Mesh,
    pub(crate) placement: &'a Placement,
    pub(crate) call: &'a Call,
    sharing: Arc<Sharing>,
}

/// The results of an optimizer step, computed but not yet committed to the model or the optimizer.
pub(crate) struct Stepped {
    pub(crate) weights: NewWeights,
    /// With mixed precision, each parameter slice's new full-precision value, on the device that updates it. Empty
    /// otherwise.
    pub(crate) masters: Vec<Sliced<Flat>>,
    /// The new values of the sharded weights' slices, which are not all-gathered but stay where they were updated.
    pub(crate) sharded: Vec<Sliced<Flat>>,
    pub(crate) states: Vec<Sliced<SliceState>>,
}

impl<'a> ShardedUpdate<'a> {
    /// Starts an update. `OptimizerState::divide` must have run on `state` for `placement`, the model's current tensors
    /// and devices. With `overlaps`, the new weights may still be arriving during the next forward pass.
    pub(crate) fn new(
        state: &OptimizerState,
        mesh: &'a Mesh,
        placement: &'a Placement,
        call: &'a Call,
        overlaps: bool,
    ) -> Result<Self, Error> {
        let sharing = state.sharing();
        let devices = sharing.owners.iter().map(|owner| owner.device).collect();
        let local = placement.communicator(mesh, call, sharing.partition.clone(), devices);
        let join = || local.clone().join(call, overlaps);
        Ok(Self {
            communicator: mesh.stage(Stage::Replicate, &[], join)?,
            local,
            mesh,
            placement,
            call,
            sharing,
        })
    }

    /// The slices that this process updates, of all trainable parameters except the sharded weights.
    pub(crate) fn slices(&self) -> impl Iterator<Item = &Slice> {
        let entries = 0..self.placement.layout.entries.len();
        let entries = entries.filter(|&entry| !self.sharing.sharded.has(entry));
        entries.flat_map(|entry| self.sharing.partition.slices_in(entry, self.call.rank()))
    }

    pub(crate) fn owner_of(&self, slice: &Slice) -> Owner {
        self.sharing.owners[slice.owner]
    }

    /// Returns the current value of each parameter slice that this process updates, taken from the copy of `module` on
    /// the device that updates it.
    pub(crate) fn values<M: Module>(
        &self,
        module: &M,
        cache: &WeightCache<M>,
    ) -> Result<Vec<Sliced<Flat>>, Error> {
        let replicas = Vec::from_iter(self.sharing.owners.iter().filter_map(|owner| owner.replica));
        let devices = self.placement.topology.devices_of(&replicas);
        let away = cache.copies(module, &devices, self.placement, self.mesh)?;
        let at_home = read(module, |entry| self.sharing.partition.has(entry));
        let value = |slice: &Slice| {
            let whole = match self.owner_of(slice).device {
                HOME => at_home[slice.entry].clone().map(AnyTensor::from),
                device => away[&device][slice.entry].clone(),
            };
            let whole = whole.expect("every device has every parameter");
            Sliced::new(slice, whole.slice(slice.range.clone()).into_flat())
        };
        Ok(self.slices().map(value).collect())
    }

    /// The L2 norm of the gradients of all processes.
    pub(crate) fn norm(&self, gradients: &mut Gradients) -> Result<f64, Error> {
        let (mesh, devices) = (self.mesh, &self.placement.topology.devices);
        let slices = gradients
            .iter_mut()
            .flatten()
            .filter(|sliced| !sliced.slice.range.is_empty());
        let by_owner = slices.map(|sliced| (self.owner_of(&sliced.slice), &mut sliced.value));
        let measure = |owner: Owner, grads| squares(grads, &mesh.transport, &devices[owner.device]);
        let mut own = mesh.stage(Stage::Update, devices, || mesh.on_owners(by_owner, measure))?;
        // The gradient buckets' order differs from step to step, so sort the squared norms to get the same sum to the
        // last bit.
        own.sort_by(f64::total_cmp);
        // Fold from 0.0, because `sum` of no floats returns -0.0.
        let own = own.iter().fold(0.0, |sum, square| sum + square);
        let all = self.call.all_gather("the norm of its gradients", own)?;
        Ok(all.iter().sum::<f64>().sqrt())
    }

    /// Steps the optimizer on this process's parameter slices, whose current values are `values`, and all-gathers the
    /// new weights for replicas that compute in `dtype`.
    pub(crate) fn step(
        &self,
        state: &mut OptimizerState,
        values: Vec<Sliced<Flat>>,
        gradients: Gradients,
        rate: Rate<'_>,
        dtype: Option<DType>,
    ) -> Result<Stepped, Error> {
        let mut values =
            HashMap::<_, _>::from_iter(values.into_iter().map(|it| (it.slice, it.value)));
        // Buckets go in reverse, because the next forward pass first needs the weights whose gradients came last.
        let is_sharded = |slice: &Slice| self.sharing.sharded.has(slice.entry);
        let len =
            |bucket: &Vec<Sliced<_>>| bucket.iter().filter(|it| !is_sharded(&it.slice)).count();
        let lens = Vec::from_iter(gradients.iter().rev().map(len));
        let operands = |Sliced { slice, value: grad }| {
            let value = values.remove(&slice).expect("each slice has a value");
            Sliced::new(&slice, Operands { value, grad })
        };
        let slices = gradients.into_iter().rev().flatten().map(operands);
        let (mesh, topology) = (self.mesh, &self.placement.topology);
        mesh.stage(Stage::Update, &topology.devices, || {
            let (mut new, mut sharded, mut states) = (Vec::new(), Vec::new(), Vec::new());
            for (value, state) in state.step(slices.collect(), rate, mesh, topology)? {
                match is_sharded(&state.slice) {
                    true => sharded.push(Sliced::new(&state.slice, value)),
                    false => new.push(Sliced::new(&state.slice, value)),
                }
                states.push(state);
            }
            let masters = dtype.map_or_else(Vec::new, |_| new.clone());
            let mut new = new.into_iter();
            let buckets = lens.iter().map(|&len| new.by_ref().take(len).collect());
            let mut weights = self.communicator.all_gather(buckets.collect(), dtype)?;
            // Later calls may use the new weights from any thread, so the devices' queued work must be visible there.
            if !weights.are_computed {
                mesh.transport.publish(&topology.devices[HOME + 1..])?;
                weights = mesh.transport.compute(topology.home(), || Ok(weights))?;
            }
            Ok(Stepped {
                weights,
                masters,
                sharded,
                states,
            })
        })
    }
}
