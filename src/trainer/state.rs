//! An optimizer's state, parameter by parameter, and where each part lies.
//!
//! burn moves a parameter's state to the device of its gradient when it steps. So when a parameter
//! gets a new owner, its state follows by itself, and is never gathered anywhere. That move is
//! burn's own, and between two CUDA cards or two servers it is not safe. There the first step under
//! the new owner is taken on the CPU, from which the state goes on in the second.

use std::collections::HashMap;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::tensor::{Device, Tensor};

use crate::compat::{SavedState, split_off, step_parameter};
use crate::error::{Error, catch};
use crate::params::{Flat, Values, flatten};
use crate::runtime::{Endpoint, Transport};

#[derive(Clone)]
pub(super) struct State {
    /// The settings, with the state that they came with for the parameters that have not stepped.
    given: ModuleOptimizer,
    /// Whether it came with any. burn does not say on which device.
    given_has_state: bool,
    /// The loaded state of the parameters that have not stepped.
    saved: SavedState,
    stepped: HashMap<ParamId, ParameterState>,
}

/// The optimizer of one parameter.
#[derive(Clone)]
pub(super) struct ParameterState {
    optimizer: ModuleOptimizer,
    location: Location,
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
        Self {
            given_has_state: catch(|| given.to_record().is_empty()) != Ok(true),
            given,
            saved: SavedState::default(),
            stepped: HashMap::new(),
        }
    }

    pub(super) fn load(blank: ModuleOptimizer, record: OptimizerRecord) -> Result<Self, Error> {
        let mut state = Self::new(blank);
        state.saved.add(|| record)?;
        Ok(state)
    }

    pub(super) fn to_record(&self) -> Result<OptimizerRecord, Error> {
        let mut all = self.saved.clone();
        all.add(|| self.given.to_record())?;
        for state in self.stepped.values() {
            all.add(|| state.optimizer.to_record())?;
        }
        all.into_record()
    }

    /// The devices that have some of the state of these parameters.
    pub(super) fn holders(&self, ids: &[ParamId]) -> impl Iterator<Item = &Endpoint> {
        ids.iter()
            .filter_map(|id| match &self.stepped.get(id)?.location {
                Location::On(endpoint) => Some(endpoint),
                _ => None,
            })
    }

    /// Takes out the state of these parameters, for a step.
    pub(super) fn take(&mut self, ids: &[ParamId]) -> HashMap<ParamId, ParameterState> {
        let new: Vec<_> = ids
            .iter()
            .copied()
            .filter(|id| !self.stepped.contains_key(id))
            .collect();
        for (&id, optimizer) in new.iter().zip(split_off(&mut self.given, &new)) {
            let location = match self.saved.remove(id) {
                Some(saved) => Location::Saved(saved),
                None if self.given_has_state => Location::Unknown,
                None => Location::Nowhere,
            };
            self.stepped.insert(
                id,
                ParameterState {
                    optimizer,
                    location,
                },
            );
        }
        ids.iter()
            .filter_map(|id| self.stepped.remove_entry(id))
            .collect()
    }

    pub(super) fn put_back(&mut self, id: ParamId, state: ParameterState) {
        self.stepped.insert(id, state);
    }
}

/// One parameter's part in a step.
pub(super) struct Task {
    pub(super) path: String,
    pub(super) grad: Flat,
    pub(super) state: ParameterState,
}

/// Steps on the parameters of one replica, as a visitor of that replica.
pub(super) struct Stepper<'a> {
    pub(super) lr: &'a ModuleLearningRate,
    pub(super) transport: &'a Transport,
    pub(super) endpoint: &'a Endpoint,
    /// By the index of the parameter's entry.
    pub(super) tasks: HashMap<usize, Task>,
}

impl Stepper<'_> {
    /// The new values of the parameters that have a task, and their states.
    pub(super) fn run<M: Module>(
        self,
        replica: &M,
    ) -> Result<(Values, Vec<(ParamId, ParameterState)>), Error> {
        let mut visitor = Visitor {
            stepper: self,
            weights: Vec::new(),
            states: Ok(Vec::new()),
        };
        replica.visit(&mut visitor);
        Ok((visitor.weights, visitor.states?))
    }

    fn step<const D: usize>(
        &self,
        param: &Param<Tensor<D>>,
        task: Task,
    ) -> Result<(Flat, ParameterState), Error> {
        let (transport, own) = (self.transport, self.endpoint);
        let ParameterState {
            mut optimizer,
            location,
        } = task.state;
        let host = match location {
            Location::Nowhere => None,
            Location::On(holder) => transport.detour(&holder, own)?,
            Location::Saved(saved) => {
                optimizer = optimizer.load_record(saved.into_record()?);
                transport.detour(&transport.locate(&Device::default()), own)?
            }
            Location::Unknown => transport.detour_from_anywhere(own)?,
        };
        let place = host.as_ref().unwrap_or(own);
        let value = transport.send_from(param.val(), own, place, None)?;
        let grad = transport.send_from(task.grad.reshape(param.shape()), own, place, None)?;
        let value = step_parameter(&mut optimizer, self.lr, (param.id, &task.path), value, grad);
        let value = transport.send_from(flatten(value), place, own, None)?;
        let location = Location::On(place.clone());
        Ok((
            value,
            ParameterState {
                optimizer,
                location,
            },
        ))
    }
}

struct Visitor<'a> {
    stepper: Stepper<'a>,
    weights: Values,
    states: Result<Vec<(ParamId, ParameterState)>, Error>,
}

impl ModuleVisitor for Visitor<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let task = self.stepper.tasks.remove(&self.weights.len());
        let mut weight = None;
        if let (Some(task), Ok(states)) = (task, &mut self.states) {
            match self.stepper.step(param, task) {
                Ok((value, state)) => {
                    states.push((param.id, state));
                    weight = Some(value);
                }
                Err(error) => self.states = Err(error),
            }
        }
        self.weights.push(weight);
    }
}
