//! An optimizer's state, part by part, and where each part lies.
//!
//! burn moves a parameter's state to the device of its gradient when it steps. So when a part gets a
//! new owner, its state follows by itself, and is never gathered anywhere. That move is burn's own,
//! and between two CUDA cards or two servers it is not safe. There the first step under the new owner
//! is taken on the CPU, from which the state goes on in the second.
//!
//! When a parameter is cut in other places than before, its state is joined and cut in host memory.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ParamId};
use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::tensor::{DType, Device, Shape};

use super::parts::{Parameter, Part, by_parameter, divide};
use crate::compat::{SavedState, is_elementwise, loaded_type, split_off, step_parameter};
use crate::error::{Error, catch};
use crate::params::{Flat, cast};
use crate::runtime::{Endpoint, Transport};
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
}

/// The optimizer of one part.
#[derive(Clone)]
pub(super) struct PartState {
    optimizer: ModuleOptimizer,
    location: Location,
    /// The type of its tensors, if they were loaded.
    dtype: Option<DType>,
}

#[derive(Clone)]
enum Location {
    /// There is no state yet.
    Nowhere,
    /// It is still to be loaded, which burn does on its default device.
    Saved(SavedState),
    Unknown,
    On(Endpoint),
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
        placement: &Arc<Placement>,
    ) -> Arc<[Part]> {
        if !self.parts.0.ptr_eq(&Arc::downgrade(placement)) {
            let can_cut = |of: &Parameter| {
                let (name, rank) = ((of.id, &*of.path), of.shape.num_dims());
                let test = || is_elementwise(&self.blank, name, rank, of.dtype);
                *self.can_cut.entry(of.id).or_insert_with(test)
            };
            let parts = divide(module, placement, can_cut);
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
            };
            self.stepped.insert(of.id, state);
        }

        // burn reads state without a deadline, so a device that has been given up is asked first.
        let holders = parameters().flat_map(|of| self.stepped[&of.id].holders());
        transport.sync(holders.filter(|holder| !ranks.contains(holder)))?;
        for parts in by_parameter(parts) {
            let (of, old) = (&parts[0].of, &self.stepped[&parts[0].of.id]);
            if old.shape != of.shape || !parts.iter().map(|part| &part.range).eq(&old.ranges) {
                transport.sync(old.holders())?;
                let new = old.cut(parts, &self.blank)?;
                self.stepped.insert(of.id, new);
            }
        }
        Ok(())
    }

    /// The place of the state of a part that has been prepared.
    pub(super) fn slot(&mut self, part: &Part) -> &mut Option<PartState> {
        let parameter = self.stepped.get_mut(&part.of.id).expect("it is prepared");
        let index = parameter
            .ranges
            .partition_point(|range| range.start < part.range.start);
        &mut parameter.parts[index]
    }
}

#[cfg(all(test, feature = "flex"))]
impl State {
    pub(super) fn bytes(&self) -> Vec<usize> {
        let mut bytes = HashMap::<_, usize>::new();
        for part in self.stepped.values().flat_map(|of| &of.parts).flatten() {
            if let Location::On(holder) = &part.location {
                let record = part.optimizer.into_bytes().unwrap();
                let tensors = burn::store::burn_pack::Reader::from_bytes(record)
                    .unwrap()
                    .into_tensors();
                let sizes = tensors.unwrap().into_iter().map(|tensor| tensor.byte_len());
                *bytes.entry(holder.fake_id).or_default() += sizes.sum::<usize>();
            }
        }
        bytes.into_values().collect()
    }
}

impl ParameterState {
    fn holders(&self) -> impl Iterator<Item = &Endpoint> {
        self.parts
            .iter()
            .flatten()
            .filter_map(|part| match &part.location {
                Location::On(endpoint) => Some(endpoint),
                _ => None,
            })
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
            ranges,
        })
    }
}

impl PartState {
    fn new(optimizer: &ModuleOptimizer, location: Location) -> Self {
        Self {
            optimizer: optimizer.clone(),
            location,
            dtype: None,
        }
    }

    fn save(&self) -> Result<SavedState, Error> {
        let mut saved = SavedState::default();
        match &self.location {
            Location::Nowhere => {}
            Location::Saved(state) => saved.clone_from(state),
            _ => saved.add(|| self.optimizer.to_record())?,
        }
        Ok(saved)
    }

    /// The new value of `part`, from its value and its gradient, which are on `own`.
    pub(super) fn step(
        &mut self,
        (part, lr): (&Part, &ModuleLearningRate),
        [value, grad]: [Flat; 2],
        (transport, own): (&Transport, &Endpoint),
    ) -> Result<Flat, Error> {
        let host = match std::mem::replace(&mut self.location, Location::Nowhere) {
            Location::Nowhere => None,
            Location::On(holder) => transport.detour(&holder, own)?,
            Location::Saved(saved) => {
                self.dtype = saved.has_tensors().then(loaded_type);
                self.optimizer = self.optimizer.clone().load_record(saved.into_record()?);
                transport.detour(&transport.locate(&Device::default()), own)?
            }
            Location::Unknown => transport.detour_from_anywhere(own)?,
        };
        let place = host.as_ref().unwrap_or(own);
        self.location = Location::On(place.clone());
        let (of, dtype) = (&part.of, self.dtype.unwrap_or(value.dtype()));
        let shape = match part.is_whole() {
            true => of.shape.clone(),
            false => Shape::new([part.range.len()]),
        };
        let step = |value| {
            let send = |tensor| transport.send_from(cast(tensor, dtype), own, place, None);
            let operands = [send(value)?, send(grad)?];
            let new = step_parameter(&mut self.optimizer, lr, (of.id, &of.path), &shape, operands);
            transport.send_from(new, place, own, None)
        };
        if dtype == value.dtype() {
            return step(value);
        }
        // The state has come back in another type. The weights keep theirs, and take the change.
        let change = step(value.clone())? - cast(value.clone(), dtype);
        Ok(value.clone() + cast(change, value.dtype()))
    }
}
