//! The learning rate of each step.

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};

/// burn's schedulers only count their steps. So a run steps a new one up to its place, and saves nothing of it. A later
/// job can then lengthen the schedule.
pub(super) struct Schedule {
    unused: ModuleLrScheduler,
    current: ModuleLrScheduler,
    /// How often `current` has stepped, and what it gave last.
    calls: u64,
    rate: ModuleLearningRate,
}

impl Schedule {
    pub(super) fn new(unused: ModuleLrScheduler) -> Self {
        Self {
            current: unused.clone(),
            unused,
            calls: 0,
            rate: ModuleLearningRate::default(),
        }
    }

    /// The rate of the update that follows so many applied `steps`.
    pub(super) fn rate(&mut self, steps: u64) -> &ModuleLearningRate {
        if self.calls > steps + 1 {
            *self = Self::new(self.unused.clone());
        }
        while self.calls <= steps {
            self.rate = self.current.step();
            self.calls += 1;
        }
        &self.rate
    }
}
