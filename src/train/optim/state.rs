//! An optimizer's state, divided into parts, and the owner that holds each part.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use burn::module::{Module, ParamId};
use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::tensor::DType;

use super::parameter::Parameter;
use super::parameter_state::ParameterState;
use super::part_state::PartState;
use super::sharing::Sharing;
use crate::comm::collective::{OwnerCount, Part, Partition, Share, slice_of};
use crate::comm::group::{Call, MAIN, ProcessGroup};
use crate::compat::{Kind, SavedState, check_loading, is_elementwise, trial_steps};
use crate::device::transport::Transport;
use crate::device::{Endpoint, Owner, Topology};
use crate::engine::weights::Placement;
use crate::error::Error;
use crate::params::Layout;

const STATE_IS_LOST: &str = "a part of the optimizer's state is lost with it, and no other device \
    has a copy; `load` the last checkpoint, which puts the weights back too";

#[derive(Clone)]
pub(crate) struct OptimizerState {
    /// The user's optimizer with its settings but without any state.
    pub(crate) blank: ModuleOptimizer,
    /// Whether the optimizer's state is kept on the model's home device alone, so that none is lost with another device.
    pub(crate) stays_home: bool,
    /// Whether a step changes the optimizer's state in place, which saves a copy but loses the state if the step fails.
    pub(crate) steps_in_place: bool,
    /// Whether an in-place step has taken state out and not yet committed it. After a failed step, the state is lost.
    is_checked_out: bool,
    /// Optimizer state that the user passed in or a checkpoint loaded, for the parameters that have not stepped since.
    pub(crate) saved: SavedState,
    stepped: HashMap<ParamId, ParameterState>,
    can_cut: HashMap<ParamId, bool>,
    /// How the state was last divided among processes and owners. `None` before the first call of `divide`.
    sharing: Option<Arc<Sharing>>,
    divided_for: Weak<Placement>,
}

impl OptimizerState {
    /// Takes over the settings and the state of the optimizer `given`. The state goes through a record, because
    /// dividing it directly with burn's API takes time that is quadratic in the number of parameters.
    pub(crate) fn new(given: &ModuleOptimizer) -> Result<Self, Error> {
        let mut state = Self::blank(given);
        state.saved.add(|| given.to_record()).map(|()| state)
    }

    /// Creates an empty state with the settings of `optimizer`.
    pub(crate) fn blank(optimizer: &ModuleOptimizer) -> Self {
        Self {
            blank: optimizer.clone().load_record(OptimizerRecord::default()),
            stays_home: false,
            steps_in_place: false,
            is_checked_out: false,
            saved: SavedState::default(),
            stepped: HashMap::new(),
            can_cut: HashMap::new(),
            sharing: None,
            divided_for: Weak::new(),
        }
    }

    /// Returns a copy with the same settings and options but no state. The copy must be divided before it steps.
    pub(crate) fn emptied(&self) -> Self {
        Self {
            stays_home: self.stays_home,
            steps_in_place: self.steps_in_place,
            can_cut: self.can_cut.clone(),
            ..Self::blank(&self.blank)
        }
    }

    /// Returns how the state is divided among owners. Panics if `divide` has not run.
    pub(crate) fn sharing(&self) -> Arc<Sharing> {
        self.sharing.clone().expect("the state has been divided")
    }

    /// Returns how the state is divided, or `None` if no other process holds any of it.
    fn shared(&self) -> Option<&Sharing> {
        self.sharing.as_deref().filter(|it| !it.group.is_alone())
    }

    pub(super) fn owners(&self, topology: &Topology) -> Vec<Owner> {
        topology.owners(self.stays_home)
    }

    /// Returns an error if an in-place step has failed and lost some of the optimizer's state.
    pub(crate) fn check_whole(&self) -> Result<(), Error> {
        match self.is_checked_out {
            false => Ok(()),
            true => Err(Error::config(
                "an earlier step failed after the optimizer had begun, and `with_in_place` keeps no second copy of \
                 its state; `load` the last checkpoint",
            )),
        }
    }

