//! Support for training a wrapped model with burn's `Learner`.
//!
//! `steps` implements `TrainStep` and `InferenceStep` for the wrapper, by running the model's own `step` on each
//! replica. `outputs` implements `Gather` for burn's output types, so that the replicas' outputs can be joined.

mod outputs;
mod steps;
