//! An optimizer's state, part by part, and where each part lies.
//!
//! When a parameter is cut in other places than before, its state is joined and cut in host memory.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use burn::module::{Module, ParamId};
use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::tensor::Shape;

use super::part_state::{Location, PartState};
use super::parts::{Parameter, Part, by_parameter, divide};
use crate::compat::{Kind, SavedState, check_loading, is_elementwise, split_off};
use crate::error::{Error, catch};
use crate::runtime::{Endpoint, Transport, distinct};
use crate::store::Placement;

#[derive(Clone)]
pub(super) struct State {
    /// The settings, without state.
    pub(super) blank: ModuleOptimizer,
    /// The optimizer as it came, if it had state, for the parameters that have not stepped. burn does
    /// not say on which device that is.
    given: Option<ModuleOptimizer>,
    /// The loaded state of the parameters that have not stepped.
    saved: SavedState,
    stepped: HashMap<ParamId, ParameterState>,
    /// The parts as they were last divided, and for which placement.
    parts: (Weak<Placement>, Arc<[Part]>),
    can_cut: HashMap<ParamId, bool>,
}

#[derive(Clone)]
struct ParameterState {
    shape: Shape,
    /// In order. There is one part, with the parameter's shape, or there are several flat ones.
    ranges: Vec<Range<usize>>,
    /// `None` while a step has it.
    parts: Vec<Option<PartState>>,
    /// A second copy of each part, on another device, if it has one.
    spares: Vec<Option<PartState>>,
}

impl State {
    pub(super) fn new(given: ModuleOptimizer) -> Self {
        let has_state = catch(|| given.to_record().is_empty()) != Ok(true);
        Self {
            blank: given.clone().load_record(OptimizerRecord::default()),
            given: has_state.then_some(given),
            saved: SavedState::default(),
            stepped: HashMap::new(),
            parts: Default::default(),
            can_cut: HashMap::new(),
        }
    }

    pub(super) fn loaded(blank: ModuleOptimizer, saved: SavedState) -> Self {
        Self {
            saved,
            ..Self::new(blank)
        }
    }

    /// All of it, as the plain optimizer would record it.
    pub(super) fn save(&self) -> Result<SavedState, Error> {
        let mut all = self.saved.clone();
        if let Some(given) = &self.given {
            all.add(|| given.to_record())?;
        }
        for parameter in self.stepped.values() {
            all.append(parameter.save()?);
        }
        Ok(all)
    }

    /// The devices that have some of it.
    pub(super) fn holders(&self) -> impl Iterator<Item = &Endpoint> {
        self.stepped.values().flat_map(ParameterState::holders)
    }

    /// The parts of the trainable parameters of `module`.
    pub(super) fn parts<M: Module>(
        &mut self,
        module: &M,
        (placement, buckets): (&Arc<Placement>, usize),
    ) -> Arc<[Part]> {
        if !self.parts.0.ptr_eq(&Arc::downgrade(placement)) {
            let can_cut = |of: &Parameter| {
                let (name, rank) = ((of.id, &*of.path), of.shape.num_dims());
                let test = || is_elementwise(&self.blank, name, rank, of.dtype);
                *self.can_cut.entry(of.id).or_insert_with(test)
            };
            let parts = divide(module, (placement, buckets), can_cut);
            self.parts = (Arc::downgrade(placement), parts.into());
        }
        self.parts.1.clone()
    }

    /// Gives each of `parts` a state of its own, for a step on `ranks`. A failure loses nothing.
    pub(super) fn prepare(
        &mut self,
        parts: &[&Part],
        ranks: &[Endpoint],
        transport: &Transport,
    ) -> Result<(), Error> {
        let parameters = || by_parameter(parts).map(|parts| &parts[0].of);
        let new = Vec::from_iter(parameters().filter(|of| !self.stepped.contains_key(&of.id)));
        let ids = Vec::from_iter(new.iter().map(|of| of.id));
        let given = self.given.as_mut().map(|given| split_off(given, &ids));
        let mut given = given.into_iter().flatten();
        for of in new {
            let whole = match (self.saved.remove(of.id), given.next()) {
                (Some(saved), _) => PartState::new(&self.blank, Location::Saved(saved)),
                (None, Some(given)) => PartState::new(&given, Location::Unknown),
                (None, None) => PartState::new(&self.blank, Location::Nowhere),
            };
            let all = 0..of.shape.num_elements();
            let state = ParameterState {
                shape: of.shape.clone(),
                ranges: vec![all],
                parts: vec![Some(whole)],
                spares: vec![None],
            };
            self.stepped.insert(of.id, state);
        }

        // burn reads state without a deadline, so a device that has been given up is asked first.
        let holders = parameters().flat_map(|of| self.stepped[&of.id].holders());
        transport.sync(holders.filter(|holder| !ranks.contains(holder)))?;
        for parts in by_parameter(parts) {
            let (of, old) = (&parts[0].of, &self.stepped[&parts[0].of.id]);
            if old.shape != of.shape || !parts.iter().map(|part| &part.range).eq(&old.ranges) {
                let new = reading(old.holders(), transport, || old.cut(parts, &self.blank))?;
                self.stepped.insert(of.id, new);
            }
        }
        let states = parameters().flat_map(|of| &self.stepped[&of.id].parts);
        if states.flatten().any(PartState::is_to_load) {
            check_loading()?;
        }
        Ok(())
    }