    /// Adds `whole`, the optimizer state of parameters that have none yet. In a group all processes must call this, and
    /// the main process's `whole` is scattered among them.
    pub(crate) fn take_in(&mut self, call: &Call, whole: SavedState) -> Result<(), Error> {
        let own = match self.shared() {
            Some(sharing) => sharing.scatter(call, whole)?,
            None => whole,
        };
        self.saved.append(own);
        Ok(())
    }

    /// Returns all the optimizer state that this process holds, as the plain optimizer would record it.
    fn save(&self) -> Result<SavedState, Error> {
        self.read(&Vec::from_iter(self.ids()))
    }

    /// The ids of the parameters for which this process holds optimizer state.
    fn ids(&self) -> impl Iterator<Item = ParamId> {
        self.saved.ids().chain(self.stepped.keys().copied())
    }

    /// Returns this process's optimizer state for the parameters `ids`. burn reads without a timeout and does not say
    /// which device failed, so the devices are synced before the read, and again if it fails.
    pub(crate) fn save_of(
        &self,
        ids: &[ParamId],
        transport: &Transport,
    ) -> Result<SavedState, Error> {
        self.check_whole()?;
        let holders = || {
            ids.iter()
                .filter_map(|id| self.stepped.get(id))
                .flat_map(ParameterState::holders)
        };
        let _call = transport.begin_call();
        transport.sync(holders())?;
        self.read(ids)
            .map_err(|error| transport.sync(holders()).err().unwrap_or(error))
    }

    /// Moves all the optimizer state that this process holds to host memory.
    #[cfg(feature = "train")]
    pub(crate) fn move_to_host(&mut self, transport: &Transport) -> Result<(), Error> {
        self.saved = self.save_of(&Vec::from_iter(self.ids()), transport)?;
        self.stepped.clear();
        Ok(())
    }

    fn read(&self, ids: &[ParamId]) -> Result<SavedState, Error> {
        let mut all = SavedState::default();
        for &id in ids {
            all.append(match self.stepped.get(&id) {
                Some(parameter) => parameter.save()?,
                None => self.saved.get(id).unwrap_or_default(),
            });
        }
        Ok(all)
    }

    /// Returns the whole optimizer state in every process of the group. All processes must call this.
    pub(crate) fn save_everywhere(&self) -> Result<SavedState, Error> {
        let Some(sharing) = self.shared() else {
            return self.save();
        };
        sharing.group.call(|call| {
            call.all_gather("`to_record`", ())?;
            let whole = sharing.broadcast(call, sharing.gather(call, self.save()?)?)?;
            call.vote().map(|()| whole)
        })
    }

    /// Joins the optimizer state that `save_of` returned in each process, here `own`. Only the main process receives
    /// the result.
    pub(crate) fn gather(
        &self,
        group: &ProcessGroup,
        call: &Call,
        own: SavedState,
    ) -> Result<SavedState, Error> {
        match self.shared() {
            None => Ok(own),
            Some(sharing) if sharing.group == *group => sharing.gather(call, own),
            Some(_) => Err(Error::config(
                "the optimizer's state is shared by another group than the model's; carry it over \
                 through a checkpoint, or through `to_record` and `load_record`",
            )),
        }
    }

    /// Whether the state was last divided among owners for this `placement`, so that it need not be divided again.
    pub(crate) fn is_divided_for(&self, placement: &Arc<Placement>) -> bool {
        self.divided_for.ptr_eq(&Arc::downgrade(placement))
    }

    /// Frees the state of the parameters that are not in `layout`. In a group, call this only after `divide`, because
    /// `divide` matches state to parameters by the main process's ids.
    pub(crate) fn forget_removed(&mut self, layout: &Layout) {
        let ids = HashSet::<_>::from_iter(layout.entries.iter().map(|entry| entry.id));
        self.saved.retain(|id| ids.contains(&id));
        self.stepped.retain(|id, _| ids.contains(id));
        self.can_cut.retain(|id, _| ids.contains(id));
    }

