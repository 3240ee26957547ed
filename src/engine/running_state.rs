//! Combines the running state that the replicas have changed.
//!
//! Every replica starts from the model's state, and ends with a state of its own. Where the replicas agree on an
//! element, the model gets that value, bit for bit. Otherwise the model gets their mean, weighted by rows, which is
//! right only for a moving average. So `coupling.rs` allows that mean only if the user has accepted it.

use std::collections::BTreeMap;

use burn::module::Module;
use burn::tensor::{DType, Shape};

use super::coupling::StateChanges;
use super::replica::Done;
use super::transaction::Transaction;
use crate::comm::group::Call;
use crate::compat::{cat, host, share_memory};
use crate::device::HOME;
use crate::device::report::{Content, Stage};
use crate::device::transport::Transport;
use crate::engine::batch::Shard;
use crate::engine::weights::{Leaves, Placement};
use crate::error::Error;
use crate::params::{Role, Values, read_state, replace_tensors};
use crate::util::tensor::{AnyTensor, Flat, cast};

impl Transaction<'_> {
    /// Combines the replicas' running state on the model's own device, and returns their outputs in the order of the
    /// rows.
    pub(super) fn blend<M: Module, O>(
        &mut self,
        module: &M,
        all: Vec<Done<O>>,
    ) -> Result<Vec<Shard<O>>, Error> {
        let (mut outputs, mut touched, mut blend) = (Vec::new(), Vec::new(), Blend::default());
        let mut changes = Vec::new();
        for done in all {
            if done.has_passed_single_row {
                self.engine.coupling.trust_single_rows(self.setup.closure);
            }
            outputs.extend(done.outputs);
            changes.extend(done.changes);
            blend.untouched_rows += done.state.untouched_rows;
            touched.extend(done.state.touched.map(|state| (done.device, state)));
        }
        self.check_coupling(module, changes)?;
        if touched.is_empty() {
            return self.share_state(module).map(|()| outputs);
        }
        self.leave_state(|call| {
            let (placement, devices) = (&call.placement, &call.placement.topology.devices);
            let (transport, content) = (&call.engine.mesh.transport, Some(Content::Statistics));
            for (source, (mut state, rows)) in touched {
                state.values =
                    transport.send_from(state.values, &devices[source], &devices[HOME], content)?;
                blend.add(Some(state), rows)?;
            }
            blend.finish(|| {
                let before = placement.instance(module, &call.statistics[HOME], Leaves::AsIs);
                Ok(Packed::new(read_state(&before, &placement.layout)))
            })
        })?;
        self.share_state(module).map(|()| outputs)
    }

    /// Fails if the batch was split and a shard or micro-batch has updated user-defined running state from its own
    /// rows, since the result would differ from one device's.
    fn check_coupling<M: Module>(&self, module: &M, own: Vec<StateChanges>) -> Result<(), Error> {
        let (layout, peers) = (&self.placement.layout, &self.peers.call);
        if !layout.has_own_state() {
            return Ok(());
        }
        let all = peers.all_gather("the changes to its running state", own)?;
        let all = Vec::from_iter(all.into_iter().flatten());
        let coupling = &self.engine.coupling;
        match coupling.observe(self.setup.closure, module, layout, &all)? {
            Some(coupled) if all.len() > 1 || !self.group.is_alone() => Err(coupled.refusal()),
            _ => Ok(()),
        }
    }

    /// Combines this process's new running state with the other processes' in the group.
    fn share_state<M: Module>(&mut self, module: &M) -> Result<(), Error> {
        if self.group.is_alone() {
            return Ok(());
        }
        self.leave_state(|call| {
            let (own, transport) = (&call.new_state, &call.engine.mesh.transport);
            own.blend_in_group(&call.group, call.rows(), module, &call.placement, transport)
        })
    }

    /// Returns a replica of `module` on the model's own device, which starts from the running state that the other
    /// replicas have computed from this batch.
    pub(crate) fn replica_at_home<M: Module>(&self, module: &M) -> M {
        let placement = &self.placement;
        let replica = placement.instance(module, &Values::new(), Leaves::AsIs);
        self.new_state.write_to(&replica);
        placement.instance(&replica, &self.statistics[HOME], Leaves::Own)
    }

    /// Records the running state of `replica` as the state to write to the model. `replica` has run on the model's own
    /// device, after the other replicas.
    pub(crate) fn continue_from<M: Module>(&mut self, replica: &M) -> Result<(), Error> {
        self.leave_state(|call| call.touched_state(replica, HOME))?;
        self.share_state(replica)
    }

    /// Stores the running state that `make` returns, if any, for `commit` to write to the model.
    fn leave_state(
        &mut self,
        make: impl FnOnce(&Self) -> Result<Option<Packed>, Error>,
    ) -> Result<(), Error> {
        let unpack = || Ok(make(self)?.map(Packed::unpack));
        if let Some((_, state)) = self.compute(Stage::Reduce, unpack)? {
            let value = |at| Some(state.0.get(&at)?.clone().into_flat());
            let entries = 0..self.placement.layout.entries.len();
            (self.statistics[HOME], self.new_state) = (entries.map(value).collect(), state);
        }
        Ok(())
    }

    /// Packs the running state of `module`, which has run on `device`, or returns `None` if that state is unchanged.
    /// Comparing values costs a read from the device, so that is done only outside training.
    pub(super) fn touched_state<M: Module>(
        &self,
        module: &M,
        device: usize,
    ) -> Result<Option<Packed>, Error> {
        let before = &self.statistics[device];
        if before.is_empty() {
            return Ok(None);
        }
        let state = read_state(module, &self.placement.layout);
        let mut pairs = Vec::new();
        for (at, after) in &state {
            let before = before[*at].clone().map(AnyTensor::from);
            let after = after.clone().flatten();
            match before.filter(|b| (b.len(), b.dtype()) == (after.len(), after.dtype())) {
                Some(before) if share_memory(&before, &after) => {}
                Some(before) if !self.plan.is_training => pairs.push(((*at, before), (*at, after))),
                _ => return Ok(Some(Packed::new(state))),
            }
        }
        if pairs.is_empty() {
            return Ok(None);
        }
        let (before, after) = pairs.into_iter().unzip();
        let [before, after] = [before, after].map(|it| AnyTensor::from(Packed::new(it).values));
        let (transport, topology) = (&self.engine.mesh.transport, &self.placement.topology);
        let equal = transport.read_number(before.equals(after), &topology.devices[device])?;
        Ok((equal != 1.0).then(|| Packed::new(state)))
    }
}

