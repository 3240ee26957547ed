//! The layers that have been frozen or unfrozen in the course of a run.
//!
//! A checkpoint stores only the changes, so a later job can still start with other layers frozen than the first job
//! did.

use std::collections::BTreeMap;

use burn::module::{Module, ParamGroup};

use crate::params::{Layout, Role, flags, places};

/// Whether each parameter trains, and whether each layer's training flag is on, by path.
pub(super) type Trains = BTreeMap<String, bool>;

pub(super) struct Freezing {
    /// Which layers were trainable when this start of the program received the model. Paths that were frozen or
    /// unfrozen before a restart are left out, so that they always count as changed and are saved again.
    unchanged: Trains,
}

impl Freezing {
    pub(super) fn of<M: Module>(module: &M) -> Self {
        Self {
            unchanged: survey(module),
        }
    }

    /// Returns the paths in `module` that have been frozen or unfrozen during the training run, also before a restart.
    pub(super) fn changes<M: Module>(&self, module: &M) -> Trains {
        let mut all = survey(module);
        all.retain(|path, trains| self.unchanged.get(path) != Some(trains));
        all
    }

    /// Returns `module` with its layers frozen and unfrozen as in `changes`, which comes from the checkpoint being
    /// resumed.
    pub(super) fn restore<M: Module>(&mut self, module: M, changes: &Trains) -> M {
        self.unchanged.retain(|path, _| !changes.contains_key(path));
        let group = |wanted: bool| {
            let paths = changes.iter().filter(|(_, trains)| **trains == wanted);
            ParamGroup::from_paths(paths.map(|(path, _)| path).collect())
        };
        module
            .freeze_group(group(false))
            .unfreeze_group(group(true))
    }
}

fn survey<M: Module>(module: &M) -> Trains {
    let floats = places(module).into_iter().zip(Layout::of(module).entries);
    let trains = floats.map(|(place, entry)| (place.path, entry.role == Role::Trainable));
    trains.chain(flags(module)).collect()
}