    /// Divides the trainable parameters of `module` among the owners of all processes. Sharded weights keep the parts
    /// that `sharded` lists, and must have their whole shapes in `module`.
    pub(crate) fn divide<M: Module>(
        &mut self,
        module: &M,
        placement: &Arc<Placement>,
        sharded: Arc<Partition>,
        group: &ProcessGroup,
        call: &Call,
    ) -> Result<(), Error> {
        if !call
            .all_gather("its optimizer", self.is_divided_for(placement))?
            .contains(&false)
        {
            return Ok(());
        }
        let Placement {
            layout, topology, ..
        } = &**placement;
        let parameters = Parameter::all(module, layout);
        if !call.is_alone() {
            self.agree_on_cuts(&parameters, call)?;
        }
        let mut lens = layout.trainable_lens();
        for of in parameters.iter().filter(|of| sharded.has(of.entry)) {
            self.check_sharded(of)?;
            lens[of.entry] = None;
        }
        let owners = self.owners(topology);
        let own = OwnerCount {
            count: owners.len(),
            share_memory: owners.iter().all(|owner| owner.device == owners[0].device),
            wants_even_parts: topology.is_on_cards(),
            // Without a group, joining small parts would cost another copy of the weights.
            wants_small_parts: !call.is_alone()
                && topology.devices.iter().all(|it| it.kind == Kind::Cpu),
        };
        let by_entry = HashMap::<_, _>::from_iter(parameters.iter().map(|of| (of.entry, of)));
        let can_cut = |entry| self.can_cut(by_entry[&entry]);
        let partition = Partition::new(&lens, &call.all_gather("its owners", own)?, can_cut);
        let new = Sharing {
            group: group.clone(),
            ids: layout.entries.iter().map(|entry| entry.id).collect(),
            parameters,
            partition: Arc::new(Partition::from_parts(
                partition.parts().chain(sharded.parts()),
            )),
            sharded,
        };
        self.move_to(&new, call)?;
        (self.sharing, self.divided_for) = (Some(Arc::new(new)), Arc::downgrade(placement));
        Ok(())
    }

    /// Sends optimizer state between processes for each parameter that `new` slices differently than before. The change
    /// takes effect in all processes or in none.
    fn move_to(&mut self, new: &Sharing, call: &Call) -> Result<(), Error> {
        let old = self.shared();
        if old.is_none() && call.is_alone() {
            return Ok(());
        }
        let stays = |of: &&Parameter| old.is_some_and(|old| old.has_same_slices(new, of));
        let all = old
            .iter()
            .flat_map(|old| &old.parameters)
            .chain(&new.parameters);
        let own = Vec::from_iter(all.filter(|of| !stays(of)).map(|of| of.entry));
        let moving =
            HashSet::<_>::from_iter(call.all_gather("its optimizer's parts", own)?.concat());
        if moving.is_empty() {
            return Ok(());
        }
        let staying = new
            .parameters
            .iter()
            .filter(|of| !moving.contains(&of.entry));
        let staying = HashSet::<_>::from_iter(staying.map(|of| of.id));
        let own = self.read(&Vec::from_iter(
            self.ids().filter(|id| !staying.contains(id)),
        ))?;
        let own = new.scatter(call, self.gather(&new.group, call, own)?)?;
        call.vote()?;
        self.stepped.retain(|id, _| staying.contains(id));
        self.saved.retain(|id| staying.contains(&id));
        self.saved.append(own);
        Ok(())
    }

    /// Refuses to train a sharded weight that the optimizer cannot step on in parts.
    fn check_sharded(&mut self, of: &Parameter) -> Result<(), Error> {
        let Parameter { path, dtype, .. } = of;
        if *dtype != DType::F32 {
            return Err(Error::config(format!(
                "`{path}` is {dtype:?}, and a sharded weight trains only in f32; freeze it, or cast it and use `with_compute_dtype`"
            )));
        }
        if !self.can_cut(of) {
            return Err(Error::config(format!(
                "the optimizer needs the whole of `{path}`, as Muon, LAMB, Adafactor and clipping by a tensor's norm \
                 do; use one that goes element by element, such as AdamW, and `with_clip_norm`"
            )));
        }
        Ok(())
    }

    fn can_cut(&mut self, of: &Parameter) -> bool {
        let (name, ndim) = ((of.id, &*of.path), of.shape.num_dims());
        let test = || is_elementwise(&self.blank, name, ndim, of.dtype);
        *self.can_cut.entry(of.id).or_insert_with(test)
    }