/// All the running state of a module, concatenated into one tensor of a type that holds every value exactly.
pub(super) struct Packed {
    /// For each tensor that is concatenated in `values`: its index among the module's float tensors, its shape and its
    /// type.
    forms: Vec<(usize, Shape, DType)>,
    values: Flat,
}

impl Packed {
    /// Concatenates the running-state tensors in `state`, which must not be empty. Each comes with its index among the
    /// module's float tensors.
    fn new(state: Vec<(usize, AnyTensor)>) -> Self {
        let form = |(index, tensor): &(usize, AnyTensor)| (*index, tensor.shape(), tensor.dtype());
        let forms: Vec<_> = state.iter().map(form).collect();
        let has_f64 = forms.iter().any(|form| form.2 == DType::F64);
        let wide = if has_f64 { DType::F64 } else { DType::F32 };
        let parts = state.into_iter().map(|(_, t)| cast(t.into_flat(), wide));
        let values = cat(parts.collect());
        Self { forms, values }
    }

    /// Splits the concatenated running state into its tensors. The concatenation is returned too, so that the caller
    /// can wait for the device on one tensor instead of all.
    pub(super) fn unpack(self) -> (Flat, NewState) {
        let (mut parts, mut start) = (BTreeMap::new(), 0);
        for (index, shape, dtype) in self.forms {
            let end = start + shape.num_elements();
            let part = AnyTensor::from(self.values.clone()).slice(start..end);
            let part = AnyTensor::from(cast(part.into_flat(), dtype));
            parts.insert(index, part.reshape(shape));
            start = end;
        }
        (self.values, NewState(parts))
    }
}

/// The running state to write to the model once a parallel call has succeeded, keyed by index among the module's float
/// tensors. The default changes nothing.
#[derive(Default)]
pub(crate) struct NewState(BTreeMap<usize, AnyTensor>);

impl NewState {
    /// Returns the running state of `module`, or `None` if it has more non-finite elements than that of `old`. The
    /// counts are compared because valid state, such as a running minimum, may begin at infinity.
    pub(crate) fn if_finite<M: Module>(
        module: &M,
        old: &M,
        placement: &Placement,
        transport: &Transport,
    ) -> Result<Option<Self>, Error> {
        let layout = &placement.layout;
        if !layout.has(Role::Statistic) {
            return Ok(Some(Self::default()));
        }
        let new = read_state(module, layout);
        let count = |state| {
            let flags = Packed::new(state).values.is_finite().bool_not();
            cast(flags.float(), DType::F32).sum()
        };
        let more = count(new.clone()) - count(read_state(old, layout));
        let more = transport.read_number(more, placement.topology.home())?;
        Ok((more <= 0.0).then(|| Self(BTreeMap::from_iter(new))))
    }

