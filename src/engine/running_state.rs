//! Combines the running state that the replicas have changed.
//!
//! Every replica starts from the model's state, and ends with a state of its own. Where the replicas agree on an
//! element, the model gets that value, bit for bit. Otherwise the model gets their mean, weighted by rows, which is
//! right only for a moving average. So `coupling.rs` allows that mean only if the user has accepted it.

use std::collections::BTreeMap;

use burn::module::Module;
use burn::tensor::{DType, Shape, TensorData};

use crate::comm::group::Call;
use crate::compat::{cat, host, share_memory};
use crate::device::Endpoint;
use crate::device::transport::Transport;
use crate::engine::weights::Placement;
use crate::error::Error;
use crate::params::{Layout, Role, Values, read_state, replace_tensors};
use crate::util::tensor::{AnyTensor, Flat, cast};

/// All the running state of a module, in one tensor of a type that holds each part exactly.
#[derive(Clone)]
pub(super) struct Packed {
    /// The layout index, shape and type of each tensor that is packed in `values`.
    forms: Vec<(usize, Shape, DType)>,
    pub(super) values: Flat,
}

impl Packed {
    /// Packs `state`, which pairs tensors with their layout indices and must not be empty.
    pub(super) fn new(state: Vec<(usize, AnyTensor)>) -> Self {
        let form = |(index, tensor): &(usize, AnyTensor)| (*index, tensor.shape(), tensor.dtype());
        let forms: Vec<_> = state.iter().map(form).collect();
        let wide = match forms.iter().any(|form| form.2 == DType::F64) {
            true => DType::F64,
            false => DType::F32,
        };
        let parts = state.into_iter().map(|(_, t)| cast(t.into_flat(), wide));
        let values = cat(parts.collect());
        Self { forms, values }
    }

    /// Packs the running state of `module`, which is on `endpoint`, or returns `None` if the state still equals
    /// `before`. Comparing values costs a read from the device, so that is done only if the state `may_be_untouched`.
    pub(super) fn if_touched<M: Module>(
        module: &M,
        layout: &Layout,
        before: &Values,
        may_be_untouched: bool,
        transport: &Transport,
        endpoint: &Endpoint,
    ) -> Result<Option<Self>, Error> {
        if before.is_empty() {
            return Ok(None);
        }
        let state = read_state(module, layout);
        let mut pairs = Vec::new();
        for (index, after) in &state {
            let before = before[*index].clone().map(AnyTensor::from);
            let after = after.clone().flatten();
            match before.filter(|b| (b.len(), b.dtype()) == (after.len(), after.dtype())) {
                Some(before) if share_memory(&before, &after) => {}
                Some(before) if may_be_untouched => pairs.push(((*index, before), (*index, after))),
                _ => return Ok(Some(Self::new(state))),
            }
        }
        if pairs.is_empty() {
            return Ok(None);
        }
        let (before, after) = pairs.into_iter().unzip();
        let [before, after] = [before, after].map(|state| AnyTensor::from(Self::new(state).values));
        let is_same = transport.read_number(before.equals(after), endpoint)? == 1.0;
        Ok((!is_same).then(|| Self::new(state)))
    }