    /// Checks that all processes have the same optimizer, and learns from the main process which of `parameters` the
    /// optimizer can update in parts.
    fn agree_on_cuts(&mut self, parameters: &[Parameter], call: &Call) -> Result<(), Error> {
        let fact = |of: &Parameter| {
            let end = trial_steps(&self.blank, (of.id, &of.path), of.shape.num_dims());
            format!("an optimizer for `{}` whose trial steps {end}", of.path)
        };
        let facts = Vec::from_iter(parameters.iter().map(fact));
        let cure = "give all processes the same optimizer, and freeze the same layers";
        call.agree("a new optimizer", &facts, cure, ())?;
        // Only the main process runs this test, because it opens burn's default device, which is the first GPU.
        let test = || {
            let cuts = parameters.iter().map(|of| self.can_cut(of));
            Ok((Vec::from_iter(cuts), Vec::new()))
        };
        let (cuts, _) = call.broadcast(MAIN, "what its optimizer can cut", test)?;
        let ids = parameters.iter().map(|of| of.id);
        self.can_cut.extend(ids.zip(cuts));
        Ok(())
    }

    /// Cuts the optimizer's state so that each of `parts` has its own, ready for a step on `devices`. No state is lost
    /// if this fails.
    pub(super) fn prepare(
        &mut self,
        parts: &[Part],
        devices: &[Endpoint],
        transport: &Transport,
    ) -> Result<(), Error> {
        let (sharing, mut must_load) = (self.sharing(), false);
        for parts in parts.chunk_by(|a, b| a.entry == b.entry) {
            let (of, slice) = (sharing.parameter(parts[0].entry), slice_of(parts));
            let shape = of.shape_of(&slice);
            let state = self.stepped.entry(of.id).or_insert_with(|| {
                let saved = self.saved.remove(of.id).unwrap_or_default();
                let parts = vec![(slice, PartState::new(&self.blank, saved))];
                ParameterState {
                    shape: shape.clone(),
                    parts,
                }
            });
            // burn reads state without a timeout. So first check that a device which holds state but is no longer among
            // `devices` still answers.
            let left_out = state.holders().filter(|holder| !devices.contains(holder));
            transport
                .sync(left_out)
                .map_err(|error| error.unrecoverable(STATE_IS_LOST))?;
            let ranges = state.parts.iter().map(|(range, _)| range);
            if state.shape != shape || !parts.iter().map(|part| &part.range).eq(ranges) {
                transport.sync(state.holders())?;
                *state = state.cut(of, parts, &self.blank)?;
            }
            must_load |= state.parts.iter().any(|(_, state)| state.is_to_load());
        }
        if must_load { check_loading() } else { Ok(()) }
    }

    /// Returns the state of `part` for a step to change: a copy, or the state itself if steps are in place. `prepare`
    /// must have run for `part`.
    pub(super) fn check_out(&mut self, part: &Part) -> PartState {
        if !self.steps_in_place {
            return self.of(part).clone();
        }
        self.is_checked_out = true;
        let blank = PartState::new(&self.blank, SavedState::default());
        std::mem::replace(self.of(part), blank)
    }

    /// Stores the new optimizer state that a step has computed for each part.
    pub(crate) fn commit(&mut self, states: Vec<Share<PartState>>) {
        for Share { part, value } in states {
            *self.of(&part) = value;
        }
        self.is_checked_out = false;
    }

    fn of(&mut self, part: &Part) -> &mut PartState {
        let id = self.sharing().parameter(part.entry).id;
        let parts = &mut self.stepped.get_mut(&id).expect("it is prepared").parts;
        let at = parts.partition_point(|(range, _)| range.start < part.range.start);
        &mut parts[at].1
    }

    /// The state of each part that has stepped.
    #[cfg(all(test, feature = "flex"))]
    pub(crate) fn parts(&self) -> impl Iterator<Item = &PartState> {
        self.stepped
            .values()
            .flat_map(|of| &of.parts)
            .map(|(_, state)| state)
    }
}
