//! The wrapper inside burn's `Learner`.

mod outputs;
mod steps;
