//! The optimizer of weights that are nowhere whole. Each process has one part of each, which is its span.

use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::ParamId;

use super::parts::{Parameter, Part};
use super::sharing::Sharing;
use super::state::OptimizerState;
use super::task::{Stepped, Task, step_all};
use crate::collective::Division;
use crate::error::Error;
use crate::group::ProcessGroup;
use crate::runtime::{Executor, HOME};
use crate::tensor::Flat;

impl OptimizerState {
    /// One with these settings and no state, for `parameters` alone. `ids` has that of each entry.
    pub(crate) fn for_spans(
        &self,
        group: &ProcessGroup,
        (ids, parameters): (Vec<ParamId>, Vec<Parameter>),
        division: Arc<Division>,
    ) -> Self {
        self.shared_as(Sharing {
            group: group.clone(),
            ids,
            parameters,
            division,
        })
    }

    /// What a step makes of this process's span of `of`, on the only replica. Only `commit` changes the state.
    pub(crate) fn step_span<'a>(
        &mut self,
        part: &'a Part,
        [value, grad]: [Flat; 2],
        (executor, lr): (Executor<'_>, &ModuleLearningRate),
    ) -> Result<Stepped<'a>, Error> {
        self.prepare(&[part], &executor.topology.ranks, &executor.mesh.transport)?;
        let task = Task {
            part,
            value: value.into(),
            grad: Some(grad).into(),
            state: self.of(part).clone(),
        };
        Ok(step_all(executor, vec![task], lr, 1.0)?.remove(0))
    }
}

impl Part {
    /// The span of `of` that `process` has, if any.
    pub(crate) fn span(of: &Parameter, division: &Division, process: usize) -> Option<Self> {
        let span = division.span(of.entry, process)?;
        Some(Self {
            of: Parameter {
                span: span.clone(),
                ..of.clone()
            },
            range: span,
            replica: 0,
            rank: HOME,
        })
    }
}