    /// Combines the running state of all processes in `call`, or returns `None` if no process has changed it. This
    /// process computed `own` from `rows` rows, and `module` holds the state that all began with.
    pub(super) fn of_group<M: Module>(
        call: &Call,
        own: &NewState,
        rows: usize,
        module: &M,
        placement: &Placement,
        transport: &Transport,
    ) -> Result<Option<Self>, Error> {
        let (layout, home) = (&placement.layout, placement.topology.home());
        if call.is_alone() || !layout.has(Role::Statistic) {
            return Ok(None);
        }
        let download = |state: Vec<(usize, AnyTensor)>| match state.is_empty() {
            true => Ok((Vec::new(), Vec::new())),
            false => {
                let Self { forms, values } = Self::new(state);
                transport
                    .read_from(values, home)
                    .map(|data| (forms, vec![data]))
            }
        };
        let (forms, data) = download(Vec::from_iter(own.parts.clone()))?;
        // The states are averaged on the CPU, so that processes with different kinds of device get the same bits.
        let cpu = host().unwrap_or_else(|| home.device.clone());
        let on_cpu = |forms, mut data: Vec<TensorData>| {
            let values = AnyTensor::from_data(data.pop()?, &cpu).into_flat();
            Some(Self { forms, values })
        };
        let mut blend = Blend::default();
        for ((forms, rows), data) in
            call.all_gather_payloads("its running state", ((forms, rows), data))?
        {
            blend.add(on_cpu(forms, data), rows)?;
        }
        if blend.touched.is_some() && blend.untouched_rows > 0 {
            let (forms, data) = download(read_state(module, layout))?;
            blend.add(on_cpu(forms, data), blend.untouched_rows)?;
        }
        let upload = |(Self { forms, values }, _)| {
            let values = transport
                .drivers
                .devices
                .upload(values.into_data(), home)
                .into_flat();
            Self { forms, values }
        };
        Ok(blend.touched.map(upload))
    }

    /// Splits the packed tensor into its parts. The packed tensor is returned too, so that waiting for it covers all
    /// parts.
    pub(super) fn unpack(self, entries: usize) -> (Flat, NewState) {
        let (all, mut end) = (AnyTensor::from(self.values.clone()), 0);
        let parts = self.forms.into_iter().map(|(index, shape, dtype)| {
            end += shape.num_elements();
            let part = all
                .clone()
                .slice(end - shape.num_elements()..end)
                .into_flat();
            (index, AnyTensor::from(cast(part, dtype)).reshape(shape))
        });
        let parts = parts.collect();
        (self.values, NewState { entries, parts })
    }
}

/// The running state to write to the model when a call commits. The default value changes nothing.
#[derive(Default)]
pub(crate) struct NewState {
    /// The number of entries in the model's layout.
    entries: usize,
    /// The new value of each state tensor, keyed by its layout index.
    parts: BTreeMap<usize, AnyTensor>,
}

impl NewState {
    /// Returns the running state of `module`, or `None` if it has more non-finite elements than that of `old`. The
    /// counts are compared because valid state, such as a running minimum, may begin at infinity.
    pub(crate) fn if_finite<M: Module>(
        module: &M,
        old: &M,
        Placement {
            layout, topology, ..
        }: &Placement,
        transport: &Transport,
    ) -> Result<Option<Self>, Error> {
        if !layout.has(Role::Statistic) {
            return Ok(Some(Self::default()));
        }
        let new = read_state(module, layout);
        let count = |state| {
            let flags = Packed::new(state).values.is_finite().bool_not();
            cast(flags.float(), DType::F32).sum()
        };
        let more = transport.read_number(
            count(new.clone()) - count(read_state(old, layout)),
            topology.home(),
        )?;
        let (entries, parts) = (layout.entries.len(), BTreeMap::from_iter(new));
        Ok((more <= 0.0).then_some(Self { entries, parts }))
    }

    pub(super) fn values(&self) -> Values {
        let value = |at: usize| Some(self.parts.get(&at)?.clone().into_flat());
        (0..self.entries).map(value).collect()
    }

    /// Writes the new state to `module`, and so to all clones that share its running state.
    pub(crate) fn write_to<M: Module>(&self, module: &M) {
        let part = |at: usize| self.parts.get(&at).cloned();
        if !self.parts.is_empty() {
            drop(replace_tensors(module.clone(), self.entries, part));
        }
    }
}

/// The row-weighted mean of the running state that several pieces of a batch have ended with, on one device.
#[derive(Default)]
pub(super) struct Blend {
    /// The mean state of the pieces that changed the state, and their total number of rows.
    pub(super) touched: Option<(Packed, usize)>,
    pub(super) untouched_rows: usize,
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
}