    /// The place of the state of a part that has been prepared. Its spare is dropped.
    pub(super) fn slot(&mut self, part: &Part) -> &mut Option<PartState> {
        let parameter = self.stepped.get_mut(&part.of.id).expect("it is prepared");
        let index = parameter.index_of(part);
        let spare = &mut parameter.spares[index];
        *spare = None;
        if part.is_spare {
            spare
        } else {
            &mut parameter.parts[index]
        }
    }

    /// A copy of the state of a part that has been prepared. A new spare starts as its original.
    pub(super) fn get(&self, part: &Part) -> Option<PartState> {
        let parameter = &self.stepped[&part.of.id];
        let index = parameter.index_of(part);
        let spare = parameter.spares[index].as_ref().filter(|_| part.is_spare);
        spare.or(parameter.parts[index].as_ref()).cloned()
    }

    /// Does without what is on `lost`, and says whether that can be done. If not, nothing changes.
    pub(super) fn give_up(&mut self, lost: &Endpoint) -> bool {
        let is_lost = |part: &PartState| part.holder().is_some_and(|on| on.server() == lost);
        let is_left = |part: &Option<PartState>| part.as_ref().is_some_and(|part| !is_lost(part));
        let mut pairs = self
            .stepped
            .values()
            .flat_map(|of| of.parts.iter().zip(&of.spares));
        if !pairs.all(|(part, spare)| is_left(part) || is_left(spare)) {
            return false;
        }
        for of in self.stepped.values_mut() {
            for (part, spare) in of.parts.iter_mut().zip(&mut of.spares) {
                spare.take_if(|spare| is_lost(spare));
                if !is_left(part) {
                    *part = spare.take();
                }
            }
        }
        true
    }

    /// Brings each part that is on one server alone into host memory, where the next loss cannot reach it.
    pub(super) fn shelter(&mut self, transport: &Transport) -> Result<(), Error> {
        let pairs = self
            .stepped
            .values_mut()
            .flat_map(|of| of.parts.iter_mut().zip(&of.spares));
        let alone = pairs.filter_map(|(part, spare)| part.as_mut().filter(|_| spare.is_none()));
        let is_exposed =
            |part: &&mut PartState| part.holder().is_some_and(|on| on.kind == Kind::Remote);
        let exposed = Vec::from_iter(alone.filter(is_exposed));
        let holders = Vec::from_iter(exposed.iter().filter_map(|part| part.holder().cloned()));
        reading(&holders, transport, || {
            for part in exposed {
                *part = PartState::new(&self.blank, Location::Saved(part.save()?));
            }
            Ok(())
        })
    }
}

/// Runs `read`, in which burn reads from `holders`. It has no deadline, and does not say which failed.
pub(super) fn reading<'a, T>(
    holders: impl IntoIterator<Item = &'a Endpoint>,
    transport: &Transport,
    read: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    let (holders, _work) = (distinct(holders), transport.begin_work());
    transport.sync(holders.clone())?;
    read().map_err(|error| transport.sync(holders).err().unwrap_or(error))
}

#[cfg(all(test, feature = "flex"))]
impl State {
    pub(super) fn bytes(&self) -> Vec<usize> {
        let mut bytes = HashMap::<_, usize>::new();
        for part in self.stepped.values().flat_map(|of| &of.parts).flatten() {
            if let Some(holder) = part.holder() {
                let record = part.optimizer.into_bytes().unwrap();
                let tensors = burn::store::burn_pack::Reader::from_bytes(record)
                    .unwrap()
                    .into_tensors();
                let sizes = tensors.unwrap().into_iter().map(|tensor| tensor.byte_len());
                *bytes.entry(holder.server().fake_id).or_default() += sizes.sum::<usize>();
            }
        }
        bytes.into_values().collect()
    }
}

impl ParameterState {
    fn holders(&self) -> impl Iterator<Item = &Endpoint> {
        let all = self.parts.iter().chain(&self.spares);
        all.flatten().filter_map(PartState::holder)
    }

    fn index_of(&self, part: &Part) -> usize {
        (self.ranges).partition_point(|range| range.start < part.range.start)
    }

    fn save(&self) -> Result<SavedState, Error> {
        let parts = self.parts.iter().flatten().map(PartState::save);
        let mut parts = parts.collect::<Result<Vec<_>, _>>()?;
        match parts.len() {
            1 => Ok(parts.remove(0)),
            _ => SavedState::join(&parts, &self.shape),
        }
    }

    /// The same state in these parts.
    fn cut(&self, parts: &[&Part], blank: &ModuleOptimizer) -> Result<Self, Error> {
        let (of, whole) = (&parts[0].of, self.save()?);
        let ranges = Vec::from_iter(parts.iter().map(|part| part.range.clone()));
        let cut = match parts {
            [_] => Some(vec![whole]),
            _ => whole.cut(&of.shape, &ranges),
        };
        let cut = cut.ok_or_else(|| {
            Error::config(format!(
                "the optimizer has state of another shape for `{}`, which is now {:?}; give a \
                 parameter a new `ParamId` when you resize it",
                of.path,
                of.shape.as_slice()
            ))
        })?;
        let state = |saved: SavedState| match saved.is_empty() {
            true => Some(PartState::new(blank, Location::Nowhere)),
            false => Some(PartState::new(blank, Location::Saved(saved))),
        };
        Ok(Self {
            shape: of.shape.clone(),
            parts: cut.into_iter().map(state).collect(),
            spares: vec![None; ranges.len()],
            ranges,
        })
    }
}
