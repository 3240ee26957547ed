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
use super::parts::{Parameter, Part, PartKey, by_parameter, divide};
use super::task::Stepped;
use crate::compat::{SavedState, check_loading, is_elementwise, split_off};
use crate::devices::{Endpoint, distinct};
use crate::error::{Error, catch};
use crate::transport::Transport;
use crate::weights::Placement;

#[derive(Clone)]
pub(crate) struct OptimizerState {
    /// The settings, without state.
    pub(crate) blank: ModuleOptimizer,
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
    parts: Vec<(Range<usize>, PartState)>,
}

impl OptimizerState {
    pub(crate) fn new(given: ModuleOptimizer) -> Self {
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

    pub(crate) fn loaded(blank: ModuleOptimizer, saved: SavedState) -> Self {
        Self {
            saved,
            ..Self::new(blank)
        }
    }

    /// All of it, as the plain optimizer would record it.
    pub(crate) fn save(&self) -> Result<SavedState, Error> {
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
    pub(crate) fn holders(&self) -> impl Iterator<Item = &Endpoint> {
        self.stepped.values().flat_map(ParameterState::holders)
    }

    /// The parts of the trainable parameters of `module`.
    pub(crate) fn divide<M: Module>(
        &mut self,
        module: &M,
        (placement, buckets): (&Arc<Placement>, usize),
    ) -> Arc<[Part]> {
        if !self.parts.0.ptr_eq(&Arc::downgrade(placement)) {
            let can_cut = |of: &Parameter| {
                let (name, ndim) = ((of.id, &*of.path), of.shape.num_dims());
                let test = || is_elementwise(&self.blank, name, ndim, of.dtype);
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
                parts: vec![(all, whole)],
            };
            self.stepped.insert(of.id, state);
        }

        // burn reads state without a deadline, so a device that has been given up is asked first.
        let holders = parameters().flat_map(|of| self.stepped[&of.id].holders());
        transport.sync(holders.filter(|holder| !ranks.contains(holder)))?;
        for parts in by_parameter(parts) {
            let (of, old) = (&parts[0].of, &self.stepped[&parts[0].of.id]);
            if old.shape != of.shape
                || !parts
                    .iter()
                    .map(|part| &part.range)
                    .eq(old.parts.iter().map(|(range, _)| range))
            {
                let new = reading(old.holders(), transport, || old.cut(parts, &self.blank))?;
                self.stepped.insert(of.id, new);
            }
        }
        let mut states = parameters().flat_map(|of| &self.stepped[&of.id].parts);
        if states.any(|(_, state)| state.is_to_load()) {
            check_loading()?;
        }
        Ok(())
    }

    /// The state of a part that has been prepared.
    pub(super) fn of(&mut self, part: &Part) -> &mut PartState {
        let parts = &mut self
            .stepped
            .get_mut(&part.of.id)
            .expect("it is prepared")
            .parts;
        let at = parts.partition_point(|(range, _)| range.start < part.range.start);
        &mut parts[at].1
    }

    /// Puts in the state that these parts have reached.
    pub(crate) fn commit(&mut self, stepped: &[Stepped<'_>]) {
        for Stepped { part, state, .. } in stepped {
            *self.of(part) = state.clone();
        }
    }

    /// The state of each part that has been prepared.
    pub(crate) fn parts_mut(&mut self) -> impl Iterator<Item = (PartKey, &mut PartState)> {
        self.stepped.iter_mut().flat_map(|(&id, of)| {
            of.parts
                .iter_mut()
                .map(move |(range, state)| ((id, range.clone()), state))
        })
    }
}

/// Runs `read`, in which burn reads from `holders`. It has no deadline, and does not say which failed.
pub(crate) fn reading<'a, T>(
    holders: impl IntoIterator<Item = &'a Endpoint>,
    transport: &Transport,
    read: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    let (holders, _call) = (distinct(holders), transport.begin_call());
    transport.sync(holders.clone())?;
    read().map_err(|error| transport.sync(holders).err().unwrap_or(error))
}

impl ParameterState {
    fn holders(&self) -> impl Iterator<Item = &Endpoint> {
        self.parts.iter().filter_map(|(_, state)| state.holder())
    }

    fn save(&self) -> Result<SavedState, Error> {
        let parts = self.parts.iter().map(|(_, state)| state.save());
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
            true => PartState::new(blank, Location::Nowhere),
            false => PartState::new(blank, Location::Saved(saved)),
        };
        Ok(Self {
            shape: of.shape.clone(),
            parts: ranges.into_iter().zip(cut.into_iter().map(state)).collect(),
        })
    }
}
