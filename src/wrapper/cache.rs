//! What is kept from call to call while the module does not change.

use std::sync::{Arc, Mutex};

use burn::module::Module;

use super::{Crew, DataParallel};
use crate::blueprint::Blueprint;
use crate::error::Error;
use crate::lock::lock;
use crate::params::Values;
use crate::replicate;
use crate::report::Stage;

pub(super) struct Cache<M> {
    blueprint: Mutex<Option<Arc<Blueprint>>>,
    /// The module on each device but the home.
    copies: Mutex<Option<Vec<M>>>,
}

impl<M> Default for Cache<M> {
    fn default() -> Self {
        Self {
            blueprint: Mutex::default(),
            copies: Mutex::default(),
        }
    }
}

/// The lock is not held during `make`. Its tensor operations may wait on rayon, and a waiting
/// rayon thread can run another call on the same wrapper.
fn get_or_make<T: Clone>(
    slot: &Mutex<Option<T>>,
    make: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    if let Some(kept) = lock(slot).clone() {
        return Ok(kept);
    }
    let made = make()?;
    *lock(slot) = Some(made.clone());
    Ok(made)
}

impl<M: Module> DataParallel<M> {
    pub(crate) fn crew(&self) -> &Crew {
        &self.crew
    }

    pub(crate) fn blueprint(&self) -> Result<Arc<Blueprint>, Error> {
        get_or_make(&self.cache.blueprint, || {
            let make = || Blueprint::new(&self.module, self.replica_devices(), &self.crew.wire);
            self.crew.stage(Stage::Replicate, &[], make).map(Arc::new)
        })
    }

    /// The module at every stop, with the running statistics there. Weights are copied only if
    /// they have changed.
    pub(crate) fn templates(&self, blueprint: &Blueprint) -> Result<(Vec<M>, Vec<Values>), Error> {
        let (module, wire) = (&self.module, &self.crew.wire);
        let statistics = replicate::statistics(module, blueprint, wire)?;
        let mut templates = vec![module.clone()];
        if blueprint.topology.stops.len() > 1 {
            let copy = || replicate::copy(module, blueprint, &statistics, wire);
            templates.extend(get_or_make(&self.cache.copies, copy)?);
        }
        Ok((templates, statistics))
    }

    /// Runs a call. If a device fails in it, the copies are made anew for the next.
    pub(crate) fn attempt<T>(&self, call: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        crate::apply::refuse_nested_call()?;
        self.history.catch_up(&self.module);
        call().inspect_err(|error| {
            if error.device().is_some() {
                *lock(&self.cache.copies) = None;
            }
        })
    }
}
