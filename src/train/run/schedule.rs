//! The learning rate of each step.

use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};

/// A learning rate scheduler that can resume at any step. burn's schedulers only count their steps, so a resumed run
/// replays a fresh scheduler up to its step, and saves none of its state. The user can then lengthen the schedule at a
/// restart.
pub(super) struct RateSchedule {
    unused: ModuleLrScheduler,
    current: ModuleLrScheduler,
    /// How many times the scheduler `current` has been stepped.
    calls: u64,
    /// The learning rate that the scheduler returned last.
    rate: ModuleLearningRate,
}

impl RateSchedule {
    pub(super) fn new(unused: ModuleLrScheduler) -> Self {
        Self {
            current: unused.clone(),
            unused,
            calls: 0,
            rate: ModuleLearningRate::default(),
        }
    }

    /// Returns the learning rate of the next update, given the number of `steps` that have been applied.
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
