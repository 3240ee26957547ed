//! The second copy of the optimizer's state.
//!
//! The rank that holds a part's *backup* gets that part's gradient, and makes the same step on a state of
//! its own. So only gradients travel, and not the state, which is twice as large for Adam.

use std::collections::{BTreeMap, HashMap, HashSet};

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::ParamId;

use crate::collective::{Collective, Owned};
use crate::devices::Endpoint;
use crate::error::Error;
use crate::optim::{
    OptimizerState, Owners, Part, PartKey, PartState, Stepped, Task, reading, step_all,
};
use crate::report::{Content, Stage};
use crate::runtime::Executor;
use crate::tensor::AnyTensor;
use crate::transport::Transport;

/// Each is as far as its original. One that has missed a step is dropped.
#[derive(Default)]
pub(super) struct Backups(HashMap<PartKey, PartState>);

/// The steps that the backups are to make in one update.
pub(super) struct BackupStep<'a> {
    executor: Executor<'a>,
    /// For each rank, the one that has its backups.
    backup_ranks: &'a [usize],
    /// Each with its value.
    parts: HashMap<PartKey, (&'a Part, AnyTensor)>,
    /// The parameters that have a gradient.
    stepping: HashSet<ParamId>,
    tasks: BTreeMap<[usize; 2], Task<'a>>,
}

impl<'a> BackupStep<'a> {
    /// `owners` has the backups, and `values` the value of each.
    pub(super) fn new(
        owners: Owners<'a>,
        values: Vec<AnyTensor>,
        backup_ranks: &'a [usize],
    ) -> Self {
        let parts = owners
            .parts
            .into_iter()
            .zip(values)
            .map(|(part, value)| (part.key(), (part, value)));
        Self {
            executor: owners.executor,
            backup_ranks,
            parts: parts.collect(),
            stepping: HashSet::new(),
            tasks: BTreeMap::new(),
        }
    }

    /// Sends the gradients of `originals` on to their backups.
    pub(super) fn relay(
        &mut self,
        originals: &mut [Task<'_>],
        backups: &Backups,
    ) -> Result<(), Error> {
        let (mut tasks, mut grads) = (Vec::new(), Vec::new());
        for original in originals {
            self.stepping.insert(original.part.of.id);
            let Some((part, value)) = self.parts.get(&original.part.key()).cloned() else {
                continue;
            };
            let Some(grad) = original.grad.total() else {
                continue;
            };
            // A backup that is elsewhere may be on a device that is gone. It begins again from its original.
            let own = self.executor.topology.ranks[part.rank].main();
            let is_at_hand = |state: &&PartState| {
                state
                    .holder()
                    .is_some_and(|on| on.kind.is_cpu() || on.main() == own)
            };
            let state = backups
                .0
                .get(&part.key())
                .filter(is_at_hand)
                .unwrap_or(&original.state);
            tasks.push((part, value, state.clone()));
            grads.push(Owned::new(grad, original.part.rank));
        }
        let grads =
            Collective::from(self.executor).relay(grads, self.backup_ranks, Content::Gradients)?;
        for ((part, value, state), grad) in tasks.into_iter().zip(grads) {
            let grad = Some(grad.into_flat()).into();
            self.tasks.insert(
                [part.of.entry, part.range.start],
                Task {
                    part,
                    value,
                    grad,
                    state,
                },
            );
        }
        Ok(())
    }

    /// Steps with the gradients times `factor`. Only if that succeeds do the `backups` change.
    pub(super) fn finish(
        self,
        lr: &ModuleLearningRate,
        factor: f64,
        backups: &mut Backups,
    ) -> Result<Vec<Stepped<'a>>, Error> {
        let (executor, tasks) = (self.executor, self.tasks.into_values().collect());
        let step = || step_all(executor, tasks, lr, factor);
        let stepped = executor
            .mesh
            .stage(Stage::Update, &executor.topology.ranks, step)?;
        backups.0.retain(|(id, _), _| !self.stepping.contains(id));
        backups.0.extend(
            stepped
                .iter()
                .map(|new| (new.part.key(), new.state.clone())),
        );
        Ok(stepped)
    }
}

impl Backups {
    /// Replaces what `state` has on `lost`, and says whether all of that has a backup. If not, `state` stays as it is.
    pub(super) fn restore(&self, state: &mut OptimizerState, lost: &Endpoint) -> bool {
        let missing = state.parts_mut().filter(|(_, part)| is_on(part, lost));
        let with_backup = |(key, part)| {
            Some((
                part,
                self.0.get(&key).filter(|backup| !is_on(backup, lost))?,
            ))
        };
        let pairs: Option<Vec<(&mut PartState, _)>> = missing.map(with_backup).collect();
        let Some(pairs) = pairs else { return false };
        for (part, backup) in pairs {
            part.clone_from(backup);
        }
        true
    }

    /// Brings each part that is on one device alone into host memory, where the next loss cannot reach it.
    /// What is at `home` stays, since that must not be lost anyway.
    pub(super) fn offload(
        &self,
        state: &mut OptimizerState,
        home: &Endpoint,
        transport: &Transport,
    ) -> Result<(), Error> {
        let blank = state.blank.clone();
        let is_exposed = |(key, part): &(PartKey, &mut PartState)| {
            let is_alone = |on: &Endpoint| {
                self.0
                    .get(key)
                    .is_none_or(|backup| is_on(backup, on.main()))
            };
            part.holder()
                .is_some_and(|on| !on.kind.is_cpu() && on != home && is_alone(on))
        };
        let exposed = Vec::from_iter(state.parts_mut().filter(is_exposed));
        let holders = Vec::from_iter(
            exposed
                .iter()
                .filter_map(|(_, part)| part.holder().cloned()),
        );
        reading(&holders, transport, || {
            exposed
                .into_iter()
                .try_for_each(|(_, part)| part.offload(&blank))
        })
    }

    /// Drops those on `lost`.
    pub(super) fn forget(&mut self, lost: &Endpoint) {
        self.0.retain(|_, backup| !is_on(backup, lost));
    }
}

fn is_on(state: &PartState, device: &Endpoint) -> bool {
    state.holder().is_some_and(|on| on.main() == device)
}