    /// Averages this running state, which was computed from `rows` rows, with that of the other processes, weighted by
    /// rows. Returns `None` if no process has changed the state that all began with, which `module` holds.
    pub(super) fn blend_in_group<M: Module>(
        &self,
        call: &Call,
        rows: usize,
        module: &M,
        placement: &Placement,
        transport: &Transport,
    ) -> Result<Option<Packed>, Error> {
        let (layout, home) = (&placement.layout, placement.topology.home());
        if !layout.has(Role::Statistic) {
            return Ok(None);
        }
        let download = |state| {
            let Packed { forms, values } = Packed::new(state);
            transport.read_from(values, home).map(|data| (forms, data))
        };
        // The states are averaged on the CPU, so that processes with different kinds of device get the same bits.
        let cpu = host().unwrap_or_else(|| home.device.clone());
        let on_cpu = |(forms, data)| {
            let values = AnyTensor::from_data(data, &cpu).into_flat();
            Packed { forms, values }
        };
        let own = (!self.0.is_empty()).then(|| download(Vec::from_iter(self.0.clone())));
        let (forms, data) = own.transpose()?.unzip();
        let own = ((forms, rows), Vec::from_iter(data));
        let mut blend = Blend::default();
        for ((forms, rows), mut data) in call.all_gather_payloads("its running state", own)? {
            blend.add(forms.zip(data.pop()).map(on_cpu), rows)?;
        }
        let mean = blend.finish(|| download(read_state(module, layout)).map(on_cpu))?;
        Ok(mean.map(|Packed { forms, values }| {
            let driver = &transport.drivers.devices;
            let values = driver.upload(values.into_data(), home).into_flat();
            Packed { forms, values }
        }))
    }

    /// Writes the new running state to `module`, and so to all clones that share it.
    pub(crate) fn write_to<M: Module>(&self, module: &M) {
        let part = |at: usize| self.0.get(&at).cloned();
        // `replace_tensors` numbers int and bool tensors from its second argument on. Starting them after the last
        // index of the running state keeps them from being replaced.
        if let Some((last, _)) = self.0.last_key_value() {
            drop(replace_tensors(module.clone(), last + 1, part));
        }
    }
}

/// The row-weighted mean of the running state that several shards or micro-batches have ended with, on one device.
#[derive(Default)]
pub(super) struct Blend {
    /// The mean running state of the micro-batches that changed it, and their total number of rows.
    touched: Option<(Packed, usize)>,
    untouched_rows: usize,
}

impl Blend {
    pub(super) fn add(&mut self, state: Option<Packed>, rows: usize) -> Result<(), Error> {
        let Some(mut state) = state else {
            self.untouched_rows += rows;
            return Ok(());
        };
        let mut total = rows;
        if let Some((other, other_rows)) = self.touched.take() {
            let mut forms = other.forms.iter().zip(&state.forms);
            if let Some(((_, a, a_type), (_, b, b_type))) = forms.find(|(a, b)| a != b) {
                return Err(Error::Gather {
                    path: "running state".to_owned(),
                    reason: format!(
                        "one shard left it as {a_type:?} {:?} and another as {b_type:?} {:?}; give \
                         it a shape and a type that do not depend on the rows",
                        a.as_slice(),
                        b.as_slice()
                    ),
                });
            }
            total += other_rows;
            let part = |values: &Flat, rows| values.clone() * (rows as f64 / total as f64);
            let mean = part(&other.values, other_rows) + part(&state.values, rows);
            state.values = mean.mask_where(state.values.equal(other.values.clone()), other.values);
        }
        self.touched = Some((state, total));
        Ok(())
    }

    /// Returns the running state averaged over all rows, or `None` if no micro-batch has changed it. The rows that have
    /// left it unchanged count with the old state, which `before` returns.
    fn finish(
        mut self,
        before: impl FnOnce() -> Result<Packed, Error>,
    ) -> Result<Option<Packed>, Error> {
        if self.touched.is_some() && self.untouched_rows > 0 {
            self.add(Some(before()?), self.untouched_rows)?;
        }
        Ok(self.touched.map(|(state, _)| state))
    }
}
